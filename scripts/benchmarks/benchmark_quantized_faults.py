"""The quantized part of the fault benchmark: what `run` and `verify` notice, and what sound files score.

.venv/bin/python scripts/benchmarks/benchmark_quantized_faults.py [--target litert] [--target onnx] [MODEL...]
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from benchmarking import in_workers, print_table

from converter_tests.core.artifact import Artifact, Precision
from converter_tests.core.case import Job
from converter_tests.core.result import Status
from converter_tests.core.status import message_of, verdict

MODELS = (
    "efficientnet_b0 googlenet regnet_y_400mf mobilenet_v3_small mobilenet_v2 mnasnet0_5 shufflenet_v2_x0_5 "
    "resnet18 squeezenet1_1 regnet_x_400mf"
)
PRECISIONS = (Precision.FP16, Precision.INT8_DYNAMIC, Precision.INT8)
GROSS, SUBTLE = "gross", "subtle"
_PLANTERS = {"litert": "faults", "onnx": "onnx_faults"}

Spoiler = Callable[[list[Any]], list[Any]]  # from one output on every input to a wrong one


@dataclass(frozen=True)
class Trial:
    model: str
    target: str
    precision: str
    kind: str  # empty for the untouched file
    fault: str
    by_run: str = "refused"  # the message, or nothing for a pass
    by_verify: str = "refused"  # which has no float file
    snr: float | None = None
    layer_snr: float | None = None


def _faults(target: str, precision: Precision) -> Iterator[tuple[str, str, Any]]:
    import numpy as np

    planter = importlib.import_module(_PLANTERS[target])
    yield GROSS, "weight scale doubled", planter.weight_scales(lambda scales: 2 * scales)
    for percent in (0.1, 0.5) if precision is Precision.FP16 else (5,):
        change = functools.partial(np.multiply, 1 + percent / 100)
        yield SUBTLE, f"weight scale off by {percent}%", planter.weight_scales(change)
    if precision is not Precision.FP16:
        yield GROSS, "per-channel scales shifted by one", planter.weight_scales(lambda scales: np.roll(scales, 1))
    if precision is Precision.INT8:
        yield GROSS, "activation scale doubled", planter.activation_parameters(factor=2)
        yield SUBTLE, "activation scale off by 10%", planter.activation_parameters(factor=1.1)
    if precision is Precision.INT8 and target == "litert":
        yield SUBTLE, "zero point off by 20", planter.activation_parameters(shift=20)


def _spoilers() -> dict[str, Spoiler]:
    """Faults that are applied to a sound int8 file's outputs."""
    import numpy as np

    def clipped(outputs: list[Any]) -> list[Any]:
        return [one.clip(max=min(np.quantile(each, 0.8) for each in outputs)) for one in outputs]

    return {
        "output at half its size": lambda outputs: [one / 2 for one in outputs],
        "top fifth of the logits clipped": clipped,
        "zeros for a quarter of the inputs": lambda outputs: [one * bool(i % 4) for i, one in enumerate(outputs)],
    }


def try_model(job: Job) -> list[Trial]:
    from converter_tests.case.building import build
    from converter_tests.case.converted import Converted
    from converter_tests.case.origin import toolchain_for
    from converter_tests.core.errors import CaseError
    from converter_tests.targets.interface import Workspace
    from converter_tests.targets.wiring import connect
    from converter_tests.verdict import run_checks
    from converter_tests.verdict.evidence import Evidence, open_and_run, run_file

    case = job.case
    target = case.target.name
    planter = importlib.import_module(_PLANTERS[target])
    int8 = toolchain_for(case)
    workspace = Workspace(job.folder)
    probed = build(case, Converted(job, int8))
    subject = replace(probed, samples=probed.ordinary)
    unquantized = int8.exporter.convert(subject.to_convert(), int8.options, workspace).set_aside()
    floats = open_and_run(int8, unquantized, subject)

    def quantize(precision: Precision) -> Artifact:
        options = {**int8.options, "precision": precision}
        return int8.quantizer.quantize(unquantized, subject.to_convert(), options, workspace)

    def trial(kind: str, fault: str, artifact: Artifact, spoil: Spoiler = list) -> Trial:
        refused = Trial(case.model.name, target, artifact.precision, kind, fault)
        tools = replace(int8, precision=artifact.precision)
        # Only a sound file gets the probes of `verify`. They may raise a false alarm, but no fault is credited to them.
        has_probes = not kind and not tools.has_ranges
        with contextlib.ExitStack() as files:
            try:
                tools.check(artifact)
                runner = connect(files.enter_context(tools.open(artifact)), artifact)
                file = run_file(tools, artifact, runner, probed if has_probes else subject)
            except (CaseError, RuntimeError):
                return refused
            first = spoil([one[0] for one in file.ran])
            file = replace(file, outputs=[[array, *one[1:]] for array, one in zip(first, file.ran, strict=True)])
            converted = replace(file, outputs=file.outputs[: len(subject.samples)])
            handed = replace(file, artifact=replace(artifact, unquantized=None))
            by_run = Evidence(case, job.folder, subject, converted, runner, strict=floats)
            by_verify = Evidence(case, job.folder, probed if has_probes else subject, handed, runner, strict=None)
            for evidence in (by_run, by_verify):
                run_checks(evidence)
                if verdict(evidence.findings) is Status.ERROR:
                    raise RuntimeError(message_of(evidence.findings))
        assert by_run.figures.quantization
        return replace(
            refused,
            by_run=message_of(by_run.findings),
            by_verify=message_of(by_verify.findings),
            snr=by_run.figures.outputs[0].snr_db,
            layer_snr=min((layer.arithmetic_snr_db for layer in by_run.figures.quantization.layers), default=None),
        )

    trials = []
    for precision in PRECISIONS:
        sound = quantize(precision)
        trials.append(trial("", "none", sound))
        for kind, name, fault in _faults(target, precision):
            if places := planter.sites(sound.path, fault):
                site = random.Random(f"{case.model.name} {name}").sample(places, 1)[0]
                faulty = planter.plant(sound.path, fault, site, sound.path.with_stem("faulty"))
                trials.append(trial(kind, name, replace(sound, path=faulty)))
    trials += [trial(GROSS, name, sound, spoil) for name, spoil in _spoilers().items()]
    # The inputs stand for pixels normalised with ImageNet's mean and deviation; these undo that.
    for top in (1, 255):
        pixels = [tuple((x * 0.225 + 0.45).clamp(0, 1) * top for x in one.load()) for one in subject.calibration]
        model = replace(subject.to_convert(), calibration=pixels)
        miscalibrated = int8.quantizer.quantize(unquantized, model, int8.options, workspace)
        trials.append(trial(GROSS, f"calibrated on pixels in [0, {top}]", miscalibrated))
    return trials


def _print_tables(trials: list[Trial]) -> None:
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    groups: dict[str, list[Trial]] = defaultdict(list)
    for t in sorted(trials, key=lambda t: (t.kind, t.fault)):
        if t.kind:
            groups[f"{t.kind}: {t.fault}"].append(t)
        else:
            cells[t.model][f"{t.target} {t.precision}"] = f"{t.snr} / {t.layer_snr}"
    columns = [f"{target} {precision}" for target in sorted({t.target for t in trials}) for precision in PRECISIONS]
    print("Untouched files: the output's SNR / the worst layer's arithmetic SNR, in dB\n")
    print_table(("model", *columns), [(model, *map(row.get, columns)) for model, row in sorted(cells.items())])
    groups["all gross faults"] = [t for t in trials if t.kind == GROSS]
    groups["untouched files (false alarms)"] = [t for t in trials if not t.kind]
    rows = [
        (name, len(group), sum(bool(t.by_run) for t in group), sum(bool(t.by_verify) for t in group))
        for name, group in groups.items()
    ]
    print_table(("fault", "files", "`run` objects", "`verify` objects"), rows)


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS.split())
    parser.add_argument("--target", action="append", choices=list(_PLANTERS))
    given = parser.parse_args(arguments)
    targets = [f"{name}:precision=int8" for name in given.target or _PLANTERS]
    trials = [
        one for found in in_workers("benchmark_quantized_faults:try_model", given.models, targets) for one in found
    ]
    _print_tables(trials)
    gross, sound = ([t for t in trials if t.kind == kind] for kind in (GROSS, ""))
    missed = [t for t in gross if not (t.by_run and t.by_verify)]
    alarms = [t for t in sound if t.by_run or t.by_verify]
    for t in (*missed, *alarms):
        print(f"{'missed' if t.kind else 'false alarm'}: {t}")
    return int(bool(missed or alarms))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
