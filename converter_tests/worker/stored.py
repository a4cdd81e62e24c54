"""The stages of a folder of stored test data, which stands in for PyTorch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .. import targets
from ..compare import rows
from ..compare.output import compare_output
from ..compare.tolerance import Rule
from ..compare.verdict import Verdict
from ..core.case import Case, Mode
from ..core.errors import CaseError, UsageError
from ..core.result import OutputResult, Stage, Status
from ..sources.onnx_data.finding import is_archive, unpack
from ..sources.onnx_data.reading import DataSet, read_folder
from ..targets.onnx import OnnxBackend
from .stages import Stages


def run_stored_data(case: Case, stage: Stages) -> None:
    with stage(Stage.BUILD):
        backend = targets.create(case)
        assert isinstance(backend, OnnxBackend)
        folder = Path(case.model.location)
        try:
            test = read_folder(unpack(folder, case.folder / "unpacked") if is_archive(folder) else folder)
        except UsageError as error:  # a damaged folder among many is that case's failure, not a wrong call
            raise CaseError(str(error)) from None
        if not is_archive(folder):
            stage.produced(test.model)
    with stage(Stage.CONVERT):
        backend.compile(test.model)
    with stage(Stage.CHECK, fatal=False):
        backend.check(test.model)
    with stage(Stage.LOAD):
        session = backend.open(test.model)
        stage.record(file_inputs=session.inputs, file_outputs=session.outputs)
    with stage(Stage.RUN):
        positions = {tensor.name: position for position, tensor in enumerate(session.inputs)}
        # An initializer that the data overrides goes by name.
        feeds: list[Any] = [
            {positions.get(name, name): value for name, value in data.inputs.items()} for data in test.sets
        ]
        actual = [dict(zip((t.name for t in session.outputs), session.run(feed), strict=True)) for feed in feeds]
    with stage(Stage.COMPARE):
        given, stored = case.criteria, test.rule
        rule = replace(
            stored,
            rtol=stored.rtol if given.rtol is None else given.rtol,
            atol=stored.atol if given.atol is None else given.atol,
            unordered=stored.unordered if given.compare is Mode.AUTO else given.compare is Mode.ROWS,
        )
        stage.judged(_judge(test.sets, actual, rule))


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
        for (name, ours), (_, theirs) in zip(_leaves(output, value), _leaves(output, outputs[output]), strict=False):
            if not isinstance(ours, str) and not isinstance(theirs, str):
                pairs[name] = ours, theirs
                continue
            wanted, found = (one if isinstance(one, str) else "a tensor" for one in (ours, theirs))
            if wanted != found:
                return [OutputResult(name, problem=f"is {found}, but {wanted} is expected")]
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
