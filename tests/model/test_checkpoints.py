import argparse
import collections
import logging
from pathlib import Path

import numpy as np
import pytest
import running
import torch
from conftest import QUICK, write
from torch import nn

from converter_tests.core.errors import UsageError
from converter_tests.model.checkpoint import load_checkpoint


def net(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))


def under(prefix, seed):
    return {prefix + key: value for key, value in net(seed).state_dict().items()}


def loaded(content, key=""):
    """The seed of the weights that were loaded, and what was said of the choice."""
    torch.save(content, "file.ckpt")
    model = net(0)
    findings = load_checkpoint(model, Path("file.ckpt"), key)
    assert [finding.code for finding in findings] in ([], ["checkpoint-choice"])
    note = {"used": findings[0].subject, **findings[0].data} if findings else None
    return next(seed for seed in range(4) if torch.equal(net(seed)[2].weight, model[2].weight)), note


@pytest.mark.parametrize("prefix", ["model.", "model._orig_mod.", "module.student.net."])
def test_a_prefix_is_found_and_what_lies_beside_it_is_named(prefix):
    seed, note = loaded({"state_dict": {**under(prefix, 1), "loss.weight": torch.ones(2)}})
    assert (seed, note["unused"]) == (1, ["loss.weight"])


def test_what_training_leaves_beside_the_weights_is_passed_over():
    extras = {"args": argparse.Namespace(lr=0.1), "dir": Path("runs"), "best": np.float64(0.9), "mean": np.zeros(3)}
    extras["losses"] = collections.deque([0.5, 0.4], 10)
    assert loaded({"state_dict": under("", 1), **extras}) == (1, None)


def test_nothing_in_a_checkpoint_is_run():
    class Call:
        def __reduce__(self):
            return logging.FileHandler, ("made",)

    assert loaded({"model": under("", 1), "extra": Call()})[0] == 1
    assert not Path("made").exists()
    with pytest.raises(UsageError, match="Save the weights alone"):
        loaded(net(1))


@pytest.mark.parametrize(
    "content",
    [{"ema": under("", 2), "model": under("", 1)}, {"state_dict": {**under("ema.", 2), **under("model.", 1)}}],
)
def test_of_several_sets_one_is_named_and_the_user_can_choose(content):
    seed, note = loaded(content)
    assert (seed, [name.rpartition(".")[2] for name in note["others"]]) == (1, ["ema"])
    assert loaded(content, "ema")[0] == 2
    with pytest.raises(UsageError, match=r"--checkpoint-key can be: .*ema"):
        loaded(content, "swa")


def test_falling_back_on_another_set_is_never_silent():
    partial = {key: value for key, value in under("", 1).items() if key != "2.bias"}
    assert loaded({"model": partial, "ema": under("", 2)})[1]["unfit"] == {"model": "missing keys: 2.bias"}
    assert loaded({"model": net(1), "ema": under("", 2)})[1]["used"] == "ema"


def test_lazy_modules_with_and_without_a_checkpoint(cli):
    write("lazy.py", "def make(): return nn.Sequential(nn.LazyLinear(4), nn.ReLU(), nn.LazyLinear(2))")
    torch.save(under("model.", 1), "file.ckpt")
    assert running.run("lazy.py:make", input_shape=["2x3"])["weights"] == "conditioned"
    result = cli("run", "lazy.py:make", "--input-shape", "2x3", "--target", QUICK, "--checkpoint", "file.ckpt").result
    assert (result["status"], result["weights"]) == ("pass", "untouched")
    assert "file.ckpt" in Path("out/report.html").read_text()
