"""Is the conversion right, and what did the loss of precision cost? It is the same for every format."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...compare.budget import MIN_LAYER_SNR, default_budget, judge_quantized
from ...compare.verdict import Verdict
from ...core.arithmetic import Arithmetic
from ...core.artifact import Artifact, Precision
from ...core.case import Criteria
from ...core.errors import UsageError, some, suggest
from ...core.result import Quantization, Status
from ...targets.wiring import Runner, connect
from ..comparison import FileOutputs, judge_file, run_file, with_lacking_inputs
from ..flat import Flat
from ..subject import Subject
from ..toolchain import Toolchain
from . import arithmetic
from .findings import Findings
from .inside import Inside
from .padding import without_padding
from .roundings import require_noise_of_float16


@dataclass(frozen=True)
class Assessment:
    tools: Toolchain
    criteria: Criteria
    subject: Subject
    artifact: Artifact  # with its tensors paired
    rebuild: Callable[[], Flat]

    def assess(self, runner: Runner, ran: FileOutputs) -> tuple[Verdict, Quantization]:
        tools, artifact, subject = self.tools, self.artifact, self.subject
        verdict, inside = self._by_budget(ran, tools), Inside(tools, artifact, subject, runner)
        figures = Quantization(
            inside.graph.label if inside.graph else artifact.precision.value,
            artifact.path.stat().st_size,
            # Float16 is mostly emulated here, so its time says nothing.
            _latency(runner, subject.arrays(0)) if tools.arithmetic is Arithmetic.FLOAT32 else None,
            float_ops=inside.graph.float_ops() if inside.graph and artifact.precision is not Precision.FP32 else (),
            calibration=tuple(subject.calibration_order),
            saturated=inside.saturated(),
            arithmetic=tools.arithmetic.value,
        )
        found = Findings()
        found.notes += [
            f"{name} saturates on {n} of {subject.ordinary} inputs" for name, n in figures.saturated.items()
        ]
        if figures.float_ops:
            found.notes.append(f"left in float: {', '.join(figures.float_ops)}")

        if floats := artifact if artifact.precision is Precision.FP32 else artifact.unquantized:
            strict, figures = self._strictly(floats, figures)
            if figures.float_failed:
                where = "in float32 too" if floats is artifact else f"before quantization, in {floats.path.name}"
                return replace(strict, message=f"{where}: {strict.message}"), figures
            verdict = replace(verdict, probes=strict.probes)
            found.notes[:0], found.unchecked[:0] = strict.notes, strict.unchecked
        else:
            found.unchecked.append(
                "without the float file, the conversion is checked only as closely as the budget allows"
            )

        if artifact.precision is not Precision.FP32:
            verdict, figures = self._quantization(verdict, figures, inside, ran, found)
        if tools.arithmetic is not Arithmetic.FLOAT32 and not found.faults:
            arithmetic.examine(verdict, inside, found)
        if found.blind or (runner.gpu and not runner.gpu.on_gpu):
            figures = replace(figures, arithmetic=Arithmetic.FLOAT32.value)
        if verdict.status is Status.MISMATCH and tools.options.get("calibrator") == "average":
            found.causes.append("ranges were calibrated by their average, which clips; try calibrator=minmax")
        return found.added_to(verdict), replace(figures, out_of_range=found.out_of_range)

    def _by_budget(self, ran: FileOutputs, tools: Toolchain) -> Verdict:
        subject, given = self.subject, dict(self.criteria.min_snr)
        if unknown := given.keys() - {"", *subject.names}:
            hint = suggest(min(unknown), subject.names) or f" They are: {some(subject.names)}"
            raise UsageError(f"--min-snr names no output: {min(unknown)}.{hint}")
        default = given.get("", default_budget(self.artifact.precision, tools.arithmetic))
        budgets = {name: given.get(name, default) for name in subject.names}
        (expected, actual, padded), origins = without_padding(subject, ran.ran), subject.origins[: subject.ordinary]
        flips, labelled = self.criteria.max_flips, bool(subject.labels)
        verdict = judge_quantized(subject.names, expected, actual, budgets, subject.rule, flips, origins, labelled)
        notes = [f"the budget leaves out the padded positions of {some(padded)}"] if padded else []
        return replace(verdict, unchecked=(*verdict.unchecked, *notes))

    def _strictly(self, floats: Artifact, figures: Quantization) -> tuple[Verdict, Quantization]:
        """The float file in float32, with its probes."""
        with self.tools.baseline.open(floats) as file:
            runner = connect(file, floats)
            strict = judge_file(self.subject, run_file(runner, self.subject), self.rebuild)
            if floats is not self.artifact:
                latency = _latency(runner, self.subject.arrays(0))
                figures = replace(figures, float_size=floats.path.stat().st_size, float_latency_ms=latency)
        strict = arithmetic.with_cpus_answer(strict, self.tools.baseline, floats, self.subject, self.rebuild)
        return strict, replace(figures, float_outputs=strict.outputs, float_failed=strict.status is not Status.PASS)

    def _quantization(
        self, verdict: Verdict, figures: Quantization, inside: Inside, ran: FileOutputs, found: Findings
    ) -> tuple[Verdict, Quantization]:
        """The checks of the quantized file itself, apart from the arithmetic that runs it."""
        artifact, baseline, failed = self.artifact, self.tools.baseline, verdict.status is Status.MISMATCH
        if baseline != self.tools:
            with baseline.open(artifact) as file:
                ran = run_file(connect(file, artifact), self.subject, probes=False)
            plain = self._by_budget(ran, baseline)
            if plain.status is Status.MISMATCH:
                verdict = verdict if failed else plain
                found.faults.append(
                    "it misses its budget on the CPU in float32 too" if failed else "that is on the CPU in float32"
                )
            elif failed and self.tools.arithmetic is Arithmetic.FLOAT32:
                found.causes.append("the same file meets its budget on the CPU")
        if artifact.precision is Precision.INT8:
            inside.find_flattened(found)
        if artifact.unquantized is None:
            model = functools.cache(self.rebuild)
            inside.compare_weights_with_pytorch(model, ran, found)
            if artifact.precision is Precision.FP16 and inside.computes_in_float32 and not self.criteria.min_snr:
                require_noise_of_float16(model(), self.subject, ran.ran, found)
            return with_lacking_inputs(verdict, self.subject, ran, model), figures
        # A recipe may choose 4 bits for a layer, and need not round to the nearest step. Only its author can say.
        budget = self.criteria.min_layer_snr
        if not self.tools.options.get("recipe"):
            budget = MIN_LAYER_SNR[artifact.precision] if budget is None else budget
            inside.compare_weights_with_floats(found)
        layers = inside.judge_layers(budget, found)
        if layers and verdict.status is Status.MISMATCH and (baseline == self.tools or found.faults):
            noisiest = some(f"{one.name} ({one.op}, {one.snr_db} dB)" for one in layers[:3])
            found.causes.append(f"the noisiest layers: {noisiest}")
        return verdict, replace(figures, layers=layers, min_layer_snr_db=budget)


def _latency(runner: Runner, arrays: Sequence[np.ndarray]) -> float:
    """The median of three calls, in milliseconds. The runner is already warm."""
    times = []
    for _ in range(3):
        started = time.perf_counter()
        runner.run(arrays)
        times.append(time.perf_counter() - started)
    return round(1000 * statistics.median(times), 2)
