"""Decides what a model is called with: the user's data, the model's own examples, or generated inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from ..core.errors import CaseError, UsageError
from ..core.finding import Finding, FindingKind, Severity
from ..core.model_settings import Recipe
from ..core.sample import StreamedInput
from ..core.syntax import InputShape, parse_sizes
from ..model.flat import Flat, Tensors, positional_names, tensors_in
from ..model.heads import Decoding
from ..model.state import Snapshot
from ..sources.built import Call, Hints
from . import generate
from .input_files import HELD, ListedInput, Reader, from_numpy, loaded
from .input_size import Shapes

DEFAULT_SHAPE = (1, 3, 224, 224)
CANDIDATES = 4  # draws for each generated input to compare on, so that those start at seeds 0, 4, 8 and so on
_IMAGE_CHANNELS = (1, 3, 4)

SIZE_FROM_FILE = FindingKind(
    "size-from-file",
    Severity.NOTE,
    "the file takes images {height} high and {width} wide, so the model got those{usual}",
)


@dataclass
class Feed:
    """A model behind its wrapper, and a supply of inputs for it."""

    flat: Flat
    given: list[Tensors]  # by the user or the model; may be empty
    styles: list[Callable[[int], Tensors]]  # ways to make another input by seed, ever more cautious
    reader: Reader
    origin: str  # for messages
    from_flags: bool = False  # so an input that does not fit is a wrong call
    files: list[Path] = field(default_factory=list)
    words: Sequence[str] = ()  # for each given input, where its source has any
    known: dict[int, list[np.ndarray]] = field(default_factory=dict)  # outputs by seed, under the present weights
    listed: Sequence[ListedInput] = ()  # all those of --input, of which the given ones are the first
    are_real: bool = False  # the given inputs are data, and were not made up
    decoder: Decoding | None = None  # the rest of a model that has been made to end at its raw heads
    findings: Sequence[Finding] = ()

    @property
    def further(self) -> list[StreamedInput]:
        """The user's inputs that follow the given ones."""
        numbered = list(enumerate(self.listed))[len(self.given) :]
        return [StreamedInput(given_id(number), one.label, partial(self._load, one)) for number, one in numbered]

    def _load(self, listed: ListedInput) -> Tensors:
        return self.flat.flatten(_with_keywords(listed.load(), self.reader.hints))

    def read_all(self) -> None:
        self.given = [self.flat.flatten(_with_keywords(call, self.reader.hints)) for call in loaded(self.listed)]

    def draw(self, seed: int) -> Tensors:
        return self.styles[0](seed)

    def outputs(self, seed: int) -> list[np.ndarray]:
        """For a drawn input. The model is left as it was."""
        state = Snapshot(self.flat.model)
        try:
            self.known[seed] = self.flat.evaluate(self.draw(seed))
        finally:
            self.flat.changed.update(dict.fromkeys(state.changed()))
            state.restore()
        return self.known[seed]

    def keeping_masks(self, sample: Tensors) -> Tensors:
        """A variation of the first given input, with its masks as they were. The probes vary those as masks."""
        if not self.given:
            return sample
        triples = zip(self.flat.input_names, self.given[0], sample, strict=True)
        return tuple(
            old if generate.is_named_mask(name) and len(old.unique()) <= 2 else new for name, old, new in triples
        )

    @property
    def given_words(self) -> list[str]:
        """Each given input, as it completes "it differs ..."."""
        if self.words:
            return list(self.words[: len(self.given)])
        if len(self.given) == 1:
            return ["on your example input"]
        return [f"on your example {number}" for number in range(1, len(self.given) + 1)]


def given_id(number: int) -> str:
    return f"given-{number}"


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


def _call_for(shapes: Sequence[InputShape], hints: Hints) -> Call:
    blanks = [(shape.keyword, torch.zeros(shape.sizes, dtype=getattr(torch, shape.dtype))) for shape in shapes]
    keywords = {**hints.keywords, **{keyword: blank for keyword, blank in blanks if keyword}}
    return tuple(blank for keyword, blank in blanks if not keyword), keywords


def _with_keywords(call: Call, hints: Hints) -> Call:
    return call[0], {**hints.keywords, **call[1]}


def _shape_for_file(file_shapes: Shapes, known: Tensors) -> tuple[int, ...] | None:
    """Return the shape of image that only the file's size calls for. `known` are the model's inputs, if it says."""
    if len(known) > 1 or any(tensor.ndim != len(DEFAULT_SHAPE) for tensor in known):
        return None
    channels = known[0].shape[1:2] if known else _IMAGE_CHANNELS
    fitting = {shape for shape in file_shapes if shape[1] in channels and min(shape[2:]) > 0}
    if len(fitting) != 1:
        return None
    batch, *sizes = fitting.pop()
    if not known:
        return max(batch, 1), *sizes
    is_held = any(known[0].shape[2:] == shape[2:] for shape in file_shapes)
    return None if is_held else (len(known[0]), *sizes)


def make_feed(model: nn.Module, hints: Hints, recipe: Recipe, file_shapes: Shapes = ()) -> Feed:
    """`file_shapes` are the readings, in PyTorch's layout, of the one image that a file from elsewhere takes."""
    calls: list[Call] = []
    shapes: Sequence[InputShape] = ()
    words: Sequence[str] = ()
    if hints.examples is not None:
        calls = as_calls(hints.examples, positional_names(model))
        origin = "the given inputs"
    elif recipe.input_shape:
        shapes = recipe.input_shape
        origin = "--input-shape"
    elif (stated := getattr(model, "example_inputs", None)) is not None:
        calls = as_calls(stated() if callable(stated) else stated, positional_names(model))
        origin = "its example_inputs()"
    elif (declared := getattr(model, "custom_input_shape", None)) is not None:
        shapes = _declared_shapes(declared)
        origin = "its custom_input_shape"
    elif hints.usual_calls:
        calls = list(hints.usual_calls)
        words = hints.usual_words
        origin = "its usual input"
    else:
        shapes = [InputShape(shape) for shape in hints.shapes]
        origin = "its usual input"
    known = calls[0] if calls else _call_for(shapes, hints)
    usual = tensors_in(known)
    is_size_open = not (recipe.input_shape or recipe.image_size or hints.process) and hints.examples is None
    in_file = _shape_for_file(file_shapes, usual) if is_size_open else None
    if in_file:
        recipe = replace(recipe, image_size=in_file[2:])
    if in_file and not calls:
        shapes = [InputShape(in_file)]
        known = _call_for(shapes, hints)
        origin = "the size of the file's input"
    reader = Reader(recipe, hints, positional_names(model, required=True), tensors_in(known))
    listed: list[ListedInput] = []
    are_made_up = hints.are_generated and hints.examples is None
    if recipe.input and hints.examples is None:
        listed = reader.listed(recipe.input, "--input")
        words = [one.label for one in listed]
        origin = "--input"
        calls = [_with_keywords(call, hints) for call in loaded(listed[:HELD])]
        are_made_up = False
    elif not calls and not shapes:
        known = _call_for([InputShape(DEFAULT_SHAPE)], hints)
        origin = (
            "the default input, since it has no example_inputs() or custom_input_shape and no --input-shape is given"
        )
    flat = Flat(model, calls[0] if calls else known)
    given = [flat.flatten(call) for call in calls]
    kinds = [] if given else [(tensor.shape, tensor.dtype) for tensor in flat.flatten(known)]

    from_flags = hints.examples is None and bool(recipe.input or recipe.input_shape)
    feed = Feed(flat, given, [], reader, origin, from_flags, [one.file for one in listed], words)
    feed.listed = listed
    feed.are_real = bool(given) and not are_made_up
    if in_file and (given[0] if given else tensors_in(known))[0].shape == in_file:  # arrays keep their own size
        words_of_usual = ", in place of its usual {}x{}".format(*usual[0].shape[2:]) if usual else ""
        feed.findings = [SIZE_FROM_FILE(height=in_file[2], width=in_file[3], usual=words_of_usual)]
    if given:
        feed.styles = [
            lambda seed: feed.keeping_masks(generate.vary(given[0], seed)),
            partial(generate.shrink, given[0]),
        ]
    else:
        feed.styles = [
            partial(generate.generate, kinds, unit_range=unit_range, integers=integers)
            for integers in (generate.INTEGERS, 2)
            for unit_range in dict.fromkeys((hints.unit_range, True))
        ]
    return feed
