"""Searches for the cheapest change that makes a quantized file good enough: other ranges, then layers in float."""

import contextlib
import itertools
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...case import process
from ...case.building import build
from ...case.converted import Converted
from ...case.origin import toolchain_for
from ...case.pipeline import run_case
from ...case.stages import Stages
from ...core.arrays import write_npz
from ...core.artifact import Artifact, Precision
from ...core.errors import UsageError
from ...core.files import clear, copy_whole, written_whole
from ...core.result import FileFigures, LayerCost, Repair, Result, Status
from ...core.sample import Sample
from ...model.evaluation import Half
from ...model.fingerprint import digest_of
from ...model.flat import to_numpy
from ...model.subject import Subject
from ...targets.interface import Workspace
from ...targets.toolchain import Toolchain
from ...targets.wiring import connect
from ...verdict.evidence import Evidence, run_file
from ..part import PartRequest
from .scoring import FAILED, FileLayer, Score, Scorer, find_layers, source_of

_MOST_IN_FLOAT = 0.5  # of the multiply-adds. With more, the file is hardly a quantized one
_FREE = 0.01  # of the multiply-adds, added to each layer's own: even a light one costs its casts
_CLEARLY = 0.85  # of the noise, which other calibration data must get under to be worth the change
_NAMED = 12  # layers
_FEWEST = 2  # inputs


class _OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class _Remedy:
    calibrator: str
    recalibrates: bool = False  # on the inputs that the search uses, in place of the calibration data
    kept: tuple[str, ...] = ()

    @property
    def options(self) -> dict[str, Any]:
        return {"calibrator": self.calibrator, "keep_float": self.kept}


@dataclass(frozen=True, kw_only=True)
class _Quantized(Converted):
    """The origin of a file that the search has already made."""

    artifact: Artifact

    def supply(self, subject: Subject, stages: Stages) -> Artifact:
        return stages.produced(self.artifact)


class _Search:
    def __init__(self, request: PartRequest, subject: Subject, tools: Toolchain, source: Artifact) -> None:
        self._deadline = time.monotonic() + request.seconds
        self._subject = subject
        self._tools = tools
        self._source = source
        self._workspaces = [Workspace(request.folder / "tried", tools.threads, calibrations={}) for _ in range(2)]
        self._best_so_far = request.job.folder / f"best-so-far{source.suffix}"
        plain = replace(tools.on_cpu, precision=Precision.FP32)
        with plain.open(source) as file:
            runner = connect(file, source)
            ran = run_file(plain, source, runner, subject, probes=False)
            evidence = Evidence(request.job.case, request.folder, subject, ran, runner, ran)
            self.layers = find_layers(evidence)
            assert request.failure is not None
            self.scorer = Scorer(evidence, tools, request.failure)
        self.scores: dict[_Remedy, Score] = {}
        self.alone: dict[FileLayer, Score] = {}
        self.best: _Remedy | None = None

    def quantized(self, remedy: _Remedy, workspace: Workspace) -> Artifact:
        clear(workspace.folder)
        subject = replace(self._subject, calibration=self.scorer.samples) if remedy.recalibrates else self._subject
        options = {**self._tools.options, **remedy.options}
        return self._tools.quantizer.quantize(self._source, subject.to_convert(), options, workspace)

    def share(self, remedy: _Remedy) -> float:
        """Return the share of the multiply-adds that it leaves in float."""
        return sum(layer.share for layer in self.layers if layer.name in remedy.kept)

    def _keeping(self, ranges: _Remedy, kept: Collection[FileLayer]) -> _Remedy:
        return replace(ranges, kept=tuple(layer.name for layer in self.layers if layer in kept))

    def _rank(self, remedy: _Remedy) -> tuple[float, ...]:
        return max(self.scores[remedy].excess, 1), self.share(remedy), len(remedy.kept), remedy.recalibrates

    def _score(self, remedy: _Remedy, is_candidate: bool = True) -> Score:
        if time.monotonic() > self._deadline and self.best:
            raise _OutOfTime
        if remedy in self.scores:
            return self.scores[remedy]
        try:
            artifact = self.quantized(remedy, self._workspaces[remedy.recalibrates])
        except UsageError:
            raise
        except Exception as error:
            print(f"the quantizer refuses {remedy}: {error}")
            return self.scores.setdefault(remedy, FAILED)
        self.scores[remedy] = self.scorer.score(artifact)
        print(f"{remedy if is_candidate else 'one layer alone'}: {self.scores[remedy]}", flush=True)
        if is_candidate and (self.best is None or self._rank(remedy) < self._rank(self.best)):
            self.best = remedy
            copy_whole(artifact.path, self._best_so_far)
        return self.scores[remedy]

    def run(self) -> bool:
        """Return whether it came to its end in time."""
        choices = [_Remedy("auto")]
        if self._tools.precision is Precision.INT8:
            choices += [_Remedy("average"), _Remedy("auto", recalibrates=True)]
        try:
            if min(self._score(one).excess for one in choices) > 1 and self.layers[1:]:
                # Averaged ranges clip, which hides the layers that are to blame.
                is_better = self.scores[choices[-1]].noise < _CLEARLY * self.scores[choices[0]].noise
                ranges = choices[-1 if is_better else 0]
                self._shrink(ranges, self._grow(ranges, self._ranked(ranges)))
        except _OutOfTime:
            return False
        return True

    def _ranked(self, ranges: _Remedy) -> list[FileLayer]:
        """Return the layers by what each costs when it alone is quantized, for what it computes."""
        for done, layer in enumerate(self.layers):
            process.count(done, len(self.layers), always=True)
            self.alone[layer] = self._score(self._keeping(ranges, set(self.layers) - {layer}), is_candidate=False)
        process.count(len(self.layers), len(self.layers), always=True)
        return sorted(self.layers, key=lambda layer: -self.alone[layer].cost / (layer.share + _FREE))

    def _grow(self, ranges: _Remedy, ranked: Sequence[FileLayer]) -> list[FileLayer]:
        """Return the first of those layers, if they are enough. It tries twice as many each time."""
        affordable: list[FileLayer] = []
        for layer in ranked[:-1]:
            if layer.share + sum(one.share for one in affordable) <= _MOST_IN_FLOAT:
                affordable.append(layer)
        for count in _doubling(len(affordable)):
            if self._score(self._keeping(ranges, affordable[:count])).excess <= 1:
                return affordable[:count]
        return []

    def _shrink(self, ranges: _Remedy, kept: list[FileLayer]) -> None:
        """Quantize again each of the layers that can be, the heaviest and least harmful first."""
        for layer in kept[::-1]:
            fewer = [one for one in kept if one is not layer]
            if self._score(self._keeping(ranges, fewer)).excess <= 1:
                kept = fewer


def _doubling(most: int) -> Iterator[int]:
    yield from itertools.takewhile(lambda count: count < most, (2**power for power in itertools.count()))
    yield most


def repair(request: PartRequest) -> Repair | None:
    """Return None for a model whose file this search cannot judge."""
    job = request.job
    failure = request.failure
    assert failure is not None
    assert failure.artifact is not None
    tools = toolchain_for(job.case)
    origin = Converted(job, tools)
    subject = build(replace(job.case, recipe=replace(job.case.recipe, probes=False)), origin)
    if (
        subject.evaluation is None
        or not subject.evaluation.decides
        or subject.evaluation.inputs < _FEWEST
        or subject.state
    ):
        return None
    fixed = job.folder / "fixed"
    clear(request.folder / "float")
    source = tools.exporter.convert(
        subject.to_convert(), tools.options, Workspace(request.folder / "float", tools.threads)
    )
    subject.model.release()  # the converter may have changed it
    search = _Search(request, subject, tools, source)
    is_complete = search.run()
    assert search.best is not None
    held_out = replace(subject, evaluation=replace(subject.evaluation, half=Half.SECOND))

    def examined(remedy: _Remedy, folder: Path) -> Result:
        artifact = search.quantized(remedy, Workspace(folder, tools.threads, writes_recipe=True))
        own = replace(job, folder=folder, keep=True)
        origin = _Quantized(own, replace(tools, options={**tools.options, **remedy.options}), artifact=artifact)
        return run_case(own, lambda job, stages: (origin, held_out))

    before = examined(
        _Remedy(tools.options["calibrator"], kept=tools.options["keep_float"]), request.folder / "failing"
    )
    after = examined(search.best, fixed)
    with contextlib.suppress(FileNotFoundError):
        (job.folder / f"best-so-far{source.suffix}").unlink()
    return Repair(
        options=search.best.options,
        passes=bool(after),
        problem=after.message,
        file=str(after.artifact),
        recipe=str(fixed / "recipe.json"),
        calibration=_saved(search.scorer.samples, subject, request.lasting) if search.best.recalibrates else "",
        searched=len(search.scorer.samples),
        files=tuple(_figures(before, after, 1 - search.share(search.best))),
        layers=tuple(_costs(search, subject)),
        is_complete=is_complete,
        is_in_doubt=after.status is Status.BLIND,
    )


def _saved(samples: Sequence[Sample], subject: Subject, folder: Path) -> str:
    """Write the inputs in a form that `--calibration` reads, to a folder that is named after them."""
    each = [dict(zip(subject.input_names, map(to_numpy, sample.inputs), strict=True)) for sample in samples]
    folder /= f"calibration-{digest_of(array for one in each for array in one.values())[:12]}"
    if not folder.exists():
        with written_whole(folder) as draft:
            draft.mkdir(parents=True)
            for number, arrays in enumerate(each):
                write_npz(draft / f"{number}.npz", arrays)
    return str(folder)


def _figures(before: Result, after: Result, reduced: float) -> Iterator[FileFigures]:
    if after.quantization and after.tasks:
        task = after.tasks[0]
        own = replace(task, converted=task.pytorch, loss=0.0, least_loss=0.0, most_loss=0.0, worst=())
        yield FileFigures("float", after.quantization.float_size or 0, after.quantization.float_latency_ms, 0.0, own)
    for name, result, share in (("failing", before, 1.0), ("fixed" if after else "best", after, reduced)):
        if result.quantization:
            first = replace(result.tasks[0], worst=()) if result.tasks else None
            yield FileFigures(name, result.quantization.size, result.quantization.latency_ms, round(share, 4), first)


def _costs(search: _Search, subject: Subject) -> Iterator[LayerCost]:
    assert search.best is not None
    for layer in sorted(search.alone, key=lambda layer: -search.alone[layer].cost)[:_NAMED]:
        score = search.alone[layer]
        yield LayerCost(
            layer.name,
            layer.ops,
            source_of(subject, layer.name),
            loss=None if score is FAILED else round(score.loss, 4),
            noise=None if score is FAILED else round(score.noise, 5),
            share=round(layer.share, 4),
            is_kept=layer.name in search.best.kept,
        )
