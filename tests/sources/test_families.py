"""`torchvision/families`, and how it is chosen."""

import itertools
from pathlib import Path

import pytest
import torch
import torchvision
from benchmarking import jobs_for
from choose_families import cheapest_cover, on_each_target, trace
from graph_features import features
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from converter_tests.run.order import estimate
from converter_tests.sources import torchvision as source
from converter_tests.sources.torchvision_families import FAMILIES, SECONDS


def test_every_model_of_torchvision_is_accounted_for():
    assert set(SECONDS) == set(torchvision.models.list_models()), "run scripts/families/choose_families.py again"


def test_a_model_that_is_newer_than_the_choice_joins_the_families(monkeypatch):
    monkeypatch.delitem(SECONDS, "resnet152")
    chosen = {model.attribute for model in source.list_models("").selections["families"]}
    assert chosen == FAMILIES | {"resnet152"} != FAMILIES


def test_the_families_are_a_selection_that_the_blacklist_applies_to(cli):
    lines = cli("list", "torchvision/families", "--target", "litert").text.splitlines()
    assert {line.split()[0] for line in lines} == {f"torchvision/{name}" for name in FAMILIES}
    assert any("raft_large" in line and "blacklisted" in line for line in lines)


@pytest.mark.parametrize(
    ("left_out", "kin"), [("convnext_small", "convnext"), ("vit_h_14", "vit"), ("swin3d_b", "swin3d")]
)
def test_a_model_that_is_left_out_has_nothing_that_its_kin_lack(left_out, kin):
    assert left_out not in FAMILIES
    assert trace(left_out) <= set().union(*(trace(name) for name in FAMILIES if name.startswith(kin)))


def test_a_blacklisted_model_does_not_stand_in_for_one_that_runs():
    def chosen(cheap, dear):
        return cheapest_cover({name: on_each_target(name, {"relu"}) for name in (cheap, dear)}, {cheap: 1, dear: 9})

    assert chosen("resnet18", "resnet50") == ["resnet18"]
    assert chosen("raft_large", "resnet50") == ["resnet50"]


def test_measured_times_order_the_zoo_where_sizes_would_mislead():
    many_layers, many_weights = map(estimate, jobs_for(["densenet121", "alexnet"], ["litert"], Path("out")))
    assert many_layers > many_weights


def features_of(*layers):
    return features(nn.Sequential(*layers), [torch.ones(1, 4, 16, 16)], {})


@pytest.mark.parametrize(
    ("other", "alike"),
    [
        ((nn.Conv2d(4, 32, 3), nn.Dropout(), nn.ReLU(inplace=False), nn.MaxPool2d(2)), True),
        ((nn.Conv2d(4, 8, 5), nn.ReLU(), nn.MaxPool2d(2)), False),
        ((nn.Conv2d(4, 8, 3, stride=2), nn.ReLU(), nn.MaxPool2d(2)), False),
        ((nn.Conv2d(4, 8, 3, groups=2), nn.ReLU(), nn.MaxPool2d(2)), False),
        ((nn.Conv2d(4, 8, 3), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True)), False),
        ((nn.Conv2d(4, 8, 3), nn.MaxPool2d(2), nn.ReLU()), False),
    ],
)
def test_models_differ_by_configurations_and_neighbours_but_not_by_width(other, alike):
    assert (features_of(nn.Conv2d(4, 8, 3), nn.ReLU(), nn.MaxPool2d(2)) == features_of(*other)) == alike


@given(st.lists(st.tuples(st.sets(st.sampled_from("abcdef"), min_size=1), st.integers(1, 50)), min_size=1, max_size=6))
def test_no_cover_is_cheaper_than_the_one_chosen(models):
    needs, costs = ({str(index): model[part] for index, model in enumerate(models)} for part in (0, 1))

    def cost(names):
        covers = set().union(*map(needs.get, names)) == set().union(*needs.values())
        return sum(map(costs.get, names)) if covers else float("inf")

    subsets = (names for count in range(len(needs) + 1) for names in itertools.combinations(needs, count))
    assert cost(cheapest_cover(needs, costs)) == min(map(cost, subsets))
