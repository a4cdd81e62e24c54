"""Which of a detector's classes each category of the labels is."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...compare.average_precision import Boxes
from ...compare.box_forms import BoxForm, Outputs
from ...core.errors import UsageError, suggest
from ...core.files import shown
from ...core.finding import Finding
from .classes import plain
from .readings import SAME_OBJECT, choose, detections
from .request import Request

Numbering = dict[int, int]  # from a category's id to the model's class


def with_model_classes(
    request: Request, truths: Sequence[Boxes], categories: Mapping[int, str], annotated: Collection[int]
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


def _by_name(request: Request, form: BoxForm, categories: Mapping[int, str]) -> dict[str, Numbering]:
    known = {plain(name): index for index, name in enumerate(request.class_names)}
    for name in categories.values():
        if plain(name) not in known:
            raise UsageError(f"{shown(request.source)}: --classes lacks {name!r}.{suggest(plain(name), known)}")
    names_all = len(request.class_names) == form.classes  # the background too, if there is one
    return {
        f"by name, {start}": {category: first + known[plain(name)] for category, name in categories.items()}
        for start, first in ({"from class 0": 0} if names_all else _first_classes(form)).items()
    }
