"""Where tools read the same labels in different ways, PyTorch's answers show which way the model was trained."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch

from ...compare.box_forms import CONFIDENT, BoxForm
from ...compare.boxes import Boxes
from ...core.errors import UsageError, suggest
from ...core.files import shown
from ...core.finding import Finding, FindingKind, Severity
from ...core.sample import Outputs
from .classes import plain
from .request import LabelRequest

SAME_OBJECT = 0.5  # IoU
_SURE_LEAD = 30  # answers that only one reading fits, after which no more inputs are run
_LEAST_FIT = 0.4  # of the answers. A wrong numbering fits a few classes too, by chance
_Reading = TypeVar("_Reading")

LABELS_READ_AS = FindingKind(
    "labels-read-as",
    Severity.NOTE,
    "the labels are read {reading}, which fits {fitting} of {answers} answers of PyTorch",
)


def choose(
    request: LabelRequest,
    readings: Mapping[str, _Reading],
    fit: Callable[[int, Outputs, _Reading], Sequence[bool] | np.ndarray],
    advice: str,
    is_guess: bool = False,
) -> tuple[_Reading, list[Finding]]:
    """Return the reading that PyTorch clearly bears out, or refuse. Where it has no answer, the first one stands.

    The keys complete "the labels are read ...". `fit` gets an input's number, PyTorch's outputs and a reading, and
    says for each of PyTorch's answers whether that reading agrees. A lone reading is tried only if it `is_guess`.
    """
    values = list(readings.values())
    distinct = {words: one for place, (words, one) in enumerate(readings.items()) if one not in values[:place]}
    if (len(distinct) == 1 and not is_guess) or request.predict is None:
        return values[0], []
    answers = 0
    shared = np.zeros((len(distinct), len(distinct)), int)  # answers that fit both of two readings
    for number in np.random.default_rng(0).permutation(len(request.files)).tolist():  # inputs come sorted by class
        outputs = request.predict(number)
        fits = np.array([fit(number, outputs, reading) for reading in distinct.values()], int)
        answers += fits.shape[1]
        shared += fits @ fits.T
        fitting = shared.diagonal()
        best = int(fitting.argmax())
        lead, against = np.delete([fitting[best] - shared[best], fitting - shared[best]], best, axis=1)
        if (lead >= 2 * against + _SURE_LEAD).all() and fitting[best] >= max(_LEAST_FIT * answers, _SURE_LEAD):
            break
    if fitting[best] < _LEAST_FIT * answers or ((against > 0) & (lead <= 2 * against)).any():
        ways = ", or ".join(f"{words} (fits {count})" for words, count in zip(distinct, fitting, strict=True))
        raise UsageError(
            f"--labels {shown(request.source)} can be read {ways}, and PyTorch's {answers} answers do not settle it. "
            f"{advice}, or check how the inputs are prepared"
        )
    words = list(distinct)[best]
    return distinct[words], [LABELS_READ_AS(reading=words, fitting=int(fitting[best]), answers=answers)]


def detections(request: LabelRequest, outputs: Outputs, true: Boxes) -> tuple[Boxes, np.ndarray]:
    """Return the boxes of which PyTorch is sure, and the IoU of each with each label, whatever their classes."""
    assert request.task.box_form is not None
    assert request.size is not None
    found = request.task.box_form.read(outputs, request.size, CONFIDENT)
    from torchvision.ops import box_iou  # it is slow to import

    return found, box_iou(torch.from_numpy(found.corners), torch.from_numpy(true.corners)).nan_to_num().numpy()


# Which of a detector's classes each category of the labels is.

Numbering = dict[int, int]  # from a category's id to the model's class


def with_model_classes(
    request: LabelRequest, truths: Sequence[Boxes], categories: Mapping[int, str], annotated: Collection[int]
) -> tuple[list[Boxes], list[Finding]]:
    """`truths` have the ids of `categories`. The data set has boxes of the `annotated` ones, if not in these inputs."""
    form = request.task.box_form
    assert form is not None
    used = sorted({category for boxes in truths for category in boxes.classes.tolist()})
    if request.class_names and all(categories[category] for category in used):
        numberings = _by_name(request, form, {category: categories[category] for category in used})
    else:
        numberings = _by_id(form, list(categories), sorted(annotated))
    readings = {
        words: {category: numbering[category] for category in used}
        for words, numbering in numberings.items()
        if all(_is_class(form, numbering[category]) for category in used)
    }
    if not readings:
        raise UsageError(
            f"{shown(request.source)} has {len(categories)} classes with ids up to {max(categories)}, but the model "
            f"scores {form.classes}. Name the model's classes with --classes, or decode its outputs with --decode"
        )

    def fit(number: int, outputs: Outputs, numbering: Numbering) -> list[bool]:
        found, overlaps = detections(request, outputs, truths[number])
        return [
            numbering[category] == found.classes[(found.scores * is_same).argmax()]
            for category, is_same in zip(truths[number].classes.tolist(), overlaps.T >= SAME_OBJECT, strict=True)
            if is_same.any()
        ]

    chosen, findings = choose(request, readings, fit, "Name the model's classes with --classes")
    return [replace(one, classes=np.array([chosen[kind] for kind in one.classes], int)) for one in truths], findings


def _is_class(form: BoxForm, index: int) -> bool:
    return 0 <= index < (form.classes or np.inf) and index != form.background


def _first_classes(form: BoxForm) -> dict[str, int]:
    """A detector that gives only class numbers may keep 0 for the background, as torchvision's do."""
    firsts = (0, 1) if form.classes is None else (int(form.background == 0),)
    return {f"from class {first}": first for first in firsts}


def _by_id(form: BoxForm, listed: Sequence[int], annotated: Sequence[int]) -> dict[str, Numbering]:
    """Some detectors number COCO's 80 categories from 0, and others keep their ids, which go up to 90."""
    orders = {
        "in the order of their ids": sorted(listed),
        "in the order of their list": listed,
        "without the categories that have no box": annotated,
    }
    in_order = {
        f"{words}, {start}": {category: first + place for place, category in enumerate(ids)}
        for words, ids in orders.items()
        if form.classes in (None, len(ids) + (form.background is not None))
        for start, first in _first_classes(form).items()
    }
    by_id = {"with each id as its class": {category: category for category in listed}}
    if 0 not in annotated:
        by_id["with id 1 as class 0"] = {category: category - 1 for category in listed}
    elif form.background == 0:
        by_id["with id 0 as class 1"] = {category: category + 1 for category in listed}
    return by_id | in_order if form.classes is None else in_order | by_id


def _by_name(request: LabelRequest, form: BoxForm, categories: Mapping[int, str]) -> dict[str, Numbering]:
    known = {plain(name): index for index, name in enumerate(request.class_names)}
    for name in categories.values():
        if plain(name) not in known:
            raise UsageError(f"{shown(request.source)}: --classes lacks {name!r}.{suggest(plain(name), known)}")
    names_all = len(request.class_names) == form.classes  # the background too, if there is one
    return {
        f"by name, {start}": {category: first + known[plain(name)] for category, name in categories.items()}
        for start, first in ({"from class 0": 0} if names_all else _first_classes(form)).items()
    }
