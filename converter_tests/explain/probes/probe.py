"""The worker's side of the search: it builds the model once, then converts and compares parts of it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ... import targets
from ...core.case import Case, Precision
from ...core.errors import CaseError, describe
from ...core.result import Culprit, Result, Stage, Status
from ...targets.backend import Backend
from ...worker import process
from ...worker.comparison import judge_file, run_file
from ...worker.flat import Flat, Tensors
from ...worker.inputs.samples import Samples
from ...worker.pipeline import convert_and_compare, needs_of
from ...worker.stages import Stages
from ...worker.state import Snapshot
from ...worker.subject import Subject, build
from ..part import CallTree, Part, Request
from . import modules
from .graphs import Exported


@functools.lru_cache(maxsize=1)
def whole(case: Case) -> Subject:
    return build(case, needs_of(targets.create(case)))


@functools.lru_cache(maxsize=2)
def _module(case: Case, part: Part) -> tuple[Flat, list[Tensors]]:
    subject = whole(case)
    cut = modules.leave_out if part.inverted else modules.cut_out
    flat, samples = cut(subject.model, [*subject.samples, *subject.calibration], part)
    if not samples[0]:
        raise CaseError(f"{part} takes no tensor")
    if subject.state and (part.module or part.inverted):
        flat.initial = Snapshot(flat.model)
    flat.evaluate(samples[0])
    flat.state = flat.state or tuple(flat.changed if subject.state else ())
    return flat, samples


@functools.lru_cache(maxsize=1)
def exported(case: Case, part: Part) -> Exported:
    flat, samples = _module(case, part)
    if flat.state:
        raise CaseError(f"{part} keeps state, so its operators cannot be run apart")
    return Exported(flat, samples[0])


def _shapes(sample: Tensors) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in sample]


def subject_of(case: Case, part: Part, as_graph: bool = False) -> Subject:
    """A part as a subject of its own, with a model that nothing else holds."""
    module, parent = replace(part, nodes=()), whole(case)
    flat, samples = _module(case, module)
    origins = parent.origins
    if part.nodes or as_graph:
        graph = exported(case, module)
        origins = [one for one, sample in zip(origins, samples, strict=False) if _shapes(sample) == _shapes(samples[0])]
        samples = [sample for sample in samples if _shapes(sample) == _shapes(samples[0])]
        piece, samples = graph.cut(part.nodes or graph.operators(), samples)
        flat = Flat(piece, (samples[0], {}))
    flat, inputs = copy.deepcopy(flat), samples[: len(origins)]
    expected = flat.evaluate_calls(inputs) if flat.state else [flat.evaluate(sample) for sample in inputs]
    rule = replace(parent.rule, row_axes=()) if part != Part() else parent.rule
    return Subject.of(flat, Samples(inputs, expected, origins), rule, calibration=samples[len(origins) :])


def case_of(request: Request, subject: Subject) -> Case:
    """What is said about the whole model's inputs and outputs does not hold for a part's."""
    case = request.case
    options = dict(case.target.options)
    if "dynamic" in options and not case.target.file:
        options["dynamic"] = tuple(
            f"{name}:{axis}"
            for index, name in enumerate(subject.model.input_names)
            for axis, size in enumerate(subject.samples[0][index].shape)
            if any(sample[index].shape[axis] != size for sample in subject.samples)
        )
    criteria = replace(case.criteria, min_snr=tuple(pair for pair in case.criteria.min_snr if not pair[0]))
    target = replace(case.target, options=tuple(options.items()))
    return replace(case, folder=request.folder, target=target, criteria=criteria, keep=False)


def survey(request: Request) -> CallTree:
    subject = whole(request.case)
    return modules.call_tree(subject.model, subject.samples[0])


def operators(request: Request) -> tuple[str, ...]:
    return exported(request.case, request.part).operators()


def probe(request: Request) -> Result:
    stage = Stages(request.case)

    def rebuild() -> Flat:
        return subject_of(request.case, request.part).model

    def steps() -> None:
        with stage(Stage.BUILD):
            subject = subject_of(request.case, request.part)
            case = case_of(request, subject)
            backend = targets.create(case)

        def blame(path: Path) -> None:
            if request.blame and backend.precision is Precision.FP32:
                stage.record(culprit=_blame(backend, subject, path, rebuild))
                process.report((Stage.LOAD, stage.result))  # the usual runtime may be about to crash

        convert_and_compare(case, backend, subject, stage, rebuild, before_load=blame)

    return stage.run(steps)


def _blame(backend: Backend, subject: Subject, path: Path, rebuild: Callable[[], Flat]) -> Culprit | None:
    try:
        plainly = backend.load_plainly(path)
        if plainly is None:
            return None
        how, runner = plainly
        ran = run_file(runner, subject)
    except Exception as error:
        return Culprit("", blame="converter", notes=(f"the file also fails without optimisations: {describe(error)}",))
    if judge_file(subject, ran, rebuild).status in (Status.MISMATCH, Status.ERROR):
        return Culprit("", blame="converter", notes=(f"the same file is also wrong {how}",))
    return Culprit("", blame="runtime", notes=(f"the same file is right {how}",))


def locate(request: Request) -> Culprit:
    """A part's module, operators and source line."""
    case, part, subject = request.case, request.part, whole(request.case)
    caller = modules.capture(subject.model, subject.samples[0], part).caller if part.module else ""
    try:
        graph = exported(case, replace(part, nodes=()))
    except Exception as error:
        note = "torch.export cannot trace this part, so it has no operators to list"
        return Culprit(part.module, source=caller, notes=(str(error) if isinstance(error, CaseError) else note,))
    names = part.nodes or graph.operators()
    module = ".".join(filter(None, (part.module, graph.module_of(names) if part.nodes else "")))
    ops = [graph.describe(name) for name in names[:30]] + [f"and {len(names) - 30} more"] * (len(names) > 30)
    return Culprit(module, tuple(ops), source=graph.source_of(names) or caller)
