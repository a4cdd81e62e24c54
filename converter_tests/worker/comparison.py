"""The run and compare stages of a float file: it gets every input, and its outputs are judged. They run in a worker."""

import functools
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..compare.leeway import Rerun
from ..compare.metrics import is_float
from ..compare.output import compare_output
from ..compare.verdict import Verdict, judge
from ..core.errors import CannotHold, CaseError, Reworded, UsageError, describe, fault_of, some
from ..core.result import FailingInput, Status
from ..targets.wiring import Runner
from .flat import Flat
from .inputs.probes import changing_probe
from .rounding.reruns import reruns
from .subject import Subject

FAILING_INPUT = "failing-input.npz"


@dataclass(frozen=True)
class FileOutputs:
    """What a file returned for each of a subject's samples. None stands for a probe that it was not run on."""

    outputs: list[list[np.ndarray] | None]
    lacks: tuple[int, ...] = ()  # the model's inputs that the file does not have
    error: tuple[int, Exception] | None = None  # the probe on which it raised, and what

    @property
    def ran(self) -> list[list[np.ndarray]]:
        return [outputs for outputs in self.outputs if outputs is not None]


def run_file(runner: Runner, subject: Subject, probes: bool = True) -> FileOutputs:
    """A file that raises on an ordinary input raises here. One that does so on a probe is still judged on the rest."""
    outputs: list[list[np.ndarray] | None] = [None] * len(subject.samples)
    for sample, origin in enumerate(subject.origins[: None if probes else subject.ordinary]):
        print(f"running the file {origin.words}", flush=True)  # a crash is reported with its last output
        if not (subject.state and sample):
            runner.reset()
        try:
            outputs[sample] = list(runner.run(subject.arrays(sample)))
        except CannotHold:
            if not origin.probe:
                raise
            if subject.state:  # the later calls would follow another history than PyTorch's
                break
        except Exception as error:
            if origin.probe:
                return FileOutputs(outputs, runner.lacks, (sample, error))
            if not sample or isinstance(error, UsageError):
                raise
            raise Reworded(f"{describe(error)} [{origin.words}]") from error
    return FileOutputs(outputs, runner.lacks)


def judge_file(subject: Subject, ran: FileOutputs, rebuild: Callable[[], Flat]) -> Verdict:
    """`rebuild` makes the model anew. It is called only if something differs."""
    model = functools.cache(rebuild)

    @functools.cache
    def same_model() -> Flat:
        # How another model rounds says nothing about this one.
        loose = replace(subject.rule, rtol=0.1, atol=None)
        for expected, again in zip(subject.expected[0], model().evaluate(subject.samples[0]), strict=True):
            if is_float(expected) and 2 * compare_output("", expected, again, loose).mismatched > expected.size:
                raise CaseError("building the model again gives other outputs")
        return model()

    def rerun(sample: int) -> Iterable[Rerun]:
        print(f"asking PyTorch whether rounding explains the difference {subject.origins[sample].words}", flush=True)
        try:
            before, probe = subject.samples[:sample], subject.origins[sample].probe
            yield from reruns(same_model(), subject.samples[sample], before, subject.expected[sample], probe)
        except Exception as error:
            raise CaseError(describe(error)) from error

    verdict = judge(subject.names, subject.expected, ran.outputs, subject.rule, rerun, subject.origins)
    if ran.error and verdict.status is not Status.MISMATCH:
        sample, error = ran.error
        message = f"matches on your inputs; the file fails {subject.origins[sample].words}\n{describe(error)}"
        verdict = replace(verdict, status=Status.ERROR, message=message, failing=sample, fault=fault_of(error))
    if subject.state and verdict.failing:
        keeps = f"the model keeps state in {some(subject.state)}"
        if subject.origins[verdict.failing].probe:
            line = f"that was call {verdict.failing + 1} of a sequence, and {keeps}, so earlier calls may be the cause"
            verdict = replace(verdict, message=f"{verdict.message}\n{line}")
        else:
            line = f"{keeps}, which the file forgets or gets wrong between calls"
            verdict = replace(verdict, message=f"{line}\n{verdict.message}")
    if verdict.failing is not None and subject.origins[verdict.failing].probe and not ran.lacks:
        line = "if your inputs can never be like that, give --no-probes (the setting `probes = false`)"
        verdict = replace(verdict, message=f"{verdict.message}\n{line}")
    return with_lacking_inputs(verdict, subject, ran, model)


def with_lacking_inputs(verdict: Verdict, subject: Subject, ran: FileOutputs, model: Callable[[], Flat]) -> Verdict:
    """A converter may drop an input that the model never reads, and no other."""
    lines, unread = [], []
    for position in ran.lacks:
        name = subject.input_names[position]
        if words := changing_probe(model(), subject.samples[: subject.ordinary], position):
            lines.append(f"the file has no input `{name}`, but PyTorch's output changes {words}")
        else:
            unread.append(f"`{name}`")
    if unread:
        note = f"the file has no input {some(unread)}, which did not change PyTorch's output either"
        verdict = replace(verdict, notes=(*verdict.notes, note))
    if not lines:
        return verdict
    earlier = [verdict.message] if verdict.status is Status.MISMATCH else []
    return replace(verdict, status=Status.MISMATCH, message="\n".join([*lines[:3], *earlier]))


def save_failing_input(subject: Subject, sample: int, folder: Path) -> FailingInput:
    """In a form that `--input` reads."""
    origin, path = subject.origins[sample], folder / FAILING_INPUT
    with zipfile.ZipFile(path, "w") as archive:  # np.savez would take an input called `file` for its own argument
        for name, array in zip(subject.input_names, subject.arrays(sample), strict=True):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    return FailingInput(sample, origin.words, origin.probe, str(path))
