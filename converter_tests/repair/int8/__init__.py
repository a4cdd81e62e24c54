"""From a quantized file that fails to one that passes. `ladder` makes the files, and `run_case` judges them.

The search looks only at the calibration data. The verdict is on the inputs, which the search never saw.
"""

import itertools
import shutil
import statistics
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ...case import process
from ...case.converted import Converted
from ...case.halving import MOST_CALIBRATING, can_be_halved, halved, spread
from ...case.pipeline import run_case
from ...case.stages import Stages
from ...core.artifact import Artifact, Precision
from ...core.case import Job
from ...core.errors import OutOfTime, UsageError, describe
from ...core.files import copy_whole
from ...core.finding import FindingKind, Severity
from ...core.result import FileFigures, LayerCost, Remedy, RemedyKind, Repair, Result, Stage, Status
from ...core.status import with_findings
from ...model.flat import to_numpy
from ...model.subject import Subject
from ...targets.layer_names import kept_in_float, layers_named
from ...targets.protocols import Tunable
from ...verdict import run_checks
from ..latency import run_checks_and_time
from .files import FloatFile
from .ladder import Ladder
from .network import Inputs, ModelOperator, exported
from .noise import Reference
from .trials import Bench, Candidate

_MEASURING = 32  # inputs, on which noise is measured
_TO_SPLIT = 8  # inputs
# Calibration data is unlike the inputs if a file has so much more noise on those, and their values differ so in size.
_UNLIKE = 3.0  # dB
_OTHER_SIZE = 1.5  # times
_NAMED = 12  # layers
_OF_THE_MODEL = ("untrained-weights",)  # the findings that hold for any of its files

NO_SEARCH = FindingKind("no-search", Severity.NOTE, "no better file was searched for: {reason}")


def repaired(job: Job, origin: Converted, subject: Subject, failure: Result, seconds: float) -> Result:
    """Return the result of the best file, with its `repair`. Where no remedy can apply, return `failure`.

    That file is in the job's folder, under `fixed` if it passes and otherwise under `best`.
    """
    tools = origin.tools
    if not (tools.quantizes and isinstance(tools.quantizer, Tunable) and _is_noisy(failure, subject)):
        return failure
    if reason := _why_not(origin, subject):
        return with_findings(failure, [NO_SEARCH(reason=reason)])
    deadline = time.monotonic() + seconds
    process.report((Stage.QUANTIZE, failure))
    try:
        is_calibrated = tools.precision is Precision.INT8
        search = _RemedySearch(job, origin, subject, failure, on_inputs=not is_calibrated)
        result = search.run(deadline)
        if search.finds_data_unlike:
            result = _RemedySearch(job, origin, subject, failure, on_inputs=True).run(deadline)
    except UsageError:
        raise
    except Exception as error:
        traceback.print_exc()
        result = with_findings(failure, [NO_SEARCH(reason=f"the search failed: {describe(error)}")])
    finally:
        shutil.rmtree(job.folder / "tried", ignore_errors=True)
    for left in job.folder.glob("best-so-far.*"):
        left.unlink()
    return result


def _is_noisy(result: Result, subject: Subject) -> bool:
    """Whether a file with less noise might pass where this one does not."""
    if not result.is_float_file_right:
        return False
    if result.stage is not Stage.COMPARE:  # as when a divisor is rounded to zero
        return result.status is Status.ERROR
    has_enough = subject.evaluation is not None and subject.evaluation.has_enough
    is_in_doubt = any(finding.code.endswith("in-doubt") for finding in result.findings)
    return result.status is Status.MISMATCH or (result.status is Status.BLIND and is_in_doubt and has_enough)


def _why_not(origin: Converted, subject: Subject) -> str:
    if origin.tools.options.get("recipe"):
        return "the recipe decides how the file is quantized"
    if subject.state:
        return "the model keeps state between calls"
    if origin.tools.precision is not Precision.INT8 and not can_be_halved(subject):
        return "it needs trained weights, and several real inputs as --input"
    return ""


@dataclass(frozen=True, kw_only=True)
class _Made(Converted):
    """The origin of a file that the search has already made."""

    artifact: Artifact

    def supply(self, subject: Subject, stages: Stages) -> Artifact:
        return stages.produced(self.artifact)


class _RemedySearch:
    def __init__(self, job: Job, origin: Converted, subject: Subject, failure: Result, on_inputs: bool) -> None:
        """`on_inputs` searches on every other input, in place of the calibration data, and confirms on the rest."""
        self._job = job
        self._origin = origin
        self._failure = failure
        self._on_inputs = on_inputs
        self._verdicts = 0
        self.finds_data_unlike = False
        self._subject = subject = halved(subject) if on_inputs else subject
        samples = [one.load() for one in spread(subject.calibration, MOST_CALIBRATING)]
        self._searched = len(samples)
        samples, measured = _split(samples)
        model = origin.prepare(subject.to_convert())
        network = exported(model)
        unordered = {place for place, port in enumerate(model.outputs) if port.count}
        unordered |= subject.evaluation.unordered if subject.evaluation else set()
        expected = [list(map(to_numpy, network.run(inputs))) for inputs in measured]
        reference = Reference(measured, expected, unordered)
        self._bench = Bench(origin.tools, subject, reference, samples, job.folder / "tried")

        self._plain = self._bench.convert(network, model)
        kept = _kept_by_user(self._plain, subject, origin.tools.options["keep_float"])
        subject.model.release()  # the converter may have changed it
        self._failing = replace(
            self._plain.artifact, path=Path(str(failure.artifact)), precision=origin.tools.precision
        )
        self._ladder = Ladder(self._bench, self._plain, self._bench.snr(self._failing), kept, self._keep)

    def _keep(self, trial: Candidate) -> None:
        """For the user who stops the search."""
        assert trial.artifact is not None
        copy_whole(trial.artifact.path, self._job.folder / f"best-so-far{trial.artifact.suffix}")

    def run(self, deadline: float) -> Result:
        self._bench.deadline = deadline
        result = self._failure
        judged = None
        is_complete = True
        is_settled = False
        try:
            for judged in self._ladder.offers():
                result = self._verdict(judged)
                self.finds_data_unlike = self._verdicts == 1 and self._is_unlike(judged, result)
                is_settled = self.finds_data_unlike or not _is_noisy(result, self._subject)
                if is_settled:
                    break
        except OutOfTime:
            is_complete = False
        self._bench.deadline = float("inf")
        best = self._ladder.best
        if not is_settled and best.artifact and (judged is None or best is not judged):
            judged = best
            result = self._verdict(judged)
        return self._reported(result, judged, is_complete)

    def _verdict(self, trial: Candidate) -> Result:
        self._verdicts += 1
        print(f"checking the file with {', '.join(remedy.kind for remedy in trial.remedies)}", flush=True)
        folder = self._job.folder / "best"
        artifact = self._bench.placed(trial, folder)
        job = replace(self._job, folder=folder, keep=True, earlier_pass=None)

        def build(job: Job, stages: Stages) -> tuple[Converted, Subject]:
            failure = self._failure
            stages.record(weights=failure.weights, checkpoint=failure.checkpoint, rewrites=failure.rewrites)
            stages.add([*self._subject.findings, *(one for one in failure.findings if one.code in _OF_THE_MODEL)])
            return _Made(job, self._origin.tools, artifact=artifact), self._subject

        result = run_case(job, build, run_checks_and_time if job.case.is_shipped else run_checks)
        print(f"{result.status}: {result.message}", flush=True)
        process.report((Stage.QUANTIZE, self._failure))
        return result

    def _is_unlike(self, trial: Candidate, result: Result) -> bool:
        """Whether the file fails because it is far worse on the inputs than on the calibration data."""
        if result or self._on_inputs or not can_be_halved(self._subject):
            return False
        is_worse = result.snr_db is not None and result.snr_db < trial.snr - _UNLIKE
        sizes = [_sizes(self._bench.samples), _sizes([sample.inputs for sample in self._subject.ordinary])]
        is_other_size = any(max(pair) > _OTHER_SIZE * min(pair) for pair in zip(*sizes, strict=True))
        return (is_worse or result.stage is Stage.RUN) and is_other_size

    def _reported(self, result: Result, trial: Candidate | None, is_complete: bool) -> Result:
        if trial and result:
            fixed = self._job.folder / "fixed"
            shutil.rmtree(fixed, ignore_errors=True)
            (self._job.folder / "best").rename(fixed)
            result = replace(result, artifact=str(fixed / Path(str(result.artifact)).name))
        remedies = trial.remedies if trial else ()
        if self._on_inputs and self._origin.tools.precision is Precision.INT8:
            remedies = (Remedy(RemedyKind.INPUTS), *remedies)
        repair = Repair(
            options={},
            passes=bool(result),
            problem=result.message,
            file=str(result.artifact) if trial else "",
            recipe="",
            calibration="",
            searched=self._searched,
            files=tuple(self._figures(result, trial)),
            layers=tuple(self._costs(trial)) if trial else (),
            is_complete=is_complete or bool(result),
            is_in_doubt=result.status is Status.BLIND,
            remedies=remedies,
            verdicts=self._verdicts,
            notes=tuple(self._ladder.notes),
        )
        return replace(result, repair=repair)

    def _figures(self, result: Result, trial: Candidate | None) -> Iterator[FileFigures]:
        failing = self._origin.tools.inspector.read_graph(self._failing.path, "")
        files = [
            ("float", self._plain.artifact, 0.0, ()),
            (
                "failing",
                self._failing,
                1 - self._plain.share_of(self._plain.left_in_float(failing)),
                self._failure.tasks,
            ),
        ]
        if trial and trial.artifact:
            name = "fixed" if result else "best"
            files.append((name, trial.artifact, self._ladder.share_in_integers(trial), result.tasks))
        latencies = self._bench.latencies([artifact for _, artifact, _, _ in files])
        for (name, artifact, share, tasks), latency in zip(files, latencies, strict=True):
            task = replace(tasks[0], worst=()) if tasks else None
            yield FileFigures(name, self._origin.tools.size_of(artifact), latency, round(share, 4), task)

    def _costs(self, trial: Candidate) -> Iterator[LayerCost]:
        file = trial.plan.form.file
        noises = self._ladder.noise_by_node
        for node in sorted(noises, key=lambda node: -noises[node])[:_NAMED]:
            own: ModelOperator = node.meta["origin"]
            named = file.representative(own)
            yield LayerCost(
                named.module or ("input" if node.op == "placeholder" else "forward"),
                (named.kind,),
                named.source,
                loss=None,
                noise=round(noises[node] ** 0.5, 5),
                share=round(file.share_of([own]), 4),
                is_kept=own in trial.plan.in_float,
            )


def _split(samples: Sequence[Inputs]) -> tuple[list[Inputs], list[Inputs]]:
    """Return those to fit to, and others that show what is clipped on inputs that the fit has not seen."""
    if len(samples) < _TO_SPLIT:
        return list(samples), list(samples)
    held = spread(range(len(samples)), min(_MEASURING, len(samples) // 2))
    return [one for place, one in enumerate(samples) if place not in held], [samples[place] for place in held]


def _sizes(samples: Sequence[Inputs]) -> list[float]:
    """Return the mean magnitude of each input of floats."""
    floats = (own for own in zip(*samples, strict=True) if own[0].is_floating_point())
    return [statistics.fmean(float(tensor.abs().mean()) for tensor in own) for own in floats]


def _kept_by_user(file: FloatFile, subject: Subject, names: Sequence[object]) -> frozenset[ModelOperator]:
    if not names:
        return frozenset()
    flat = subject.model.get()
    members = [(origin, node) for origin, nodes in file.members.items() for node in nodes]
    layers = layers_named(flat, (node.meta["origin"].module for _, node in members))
    return frozenset(origin for origin, _ in itertools.compress(members, kept_in_float(names, layers)))
