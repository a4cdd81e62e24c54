"""A folder of ONNX test data as the reference: its stored outputs stand in for PyTorch's."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..compare import rows
from ..compare.output import compare_output
from ..core.artifact import Artifact
from ..core.case import Job
from ..core.errors import CaseError, UsageError
from ..core.files import sha256
from ..core.finding import Finding, FindingKind, Severity
from ..core.model_settings import Matching
from ..core.result import OutputResult, Result, Stage, not_compared
from ..sources.onnx_data.finding import is_archive, unpack
from ..sources.onnx_data.reading import DataSet, StoredTest, read_folder
from ..targets.interface import Workspace
from ..verdict.differences import Judgement, figures_of, finding_of
from .converted import compiled
from .origin import toolchain_for
from .pipeline import JobAnswer, measured
from .stages import Stages

OUTPUT_STRUCTURE = FindingKind(
    "output-structure", Severity.FAULT, "output '{subject}' is {found}, but {wanted} is expected [{input}]"
)


def test_stored_data(job: Job) -> JobAnswer:
    """Go through the stages of `pipeline`, with no model. The data already has the file's own names and layouts."""
    return measured(lambda: _run(job))


def _run(job: Job) -> Result:
    stages = Stages(not_compared(*job.case.key))
    with stages.until_one_fails():
        with stages(Stage.BUILD):
            tools = toolchain_for(job.case)
            test = _read(job)
        with stages(Stage.CONVERT):
            workspace = Workspace(job.folder, tools.threads, job.low_memory)
            artifact = compiled(stages.produced(Artifact(test.model)), tools, workspace)
        with stages(Stage.CHECK, fatal=False):
            if job.keeps_files:
                stages.record(sha256=sha256(artifact.path))
            tools.check(artifact)
        with contextlib.ExitStack() as open_files:
            with stages(Stage.LOAD):
                file = open_files.enter_context(tools.open(artifact))
                stages.record(file_inputs=file.inputs, file_outputs=file.outputs)
            with stages(Stage.RUN):
                outputs = [file.run(data.inputs) for data in test.sets]
        with stages(Stage.COMPARE):
            judgement = _judge(test, outputs)
            stages.record(outputs=judgement.outputs)
            stages.conclude(judgement.findings)
    return stages.result


def _read(job: Job) -> StoredTest:
    """Return the folder's data, with the user's tolerances in place of its own."""
    place = Path(job.case.model.location)
    try:
        test = read_folder(unpack(place, job.folder / "unpacked") if is_archive(place) else place)
    except UsageError as error:  # a damaged folder among many is that case's failure, not a wrong call
        raise CaseError(str(error)) from None
    given = job.case.criteria
    rule = replace(
        test.rule,
        rtol=test.rule.rtol if given.rtol is None else given.rtol,
        atol=test.rule.atol if given.atol is None else given.atol,
        unordered=test.rule.unordered if given.compare is Matching.AUTO else given.compare is Matching.ROWS,
    )
    return replace(test, rule=rule, atols=test.atols if given.atol is None else {})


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


def _form(leaf: np.ndarray | str) -> str:
    return leaf if isinstance(leaf, str) else "a tensor"


def _compare_set(
    data: DataSet, outputs: Mapping[str, Any], test: StoredTest
) -> list[tuple[OutputResult, Finding | None]]:
    names = []
    expected = []
    actual = []
    for output, value in data.outputs.items():
        for (name, wanted), (_, found) in zip(_leaves(output, value), _leaves(output, outputs[output]), strict=False):
            if _form(wanted) != _form(found):
                fault = OUTPUT_STRUCTURE(name, found=_form(found), wanted=_form(wanted), input=data.name)
                return [(OutputResult(name, problem=fault.message), fault)]
            if not isinstance(wanted, str) and not isinstance(found, str):
                names.append(name)
                expected.append(wanted)
                actual.append(found)
    aligned = rows.align(names, expected, actual, test.rule)
    rules = [replace(test.rule, atol=test.atols.get(name, test.rule.atol)) for name in names]
    differences = [compare_output(*output) for output in zip(names, expected, aligned, rules, strict=True)]
    faults = [finding_of(difference, data.name) for difference in differences]
    return list(zip(map(figures_of, differences, faults), faults, strict=True))


def _judge(test: StoredTest, actual: Sequence[Mapping[str, Any]]) -> Judgement:
    """Each output is described on the set where it did worst."""
    by_name: dict[str, list[tuple[OutputResult, Finding | None]]] = defaultdict(list)
    for number, (data, outputs) in enumerate(zip(test.sets, actual, strict=True)):
        for figures, fault in _compare_set(data, outputs, test):
            by_name[figures.name].append((replace(figures, sample=number), fault))
    worst = [max(pairs, key=lambda pair: (pair[1] is not None, pair[0].max_error or 0.0)) for pairs in by_name.values()]
    return Judgement([fault for _, fault in worst if fault], tuple(figures for figures, _ in worst))
