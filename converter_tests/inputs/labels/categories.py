"""Which of a detector's classes each category of the labels is."""

from collections.abc import Mapping

from ...core.errors import UsageError, suggest
from ...core.files import shown
from .classes import plain
from .request import Request


def model_classes(request: Request, categories: Mapping[int, str]) -> dict[int, int]:
    """Some detectors number COCO's 80 categories from 0, and others keep their ids, which go up to 90."""
    if request.class_names and all(categories.values()):
        return _by_name(request, categories)
    form = request.task.box_form
    assert form is not None
    ids = sorted(categories)
    in_order = {category: place + (form.background == 0) for place, category in enumerate(ids)}
    if form.classes is None:
        return in_order if 0 in request.found_classes and 0 not in ids else dict(zip(ids, ids, strict=True))
    if form.classes - (form.background is not None) == len(ids):
        return in_order
    if max(ids, default=0) >= form.classes:
        raise UsageError(
            f"{shown(request.source)} has {len(ids)} classes with ids up to {ids[-1]}, but the model scores "
            f"{form.classes}. Name the model's classes with --classes, or decode its outputs with --decode"
        )
    return dict(zip(ids, ids, strict=True))


def _by_name(request: Request, categories: Mapping[int, str]) -> dict[int, int]:
    known = {plain(name): index for index, name in enumerate(request.class_names)}
    for name in categories.values():
        if plain(name) not in known:
            raise UsageError(f"{shown(request.source)}: --classes lacks {name!r}.{suggest(plain(name), known)}")
    return {category: known[plain(name)] for category, name in categories.items()}
