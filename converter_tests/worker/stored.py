"""A folder of ONNX test data as the reference: its stored outputs stand in for PyTorch's."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..compare import rows
from ..compare.output import compare_output
from ..compare.tolerance import Rule
from ..compare.verdict import Verdict
from ..core.artifact import Artifact
from ..core.case import Mode
from ..core.errors import CaseError, UsageError
from ..core.job import Job
from ..core.result import OutputResult, Status
from ..sources.onnx_data.finding import is_archive, unpack
from ..sources.onnx_data.reading import DataSet, read_folder
from ..targets.interface import OpenFile
from ..targets.wiring import Runner
from .stages import Stages


class StoredReference:
    def __init__(self, job: Job) -> None:
        place, given = Path(job.case.model.location), job.case.criteria
        try:
            self._test = read_folder(unpack(place, job.folder / "unpacked") if is_archive(place) else place)
        except UsageError as error:  # a damaged folder among many is that case's failure, not a wrong call
            raise CaseError(str(error)) from None
        stored = self._test.rule
        self._rule = replace(
            stored,
            rtol=stored.rtol if given.rtol is None else given.rtol,
            atol=stored.atol if given.atol is None else given.atol,
            unordered=stored.unordered if given.compare is Mode.AUTO else given.compare is Mode.ROWS,
        )

    def start(self, stage: Stages) -> contextlib.AbstractContextManager[Artifact]:
        return contextlib.nullcontext(Artifact(self._test.model))

    def converted(self, artifact: Artifact) -> None:
        """There is no model to free."""

    def paired(self, file: OpenFile, artifact: Artifact) -> Artifact:
        return artifact

    def connect(self, file: OpenFile, artifact: Artifact) -> Runner:
        """The data already has the file's own names and layouts."""
        return Runner(file.run, file.inputs, file.outputs)

    def run(self, runner: Runner) -> list[Mapping[str, Any]]:
        return [runner.run(data.inputs) for data in self._test.sets]

    def compare(self, outputs: list[Mapping[str, Any]], artifact: Artifact, runner: Runner, stage: Stages) -> None:
        stage.judged(_judge(self._test.sets, outputs, self._rule))


def _leaves(name: str, value: Any) -> Iterator[tuple[str, np.ndarray | str]]:
    """Tensors, and words for the structure around them, which must agree too."""
    if value is None:
        yield name, "nothing"
    elif isinstance(value, list | Mapping):
        items = sorted(value.items()) if isinstance(value, Mapping) else list(enumerate(value))
        yield (
            name,
            f"a map of {[key for key, _ in items]}" if isinstance(value, Mapping) else f"a sequence of {len(items)}",
        )
        for key, item in items:
            yield from _leaves(f"{name}[{key}]", item)
    else:
        array = np.asarray(value)
        if array.dtype.kind in "OSU":
            words = [word.decode(errors="replace") if isinstance(word, bytes) else str(word) for word in array.flat]
            array = np.array(words, object).reshape(array.shape)
        yield name, array


def _compare_set(data: DataSet, outputs: Mapping[str, Any], rule: Rule) -> list[OutputResult]:
    pairs: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    for output, value in data.outputs.items():
        for (name, wanted), (_, found) in zip(_leaves(output, value), _leaves(output, outputs[output]), strict=False):
            if not isinstance(wanted, str) and not isinstance(found, str):
                pairs[name] = wanted, found
                continue
            wanted_form, found_form = (one if isinstance(one, str) else "a tensor" for one in (wanted, found))
            if wanted_form != found_form:
                return [OutputResult(name, problem=f"is {found_form}, but {wanted_form} is expected")]
    expected, actual = [pair[0] for pair in pairs.values()], [pair[1] for pair in pairs.values()]
    actual = rows.align(list(pairs), expected, actual, rule)
    return [compare_output(*output, rule) for output in zip(pairs, expected, actual, strict=True)]


def _judge(sets: Sequence[DataSet], actual: Sequence[Mapping[str, Any]], rule: Rule) -> Verdict:
    worst: dict[str, OutputResult] = {}
    for number, (data, outputs) in enumerate(zip(sets, actual, strict=True)):
        for result in _compare_set(data, outputs, rule):
            candidates = (replace(result, sample=number), *([worst[result.name]] if result.name in worst else ()))
            worst[result.name] = max(candidates, key=lambda one: (bool(one.problem), one.max_error or 0.0))
    lines = [f"output '{one.name}' {one.problem} [{sets[one.sample].name}]" for one in worst.values() if one.problem]
    return Verdict(Status.MISMATCH if lines else Status.PASS, "\n".join(lines[:3]), tuple(worst.values()))
