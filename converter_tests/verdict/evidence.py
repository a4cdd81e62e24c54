"""All that a check may look at: what the file returned for each sample, and what earlier checks found."""

import functools
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..core.arrays import write_npz
from ..core.artifact import Artifact, Precision
from ..core.case import Case
from ..core.errors import CannotHold, Reworded, UsageError, describe
from ..core.finding import Finding, FindingKind, Severity
from ..core.result import (
    Culprit,
    FailingInput,
    Latency,
    LayerAgreement,
    OutputResult,
    Quantization,
    Recognition,
    Result,
    Status,
    Visibility,
)
from ..core.task import TaskResult
from ..core.trace import Trace, TraceRequest
from ..model.subject import Subject
from ..targets.graph import Graph
from ..targets.toolchain import Toolchain
from ..targets.wiring import Runner, TooManyRows, connect
from .padding import Compared, Padding

# Runs a file on a subject's samples, and keeps what it returned.

_TIMED_CALLS = 3


@dataclass(frozen=True)
class FileRun:
    tools: Toolchain
    artifact: Artifact
    outputs: Sequence[list[np.ndarray] | None]  # for each sample. None stands for a probe that it was not run on
    lacks: tuple[int, ...] = ()  # the model's inputs that the file does not have
    error: tuple[int, Exception] | None = None  # the probe on which it raised, and what
    latency_ms: float | None = None
    rows_needed: Mapping[int, int] = field(default_factory=dict)  # by sample, where it exceeds the file's fixed sizes

    @property
    def ran(self) -> list[list[np.ndarray]]:
        return [outputs for outputs in self.outputs if outputs is not None]


def run_file(
    tools: Toolchain, artifact: Artifact, runner: Runner, subject: Subject, probes: bool = True, timed: bool = False
) -> FileRun:
    """A file that raises on an ordinary input raises here. One that does so on a probe is still judged on the rest."""
    outputs: list[list[np.ndarray] | None] = [None] * len(subject.samples)
    rows_needed = {}
    for place, sample in enumerate(subject.samples if probes else subject.ordinary):
        print(f"running the file {sample.label}", flush=True)  # a crash is reported with its last output
        if not (subject.state and place):
            runner.reset()
        try:
            outputs[place] = list(runner.run(subject.arrays(place)))
        except TooManyRows as error:
            outputs[place], rows_needed[place] = error.outputs, error.needed
        except CannotHold:
            if not sample.is_probe:
                raise
            if subject.state:  # the later calls would follow another history than PyTorch's
                break
        except Exception as error:
            if sample.is_probe:
                return FileRun(tools, artifact, outputs, runner.lacks, error=(place, error), rows_needed=rows_needed)
            if not place or isinstance(error, UsageError):
                raise
            raise Reworded(f"{describe(error)} [{sample.label}]") from error
    latency = _latency(runner, subject.arrays(0)) if timed and not rows_needed else None
    return FileRun(tools, artifact, outputs, runner.lacks, latency_ms=latency, rows_needed=rows_needed)


def open_and_run(
    tools: Toolchain, artifact: Artifact, subject: Subject, probes: bool = True, timed: bool = False
) -> FileRun:
    with tools.open(artifact) as file:
        return run_file(tools, artifact, connect(file, artifact), subject, probes, timed)


def _latency(runner: Runner, arrays: Sequence[np.ndarray]) -> float:
    """Return the median time of a call, in milliseconds. The runner is already warm."""
    times = []
    for _ in range(_TIMED_CALLS):
        started = time.perf_counter()
        runner.run(arrays)
        times.append(time.perf_counter() - started)
    return round(1000 * statistics.median(times), 2)


@dataclass(frozen=True)
class Figures:
    """What checks have measured. Each field that is not empty becomes the result's field of that name."""

    outputs: tuple[OutputResult, ...] = ()
    probes: tuple[str, ...] = ()
    failing_input: FailingInput | None = None
    quantization: Quantization | None = None
    drift: tuple[float, ...] = ()
    recognition: Recognition | None = None
    tasks: tuple[TaskResult, ...] = ()
    visibility: Visibility | None = None
    conditioned_copy: Status | None = None
    layers: tuple[LayerAgreement, ...] = ()
    culprit: Culprit | None = None
    latency: Latency | None = None

    @property
    def measured(self) -> dict[str, Any]:
        return {name: figure for name, figure in vars(self).items() if figure}

    def with_quantization(self, **fields: Any) -> "Figures":
        assert self.quantization is not None
        return Figures(quantization=replace(self.quantization, **fields))


Observations = Iterator[Finding | Figures]  # what a check yields


@dataclass
class Evidence:
    case: Case
    folder: Path  # the case's own, for files that a failure leaves
    subject: Subject  # PyTorch's side: the model, and the samples with their expected outputs
    file: FileRun  # the converted file as the target runs it, with what it returned for each sample
    runner: Runner  # the same file, still open. ``runner.run(subject.arrays(0))`` calls it again
    # The run that is held to the strict rule: `file` itself, or in reduced precision the float file in float32.
    # A quantized file from elsewhere has none.
    strict: FileRun | None
    on_cpu: FileRun | None = None  # a quantized file on the CPU in float32, if the target runs it elsewhere
    test_copy: Callable[[], Result] | None = (
        None  # tests the case anew with conditioned weights, where that can be done
    )
    counted: Callable[[Sequence[Any]], Iterator[Any]] = iter  # yields the inputs of a long pass, and shows its progress
    findings: list[Finding] = field(default_factory=list)  # those of the checks so far
    figures: Figures = Figures()
    further: Compared = field(default_factory=Compared)  # from the inputs past the samples, once the task has run them

    @property
    def has_fault(self) -> bool:
        return any(finding.severity is Severity.FAULT for finding in self.findings)

    def has(self, kind: FindingKind) -> bool:
        """Whether an earlier check has made such a finding."""
        return any(finding.code == kind.code for finding in self.findings)

    @property
    def judges_reduced(self) -> bool:
        """Whether the precision is reduced. Once the float file has failed, what quantizing it cost says nothing."""
        quantization = self.figures.quantization
        return quantization is not None and not quantization.float_failed

    @property
    def judges_quantized(self) -> bool:
        """The same, if it is the file that has less precision, and not only the arithmetic that runs it."""
        return self.judges_reduced and self.file.artifact.precision is not Precision.FP32

    @functools.cached_property
    def graph(self) -> Graph:
        """What the file holds. Only the formats that can have reduced precision are read."""
        tools = self.file.tools
        return tools.inspector.read_graph(self.file.artifact.path, tools.options.get("signature", ""))

    @functools.cached_property
    def padding(self) -> Padding:
        return Padding(self.subject)

    def watch(self, places: Iterable[int], narrow: bool = False, only: Sequence[Hashable] = ()) -> TraceRequest:
        """Return the request to look inside the file on these samples."""
        feeds = [self.runner.as_held(self.subject.arrays(place)) for place in places]
        return TraceRequest(feeds, self.file.tools.threads, narrow, only)

    def traces(self, places: Iterable[int], narrow: bool = False, only: Sequence[Hashable] = ()) -> Iterator[Trace]:
        """Yield what each of the file's operators computes on these samples."""
        tools = self.file.tools
        return tools.tracer.traces(self.graph, self.file.artifact, tools.options, self.watch(places, narrow, only))

    def at_ends(self, side: str) -> list[dict[str, np.ndarray]]:
        """Return PyTorch's "inputs" or "outputs" for each ordinary sample, by their names in the file."""
        subject = self.subject
        tensors = self.runner.inputs if side == "inputs" else self.runner.outputs
        calls = []
        for place, sample in enumerate(subject.ordinary):
            pairs = (
                (subject.input_names, subject.arrays(place)) if side == "inputs" else (subject.names, sample.expected)
            )
            arrays = dict(zip(*pairs, strict=True))
            calls.append({tensor.name: arrays[tensor.model_name] for tensor in tensors if tensor.model_name in arrays})
        return calls

    def save_failing_input(self, place: int) -> FailingInput:
        """Keep the sample that a failure is about, in a form that `--input` reads."""
        sample = self.subject.samples[place]
        path = self.folder / "failing-input.npz"
        write_npz(path, dict(zip(self.subject.input_names, self.subject.arrays(place), strict=True)))
        return FailingInput(place, sample.label, sample.is_probe, str(path), sample.id)
