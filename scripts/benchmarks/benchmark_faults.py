"""Plants faults in real converted files, and counts how many the conventional check and ours notice.

    .venv/bin/python scripts/benchmarks/benchmark_faults.py [MODEL...]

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

from benchmarking import in_workers, print_table

from converter_tests.core.case import Job
from converter_tests.core.model_settings import Recipe, Weights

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
    suite: bool = False
    error: float | None = None


def try_model(job: Job) -> list[Trial]:
    import faults
    import numpy as np
    import torch

    from converter_tests.case.building import build
    from converter_tests.case.converted import Converted
    from converter_tests.case.origin import toolchain_for
    from converter_tests.compare.tolerance import Reach, Rerun
    from converter_tests.core.artifact import Artifact
    from converter_tests.core.sample import Sample
    from converter_tests.inputs.preparing import prepare
    from converter_tests.model.flat import to_numpy
    from converter_tests.model.rounding.reruns import reruns
    from converter_tests.targets.interface import Workspace
    from converter_tests.targets.wiring import connect
    from converter_tests.verdict.evidence import run_file
    from converter_tests.verdict.strict import judge

    tools = toolchain_for(job.case)
    subject = build(job.case, Converted(job, tools))
    workspace = Workspace(job.folder)
    converter = tools.exporter
    conditioned = converter.convert(subject.to_convert(), tools.options, workspace).set_aside()
    feed = prepare(job.case).feed
    held_out = [[to_numpy(tensor) for tensor in feed.draw(seed)] for seed in HELD_OUT]

    @functools.cache
    def made(sample: Sample) -> Iterator[Rerun | Reach]:
        return itertools.tee(reruns(feed.flat, sample, (), sample.expected), 1)[0]

    def rerun(sample: Sample, actual: object) -> Iterator[Rerun | Reach]:
        """Each rerun is made once, for all the faulty files. Only a model that sorts would need `actual`."""
        return copy.copy(made(sample))

    plain = prepare(replace(job.case, recipe=Recipe(Weights.UNTOUCHED))).feed.flat
    ones = tuple(torch.ones_like(tensor) for tensor in subject.samples[0].inputs)
    wanted = plain.evaluate(ones)
    untrained = converter.convert(replace(subject.to_convert(), module=plain, example=ones), tools.options, workspace)

    def conventional(artifact: Artifact) -> bool:
        with tools.open(artifact) as file:
            got = connect(file, artifact).run([tensor.numpy() for tensor in ones])
        return not all(np.allclose(b, a, rtol=1e-2, atol=1e-5) for a, b in zip(wanted, got, strict=True))

    def trial(name: str, site: str, for_suite: Artifact, for_convention: Artifact) -> tuple[Trial, list[bytes]]:
        with tools.open(for_suite) as file:
            runner = connect(file, for_suite)
            actual = run_file(tools, for_suite, runner, subject).outputs
            bits = [(output + 0).tobytes() for arrays in held_out for output in runner.run(arrays)]
        judgement = judge(subject.names, subject.samples, actual, subject.rule, rerun)
        error = max(output.relative_error or 0 for output in judgement.outputs)
        objections = conventional(for_convention), judgement.has_fault
        return Trial(job.case.model.name, name, site, "", *objections, error), bits

    untouched, sound = trial("", "", conditioned, untrained)
    trials = [untouched]
    for name, fault in faults.FLOAT_FAULTS.items():
        places = faults.sites(conditioned.path, fault)
        for site in random.Random(f"{job.case.model.name} {name}").sample(places, min(SITES, len(places))):
            files = [
                replace(one, path=faults.plant(one.path, fault, site, one.path.with_suffix(".faulty")))
                for one in (conditioned, untrained)
            ]
            label = f"{site[0]} {site[1]}"
            try:
                result, bits = trial(name, label, *files)
            except RuntimeError:
                trials.append(Trial(job.case.model.name, name, label, "the file does not run"))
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
    rows = [(name, len(ts), sum(t.conventional for t in ts), sum(t.suite for t in ts)) for name, ts in groups.items()]
    rows.append(("left out", sum(bool(t.left_out) for t in trials), "", ""))
    print_table(("fault", "files", "the conventional check objects", "this suite objects"), rows)
    for trial in trials:
        if trial.left_out:
            print(f"left out: {trial.model}, {trial.fault} at {trial.site}: {trial.left_out}")
    missed = [(t.model, t.fault, t.site, f"{t.error:.1e}") for t in counted if not t.suite]
    print_table(("missed in", "fault", "operator", "error, as a share of the output's scale"), missed)
    return int(sum(t.suite for t in counted) < 0.98 * len(counted) or any(t.suite for t in trials if not t.fault))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
