"""A part of a model as a subject of its own. The whole model is built once in each worker."""

import copy
import functools
from dataclasses import replace

from ...case.building import build
from ...case.converted import Converted
from ...case.origin import toolchain_for
from ...core.case import Job
from ...core.errors import CaseError
from ...core.sample import Sample, SampleKind, StreamedInput
from ...model.flat import Flat, Tensors
from ...model.state import Snapshot
from ...model.subject import Axes, Subject, axis_name
from ..part import Part
from . import modules
from .graphs import Exported


@functools.lru_cache(maxsize=1)
def whole(job: Job) -> Subject:
    return build(job.case, Converted(job, toolchain_for(job.case)))


def _with_calibration(subject: Subject) -> list[Sample]:
    calibration = (Sample(one.id, SampleKind.CALIBRATION, one.label, one.load()) for one in subject.calibration)
    return [*subject.samples, *calibration]


@functools.lru_cache(maxsize=2)
def _module(job: Job, part: Part) -> tuple[Flat, list[Tensors]]:
    """Return the module, and what reaches it on each of the whole model's samples and calibration samples."""
    subject = whole(job)
    cut = modules.leave_out if part.inverted else modules.cut_out
    flat, calls = cut(subject.model.get(), [one.inputs for one in _with_calibration(subject)], part)
    if not calls[0]:
        raise CaseError(f"{part} takes no tensor")
    if subject.state and (part.module or part.inverted):
        flat.initial = Snapshot(flat.model)
    flat.evaluate(calls[0])
    flat.state = flat.state or tuple(flat.changed if subject.state else ())
    return flat, calls


@functools.lru_cache(maxsize=1)
def exported(job: Job, part: Part) -> Exported:
    flat, calls = _module(job, part)
    if flat.state:
        raise CaseError(f"{part} keeps state, so its operators cannot be run apart")
    return Exported(flat, calls[0])


def _shaped_as_first(samples: list[Sample]) -> list[Sample]:
    shapes = [[tensor.shape for tensor in sample.inputs] for sample in samples]
    return [sample for sample, shape in zip(samples, shapes, strict=True) if shape == shapes[0]]


def subject_of(job: Job, part: Part, as_graph: bool = False) -> Subject:
    """Return the part with a model that nothing else holds."""
    module = Part(part.module, part.call, inverted=part.inverted)
    parent = whole(job)
    flat, calls = _module(job, module)
    samples = [replace(one, inputs=call) for one, call in zip(_with_calibration(parent), calls, strict=True)]
    if part.nodes or as_graph:
        graph = exported(job, module)
        samples = _shaped_as_first(samples)
        piece, calls = graph.cut(part.nodes or graph.operators(), [one.inputs for one in samples])
        samples = [replace(one, inputs=call) for one, call in zip(samples, calls, strict=True)]
        flat = Flat(piece, (calls[0], {}))
    if not parent.dynamic_axes:  # after a filter, the sizes that reach a part depend on the data
        samples = _shaped_as_first(samples)
    flat = copy.deepcopy(flat)
    calibration = [StreamedInput.of(one) for one in samples if one.kind is SampleKind.CALIBRATION]
    samples = samples[: len(samples) - len(calibration)]
    inputs = [one.inputs for one in samples]
    expected = flat.evaluate_each(inputs)
    samples = [replace(one, expected=outputs) for one, outputs in zip(samples, expected, strict=True)]
    rule = replace(parent.rule, row_axes=()) if replace(part, target=None) != Part() else parent.rule
    return replace(
        Subject.of(flat, lambda: subject_of(job, part, as_graph).model.get(), samples, rule),
        calibration=calibration,
        layouts=parent.layouts if module == Part() else {},
        dynamic_axes=_varying_axes(inputs) if parent.dynamic_axes else {},
    )


def _varying_axes(samples: list[Tensors]) -> Axes:
    axes: dict[int, dict[int, str]] = {}
    for index, tensors in enumerate(zip(*samples, strict=True)):
        for axis, size in enumerate(tensors[0].shape):
            if any(tensor.shape[axis] != size for tensor in tensors):
                axes.setdefault(index, {})[axis] = axis_name(axis, size)
    return axes
