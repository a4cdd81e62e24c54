"""The quantized part of the fault benchmark: what each precision's budgets notice, and what sound files score.

.venv/bin/python scripts/benchmarks/benchmark_quantized_faults.py [MODEL...]
"""

from __future__ import annotations

import contextlib
import functools
import random
import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from benchmarking import in_workers, print_table

from converter_tests.core.artifact import Artifact, Precision
from converter_tests.core.job import Job

if TYPE_CHECKING:
    from faults import Fault

MODELS = (
    "efficientnet_b0 googlenet regnet_y_400mf mobilenet_v3_small mobilenet_v2 mnasnet0_5 shufflenet_v2_x0_5 "
    "resnet18 squeezenet1_1 regnet_x_400mf"
)
SITES = 1  # for each kind of fault in each file
GROSS, SUBTLE = "gross", "subtle"


@dataclass(frozen=True)
class Trial:
    model: str
    precision: str
    kind: str  # empty for the untouched file
    fault: str
    noticed: bool
    by_outputs: bool  # by what `verify` has: the check stage and the outputs' budget, without the float file
    snr: float | None = None
    layer_snr: float | None = None


def _faults(precision: Precision) -> list[tuple[str, str, Fault]]:
    import numpy as np
    from faults import activation_parameters, weight_scales

    percents = (0.1, 0.5, 1) if precision is Precision.FP16 else (5, 10)
    found = [(GROSS, "weight scale doubled", weight_scales(lambda scales: 2 * scales))]
    found += [
        (SUBTLE, f"weight scale off by {p}%", weight_scales(functools.partial(np.multiply, 1 + p / 100)))
        for p in percents
    ]
    if precision is not Precision.FP16:
        found.append((GROSS, "per-channel scales shifted by one", weight_scales(lambda scales: np.roll(scales, 1))))
    if precision is Precision.INT8:
        found.append((GROSS, "activation scale doubled", activation_parameters(factor=2)))
        found.append((SUBTLE, "activation scale off by 10%", activation_parameters(factor=1.1)))
        found.append((SUBTLE, "zero point off by 20", activation_parameters(shift=20)))
    return found


def try_model(job: Job) -> list[Trial]:
    import faults

    from converter_tests.core.errors import CaseError
    from converter_tests.core.result import Status
    from converter_tests.targets.interface import Workspace
    from converter_tests.targets.wiring import connect
    from converter_tests.worker.comparison import run_file
    from converter_tests.worker.needs import needs_of
    from converter_tests.worker.quantized import assess
    from converter_tests.worker.subject import build
    from converter_tests.worker.toolchain import toolchain_for

    tools, workspace = toolchain_for(job.case), Workspace(job.folder)
    subject = build(job.case, needs_of(job.case, tools))
    unquantized = tools.converters[0].convert(subject.to_convert(), tools.options, workspace).set_aside()

    def quantize(precision: Precision) -> Artifact:
        options = {**tools.options, "precision": precision}
        return tools.quantizer.quantize(unquantized, subject.to_convert(), options, workspace)

    def trial(kind: str, fault: str, artifact: Artifact) -> Trial:
        refused = Trial(job.case.model.name, artifact.precision, kind, fault, True, True)
        with contextlib.ExitStack() as files:
            try:
                tools.check(artifact)
                runner = connect(files.enter_context(tools.open(artifact)), artifact)
                ran = run_file(runner, subject, probes=False)
            except (CaseError, RuntimeError):
                return refused
            verdict, figures = assess(tools, job.case.criteria, subject, artifact, runner, ran, lambda: subject.model)
        return replace(
            refused,
            noticed=verdict.status is not Status.PASS,
            by_outputs=any(output.problem for output in verdict.outputs),
            snr=verdict.outputs[0].snr_db,
            layer_snr=min((layer.arithmetic_snr_db for layer in figures.layers), default=None),
        )

    trials = []
    for precision in (Precision.FP16, Precision.INT8_DYNAMIC, Precision.INT8):
        sound = quantize(precision)
        trials.append(trial("", "none", sound))
        for kind, name, fault in _faults(precision):
            places = faults.sites(sound.path, fault)
            for site in random.Random(f"{job.case.model.name} {name}").sample(places, min(SITES, len(places))):
                faulty = faults.plant(sound.path, fault, site, sound.path.with_suffix(".faulty"))
                trials.append(trial(kind, name, replace(sound, path=faulty)))
    # The inputs stand for pixels normalised with ImageNet's mean and deviation; these undo that.
    normalised = subject.calibration
    for top in (1, 255):
        subject.calibration = [tuple((x * 0.225 + 0.45).clamp(0, 1) * top for x in sample) for sample in normalised]
        trials.append(trial(GROSS, f"calibrated on pixels in [0, {top}]", quantize(Precision.INT8)))
    return trials


def main(models: list[str]) -> int:
    found = in_workers("benchmark_quantized_faults:try_model", models or MODELS.split(), ["litert:precision=int8"])
    trials = [trial for of_model in found for trial in of_model]
    sound = [trial for trial in trials if not trial.kind]
    by_model: dict[str, list[str]] = defaultdict(list)
    for t in sound:
        by_model[t.model].append(f"{t.snr} / {t.layer_snr}" + " FAILS" * t.noticed)
    print("Untouched files: the output's SNR / the worst layer's arithmetic SNR, in dB\n")
    print_table(
        ("model", "fp16", "int8-dynamic", "int8"), [(model, *cells) for model, cells in sorted(by_model.items())]
    )
    groups: dict[tuple[str, str, str], list[Trial]] = defaultdict(list)
    for t in trials:
        groups[t.kind, t.precision, t.fault].append(t)
    rows = [
        (*key, len(ts), sum(t.noticed for t in ts), sum(t.by_outputs for t in ts)) for key, ts in sorted(groups.items())
    ]
    print_table(("kind", "precision", "fault", "files", "noticed", "noticed without the float file"), rows)
    gross = [trial for trial in trials if trial.kind == GROSS]
    for trial in gross:
        if not trial.noticed:
            print(f"missed: {trial.model}, {trial.precision}, {trial.fault}: {trial.snr} / {trial.layer_snr} dB")
    print(f"gross faults noticed: {sum(t.noticed for t in gross)} of {len(gross)}")
    return int(sum(t.noticed for t in gross) < 0.95 * len(gross) or any(t.noticed for t in sound))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
