"""The worker's side of the search: it builds the model once, then converts and compares parts of it."""

import contextlib
import copy
import functools
import traceback
from collections import Counter
from dataclasses import replace

from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ...core.artifact import Artifact, Precision
from ...core.case import Case
from ...core.errors import CaseError, describe
from ...core.job import Job
from ...core.result import Culprit, Result, Stage, Status
from ...targets.wiring import connect
from ...worker import process
from ...worker.comparison import judge_file
from ...worker.flat import Flat, Tensors
from ...worker.inputs.samples import Samples
from ...worker.needs import Axes, axis_name
from ...worker.pipeline import run_stages
from ...worker.reference import ModelReference
from ...worker.source_lines import is_model_code, source_line
from ...worker.stages import Stages
from ...worker.state import Snapshot
from ...worker.subject import Subject, build
from ...worker.toolchain import toolchain_for
from ..part import CallTree, Part, Request
from . import modules
from .frozen import frozen_line
from .graphs import Exported
from .remedies import REMEDIES, remedied

_OPERATORS_SHOWN = 30
_UNFREEZE = "Keep it in tensors: torch.where for an `if`, and no int(), float(), len() or .item()"


@functools.lru_cache(maxsize=1)
def whole(case: Case) -> Subject:
    return build(case, toolchain_for(case))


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
    module, parent = Part(part.module, part.call, inverted=part.inverted), whole(case)
    flat, samples = _module(case, module)
    origins = parent.origins
    if part.nodes or part.remedy or as_graph:
        graph = exported(case, module)
        origins = [one for one, sample in zip(origins, samples, strict=False) if _shapes(sample) == _shapes(samples[0])]
        samples = [sample for sample in samples if _shapes(sample) == _shapes(samples[0])]
        piece, samples = graph.cut(part.nodes or graph.operators(), samples)
        flat = Flat(piece, (samples[0], {}))
    flat, inputs = copy.deepcopy(flat), samples[: len(origins)]
    expected = flat.evaluate_calls(inputs) if flat.state else [flat.evaluate(sample) for sample in inputs]
    if part.remedy:  # what is expected stays the original's, so a replacement that computes something else fails
        flat = Flat(remedied(flat.model, part.remedy, inputs[0]) or flat.model, (inputs[0], {}))
        flat.evaluate(inputs[0])
    rule = replace(parent.rule, row_axes=()) if replace(part, target=None) != Part() else parent.rule
    subject = Subject.of(flat, Samples(inputs, expected, origins), rule)
    subject.calibration = samples[len(origins) :]
    subject.layouts = parent.layouts if module == Part() else {}
    if parent.dynamic_axes:
        subject.dynamic_axes = _varying_axes(inputs)
    return subject


def _varying_axes(samples: list[Tensors]) -> Axes:
    axes: dict[int, dict[int, str]] = {}
    for index, tensors in enumerate(zip(*samples, strict=True)):
        for axis, size in enumerate(tensors[0].shape):
            if any(tensor.shape[axis] != size for tensor in tensors):
                axes.setdefault(index, {})[axis] = axis_name(axis, size)
    return axes


def survey(request: Request) -> CallTree:
    subject = whole(request.job.case)
    return modules.call_tree(subject.model, subject.samples[0])


def operators(request: Request) -> tuple[str, ...]:
    return exported(request.job.case, request.part).operators()


def remedies(request: Request) -> tuple[tuple[str, ...], dict[str, str]]:
    """The part's operators, and the advice of each remedy that applies to them."""
    case, part = request.job.case, request.part
    subject = subject_of(case, part, as_graph=True)
    names = [name for name in REMEDIES if remedied(subject.model.model, name, subject.samples[0])]
    return part.nodes or operators(request), {name: REMEDIES[name].text for name in names}


def same_lines(request: Request) -> tuple[int, tuple[str, ...]]:
    """How often the whole model runs the part's operators from the part's lines, and its other operators."""
    case, part = request.job.case, request.part
    own, graph, caller = exported(case, replace(part, nodes=())), exported(case, Part()), _caller(case, part)
    places = Counter((own.source_of([n]) or caller, own.nodes[n].target) for n in part.nodes or own.operators())
    everywhere = {name: (graph.source_of([name]), graph.nodes[name].target) for name in graph.operators()}
    found = Counter(everywhere.values())
    rest = tuple(name for name, place in everywhere.items() if place not in places)
    return min(found[place] // count for place, count in places.items()), rest


def _caller(case: Case, part: Part) -> str:
    return modules.capture(whole(case).model, whole(case).samples[0], part).caller if part.module else ""


def probe(request: Request) -> Result:
    case = request.job.case
    # The budget of one of the whole model's outputs does not hold for a part's.
    criteria = replace(case.criteria, min_snr=tuple(pair for pair in case.criteria.min_snr if not pair[0]))
    job = Job(replace(case, criteria=criteria), request.folder, low_memory=request.job.low_memory)
    stage = Stages(case)

    def steps() -> None:
        with stage(Stage.BUILD):
            tools = toolchain_for(replace(case, target=request.part.target or case.target))
            subject = subject_of(case, request.part)
        reference = ModelReference(job, tools, subject, lambda: subject_of(case, request.part).model)

        def blame(artifact: Artifact) -> None:
            if request.blame and artifact.precision is Precision.FP32:
                stage.record(culprit=_blame(reference, artifact))
                process.report((Stage.LOAD, stage.result))  # the usual runtime may be about to crash

        run_stages(job, tools, reference, stage, before_load=blame)

    return stage.run(steps)


def _blame(reference: ModelReference, artifact: Artifact) -> Culprit | None:
    plain = reference.tools.without_optimisations(artifact)
    if plain is None:
        return None
    how = plain.flow.runtime.plain_words
    try:
        with plain.open(artifact) as file:
            ran = reference.run(connect(file, artifact))
    except Exception as error:
        return Culprit("", blame="converter", notes=(f"the same file also fails {how}: {describe(error)}",))
    verdict = judge_file(reference.subject, ran, reference.rebuild)
    with contextlib.suppress(Exception):  # not every model can be traced
        if verdict.failing and (line := frozen_line(reference.rebuild(), reference.subject, ran, verdict.failing)):
            note = f"tracing froze a Python decision on that line, in PyTorch's own trace too. {_UNFREEZE}"
            return Culprit("", source=line, blame="model", notes=(note,))
    if verdict.status in (Status.MISMATCH, Status.ERROR):
        return Culprit("", blame="converter", notes=(f"the same file is also wrong {how}",))
    return Culprit("", blame="runtime", notes=(f"the same file is right {how}",))


def locate(request: Request) -> Culprit:
    """A part's module, operators and source line."""
    case, part = request.job.case, request.part
    caller = _caller(case, part)
    try:
        graph = exported(case, replace(part, nodes=()))
    except Exception as error:
        frames = [one for one in traceback.extract_tb(error.__traceback__) if is_model_code(one.filename)]
        fault = None if request.failure is None else request.failure.fault
        refused = fault is not None and fault.kind == type(error).__name__
        if isinstance(error, GuardOnDataDependentSymNode) and refused and frames:
            note = f"that line makes a Python decision on a tensor's values, which no file can hold. {_UNFREEZE}"
            line = source_line(frames[-1].filename, frames[-1].lineno or 0)
            return Culprit(part.module, source=line, blame="model", notes=(note,))
        note = "torch.export cannot trace this part, so it has no operators to list"
        return Culprit(part.module, source=caller, notes=(str(error) if isinstance(error, CaseError) else note,))
    names = part.nodes or graph.operators()
    module = ".".join(filter(None, (part.module, graph.module_of(names) if part.nodes else "")))
    ops = [graph.describe(name) for name in names[:_OPERATORS_SHOWN]]
    if len(names) > _OPERATORS_SHOWN:
        ops.append(f"and {len(names) - _OPERATORS_SHOWN} more")
    return Culprit(module, tuple(ops), source=graph.source_of(names) or caller)
