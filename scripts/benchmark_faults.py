"""Plants faults in real converted files, and counts how many the conventional check and ours notice.

    .venv/bin/python scripts/benchmark_faults.py [MODEL...]

The conventional check converts the model as initialised, feeds it ones, and uses allclose(rtol=1e-2, atol=1e-5).
Each model is therefore converted twice, and each fault is planted at the same operator of both files.
"""

from __future__ import annotations

import copy
import functools
import itertools
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarking import in_workers, print_table

from converter_tests.core.case import Case, Recipe, Weights

MODELS = (
    "densenet121 convnext_tiny efficientnet_b0 vit_b_32 googlenet regnet_y_400mf mobilenet_v3_small mobilenet_v2 "
    "mnasnet0_5 shufflenet_v2_x0_5 resnet18 squeezenet1_1 custom/TwinInputs custom/LstmExplicitState"
)
SITES = 4  # for each kind of fault in each model
HELD_OUT = range(500, 504)  # seeds of the inputs that decide whether a fault counts


@dataclass(frozen=True)
class Trial:
    model: str
    fault: str  # empty for the untouched file
    site: str = ""
    left_out: str = ""
    conventional: bool = False  # whether it objected
    ours: bool = False
    error: float | None = None


def try_model(case: Case) -> list[Trial]:
    import faults
    import numpy as np
    import torch

    from converter_tests import targets
    from converter_tests.compare.leeway import Rerun
    from converter_tests.compare.verdict import judge
    from converter_tests.core.result import Status
    from converter_tests.worker.comparison import run_file
    from converter_tests.worker.flat import to_numpy
    from converter_tests.worker.rounding.reruns import reruns
    from converter_tests.worker.subject import Needs, build, prepare

    backend, subject = targets.create(case), build(case, Needs())
    ours = backend.convert(subject.model, subject.example(), case.folder).rename(case.folder / "ours.tflite")
    feed = prepare(case).feed
    held_out = [[to_numpy(tensor) for tensor in feed.draw(seed)] for seed in HELD_OUT]

    @functools.cache
    def made(sample: int) -> Iterator[Rerun]:
        probe = subject.origins[sample].probe
        return itertools.tee(reruns(feed.flat, subject.samples[sample], (), subject.expected[sample], probe), 1)[0]

    def rerun(sample: int) -> Iterator[Rerun]:
        """Each rerun is made once, for all the faulty files."""
        return copy.copy(made(sample))

    plain = prepare(replace(case, recipe=Recipe(Weights.UNTOUCHED))).feed.flat
    ones = tuple(torch.ones_like(tensor) for tensor in subject.samples[0])
    wanted = plain.evaluate(ones)
    theirs = backend.convert(plain, ones, case.folder)

    def conventional(path: Path) -> bool:
        got = backend.load(path).run([tensor.numpy() for tensor in ones])
        return not all(np.allclose(b, a, rtol=1e-2, atol=1e-5) for a, b in zip(wanted, got, strict=True))

    def trial(name: str, site: str, our_file: Path, their_file: Path) -> tuple[Trial, list[bytes]]:
        runner = backend.load(our_file)
        actual = run_file(runner, subject).outputs
        verdict = judge(subject.names, subject.expected, actual, subject.rule, rerun, subject.origins)
        error = max(output.relative_error or 0 for output in verdict.outputs)
        bits = [(output + 0).tobytes() for arrays in held_out for output in runner.run(arrays)]
        return Trial(
            case.model.name, name, site, "", conventional(their_file), verdict.status is not Status.PASS, error
        ), bits

    untouched, sound = trial("", "", ours, theirs)
    trials = [untouched]
    for name, fault in faults.FLOAT_FAULTS.items():
        places = faults.sites(ours, fault)
        for site in random.Random(f"{case.model.name} {name}").sample(places, min(SITES, len(places))):
            files = (faults.plant(file, fault, site, file.with_suffix(".faulty")) for file in (ours, theirs))
            label = f"{site[0]} {site[1]}"
            try:
                result, bits = trial(name, label, *files)
            except RuntimeError:
                trials.append(Trial(case.model.name, name, label, "the file does not run"))
            else:
                trials.append(replace(result, left_out="no bit of the output changes") if bits == sound else result)
    return trials


def main(models: list[str]) -> int:
    trials = [
        t for found in in_workers("benchmark_faults:try_model", models or MODELS.split(), ["litert"]) for t in found
    ]
    counted = [trial for trial in trials if trial.fault and not trial.left_out]
    groups = {name: [t for t in counted if t.fault == name] for name in sorted({t.fault for t in counted})}
    groups |= {"all": counted, "untouched files (false alarms)": [t for t in trials if not t.fault]}
    rows = [(name, len(ts), sum(t.conventional for t in ts), sum(t.ours for t in ts)) for name, ts in groups.items()]
    print_table(("fault", "files", "conventional check objects", "ours objects"), rows)
    for trial in trials:
        if trial.left_out:
            print(f"left out: {trial.model}, {trial.fault} at {trial.site}: {trial.left_out}")
    for trial in counted:
        if not trial.ours:
            print(f"missed: {trial.model}, {trial.fault} at {trial.site}: error {trial.error:.1e}")
    return int(sum(t.ours for t in counted) < 0.98 * len(counted) or any(t.ours for t in trials if not t.fault))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
