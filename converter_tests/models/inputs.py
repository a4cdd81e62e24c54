"""Decides what a model is called with: the user's data, the model's own examples, or generated inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from ..case import InputShape, Recipe
from ..errors import CaseError, UsageError
from ..syntax import parse_sizes
from . import generate
from .flat import Call, Flat, Tensors, positional_names, tensors_in
from .input_files import Reader, from_numpy
from .zoo import Profile

DEFAULT_SHAPE = (1, 3, 224, 224)


@dataclass(frozen=True)
class Feed:
    """A model behind its wrapper, and a supply of inputs for it."""

    flat: Flat
    given: list[Tensors]  # by the user or the model; may be empty
    draw: Callable[[int], Tensors]  # another input, by seed
    reader: Reader
    origin: str  # for messages
    from_flags: bool = False
    files: list[Path] = field(default_factory=list)


def as_calls(inputs: Any, order: Sequence[str]) -> list[Call]:
    """A tensor, a tuple of arguments or a dict of keywords; or a list of tuples or dicts, for several examples."""
    several = isinstance(inputs, list) and inputs and all(isinstance(item, tuple | Mapping) for item in inputs)
    calls: list[Call] = []
    for example in inputs if several else [inputs]:
        example = dict(example) if isinstance(example, Mapping) else example
        example = pytree.tree_map_only(np.ndarray, from_numpy, example)
        if isinstance(example, dict):
            rank = {name: position for position, name in enumerate(order)}
            calls.append(
                ((), {key: example[key] for key in sorted(example, key=lambda k: (rank.get(k, len(rank)), k))})
            )
        else:
            calls.append((tuple(example) if isinstance(example, tuple | list) else (example,), {}))
    if not tensors_in(calls[0]):
        raise UsageError("the example inputs hold no tensor; give a tuple of tensors, or a dict of keywords")
    return calls


def _declared_shapes(value: Any) -> list[InputShape]:
    try:
        several = not isinstance(value, str) and not isinstance(value[0], int)
        texts = [one if isinstance(one, str) else str(tuple(one)) for one in (value if several else [value])]
        return [InputShape(parse_sizes(text)) for text in texts]
    except (TypeError, IndexError, UsageError):
        raise CaseError(f"custom_input_shape must be a shape such as (1, 3, 8, 8), or several, not {value!r}") from None


def _call_for(shapes: Sequence[InputShape], profile: Profile) -> Call:
    blanks = [(shape.keyword, torch.zeros(shape.sizes, dtype=getattr(torch, shape.dtype))) for shape in shapes]
    keywords = {**profile.keywords, **{keyword: blank for keyword, blank in blanks if keyword}}
    return tuple(blank for keyword, blank in blanks if not keyword), keywords


def make_feed(model: nn.Module, profile: Profile, recipe: Recipe, passed: Any = None) -> Feed:
    """`passed` is what the caller of `check` gave."""
    calls: list[Call] = []
    shapes: Sequence[InputShape] = ()
    if passed is not None:
        calls, origin = as_calls(passed, positional_names(model)), "the given inputs"
    elif recipe.input_shape:
        shapes, origin = recipe.input_shape, "--input-shape"
    elif (stated := getattr(model, "example_inputs", None)) is not None:
        calls, origin = (
            as_calls(stated() if callable(stated) else stated, positional_names(model)),
            "its example_inputs()",
        )
    elif (declared := getattr(model, "custom_input_shape", None)) is not None:
        shapes, origin = _declared_shapes(declared), "its custom_input_shape"
    else:
        shapes, origin = [InputShape(shape) for shape in profile.shapes], "its usual input"
    known = calls[0] if calls else _call_for(shapes, profile)
    reader = Reader(recipe, profile, positional_names(model, required=True), tensors_in(known))
    files: list[Path] = []
    if recipe.input and passed is None:
        read = reader.read(recipe.input)
        files, origin = [file for file, _ in read], "--input"
        calls = [(args, {**profile.keywords, **kwargs}) for _, (args, kwargs) in read]
    elif not calls and not shapes:
        known = _call_for([InputShape(DEFAULT_SHAPE)], profile)
        origin = (
            "the default input, since it has no example_inputs() or custom_input_shape and no --input-shape is given"
        )
    flat = Flat(model, calls[0] if calls else known)
    given = [flat.flatten(call) for call in calls]
    kinds = [] if given else [(tensor.shape, tensor.dtype) for tensor in flat.flatten(known)]

    def draw(seed: int) -> Tensors:
        return generate.vary(given[0], seed) if given else generate.generate(kinds, seed, profile.unit_range)

    return Feed(flat, given, draw, reader, origin, origin.startswith("--"), files)
