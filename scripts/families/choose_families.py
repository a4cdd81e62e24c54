"""Chooses `torchvision/families`, and writes converter_tests/sources/torchvision_families.py.

    .venv/bin/python scripts/families/choose_families.py RESULTS...

It traces every torchvision model, and finds the cheapest set that has every configuration of an operator and every pair
of neighbouring operators, also among the models that the blacklist leaves on each target. A model's cost is its seconds
on litert in the RESULTS. They must hold every model, so give the audit of the blacklist as well as the run.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
import torchvision
from graph_features import features
from scipy import optimize

from converter_tests import targets
from converter_tests.core import store
from converter_tests.core.case import ModelRef
from converter_tests.core.errors import PACKAGE, some
from converter_tests.core.result import Status
from converter_tests.run.blacklist import find, load_blacklist
from converter_tests.sources import TORCHVISION
from converter_tests.sources.torchvision import load

FILE = PACKAGE / "sources" / "torchvision_families.py"
TARGETS = ("litert", "tinynn", "onnx")
_TEXT = '''"""``torchvision/families``, as scripts/families/choose_families.py chose it for torchvision {version}.

FAMILIES is the cheapest set of models that has all {configurations} configurations of operators in the zoo, and all
{pairs} pairs of neighbouring operators. SECONDS has every model that was traced, with the time of its case on litert.
"""

FAMILIES = {{
{chosen}
}}

SECONDS = {{
{seconds}
}}
'''


def trace(name: str) -> set[str]:
    """On the meta device, which computes nothing, unless the model reads a tensor's values."""

    def on(device: str) -> set[str]:
        torch.manual_seed(0)
        with torch.device(device):
            built = load(ModelRef(name, TORCHVISION, name), seed=0, trained=False)
            inputs = [torch.rand(shape) for shape in built.hints.shapes]
        return features(built.module, inputs, built.hints.keywords)

    try:
        return on("meta")
    except (NotImplementedError, RuntimeError):
        return on("cpu")


def on_each_target(name: str, traced: set[str]) -> set[str]:
    """The features, and a copy for each target that runs the model, since a skipped model stands in for no other."""
    model, blacklist = ModelRef(f"torchvision/{name}", TORCHVISION, name), load_blacklist(PACKAGE / "blacklist.yaml")
    running = [one for one in TARGETS if not find(blacklist, model, targets.resolve(one, must_be_installed=False))]
    return traced | {f"{target}: {feature}" for target in running for feature in traced}


def cheapest_cover(needs: Mapping[str, set[str]], costs: Mapping[str, float]) -> list[str]:
    """The models with the least total cost that have everything that any model has."""
    names = sorted(needs)
    has = np.array([[feature in needs[name] for name in names] for feature in sorted(set().union(*needs.values()))])
    solution = optimize.milp(
        [costs[name] for name in names],
        constraints=optimize.LinearConstraint(has, lb=1),
        integrality=np.ones(len(names)),
        bounds=optimize.Bounds(0, 1),
    )
    return [name for name, taken in zip(names, solution.x, strict=True) if taken > 0.5]


def measured_seconds(files: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    results = (result for file in files for result in store.load(Path(file)).results)
    seconds = {result.key: result.seconds for result in results if result.status is not Status.SKIPPED}
    if absent := [name for name in names if (f"torchvision/{name}", "litert") not in seconds]:
        sys.exit(f"the results have no time on litert for {some(absent)}")
    return {name: math.ceil(seconds[f"torchvision/{name}", "litert"]) for name in names}


def main(files: Sequence[str]) -> None:
    names = torchvision.models.list_models()
    costs = measured_seconds(files, names)
    traced = {name: trace(name) for name in names}
    chosen = cheapest_cover({name: on_each_target(name, traced[name]) for name in names}, costs)
    everything = set().union(*traced.values())
    pairs = sum(" -> " in feature for feature in everything)
    FILE.write_text(
        _TEXT.format(
            version=torchvision.__version__.partition("+")[0],
            configurations=len(everything) - pairs,
            pairs=pairs,
            chosen="\n".join(f'    "{name}",' for name in chosen),
            seconds="\n".join(f'    "{name}": {costs[name]},' for name in names),
        )
    )
    share = sum(costs[name] for name in chosen) / sum(costs.values())
    print(f"{len(chosen)} of {len(names)} models, at {share:.0%} of the cost, are in {FILE}")


if __name__ == "__main__":
    main(sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
