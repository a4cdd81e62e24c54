"""Unusual inputs, on which a frozen decision, a dropped mask or a narrowed type shows.

Each probe changes one input of an ordinary sample. PyTorch decides which are valid for the model.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ...compare.verdict import Origin
from ...core.errors import describe, some
from ...core.files import GIB
from ..flat import Flat, Tensors
from ..needs import Axes
from . import generate
from .samples import Samples, same
from .special_values import Special, special_values
from .validity import evaluate_if_valid

MAX_PROBES = 96
_MAX_BYTES = GIB  # of all the probes' outputs
_LONG = (600, 300)  # a much longer axis has at least one of these sizes. The first is past most limits on a text
_LONG_VALUES = 4_000_000  # and grows more than fourfold only while inputs and outputs stay within this many values
_FEW = 64  # values in an input
_CHANNELS = 4  # an axis of at most this size may hold colours or microphones
_SEED = 6000

Change = tuple[str, torch.Tensor]  # an input with other values, and words for how they differ
Places = Sequence[tuple[int, int]]  # of axes: each one's input and number


@dataclass(frozen=True)
class Probe:
    words: str
    sample: Tensors
    not_sizes: frozenset[int] = frozenset()  # values that must not be allocated or looped over


Ladder = Sequence[Probe]  # ever milder forms of one probe, of which the first valid one is taken


@dataclass(frozen=True)
class Probing:
    """What became of the probes that were not added."""

    invalid: tuple[str, ...] = ()  # in words
    left_out: int = 0  # for the limits
    # Dynamic axes that PyTorch takes at no other size, each with its error.
    fixed_axes: tuple[tuple[str, str], ...] = ()


def add_probes(samples: Samples, flat: Flat, axes: Axes, only: str = "") -> Probing:
    """`only` is the words of the one probe to keep."""
    ordinary = list(samples.inputs)
    special = special_values(flat, ordinary[0])
    by_input = [value_probes(flat.input_names, ordinary, i, values) for i, values in enumerate(special)]
    invalid: list[str] = []
    fixed: list[tuple[str, str]] = []
    left_out = 0

    def add(ladder: Ladder) -> str:
        """The last error, if no form of it is valid."""
        failure = ""
        for probe in ladder:
            if any(same(probe.sample, other) for other in (*ordinary[:2], *samples.inputs[len(ordinary) :])):
                return ""
            try:
                outputs = evaluate_if_valid(flat, probe.sample, samples.expected[0], samples.inputs, probe.not_sizes)
            except Exception as error:
                failure = describe(error)
            else:
                samples.add(probe.sample, outputs, Origin(probe.words, probe=True))
                return ""
        return failure

    def wanted(ladder: Ladder) -> bool:
        # With state, the calls before the one that failed are part of it.
        return bool(ladder) and (not only or bool(flat.state) or any(probe.words == only for probe in ladder))

    for label, places, ladders in _size_probes(flat.input_names, samples, axes):
        failures = [add(ladder) for ladder in filter(wanted, ladders)]
        position, axis = places[0]
        if any(failures) and not only and len({sample[position].shape[axis] for sample in samples.inputs}) == 1:
            fixed.append((label, max(failures, key=bool)))
    # In rounds, so that with very many inputs each gets its first probe before any gets its second.
    for ladder in filter(wanted, (one or () for row in itertools.zip_longest(*by_input) for one in row)):
        added = samples.expected[len(ordinary) :]
        if len(added) >= MAX_PROBES or sum(output.nbytes for outputs in added for output in outputs) > _MAX_BYTES:
            left_out += 1
        elif add(ladder):
            invalid.append(ladder[-1].words)
    return Probing(tuple(invalid), left_out, tuple(fixed))


def value_probes(
    names: Sequence[str], ordinary: Sequence[Tensors], position: int, special: Special | None = None
) -> list[Ladder]:
    """The probes of one input. `special` are the values that the model singles out in it."""
    example, name = ordinary[0][position], names[position]
    # A placeholder of zeros or ones would hide what another input does, so its variation stands in for it.
    base = tuple(
        varied if tensor.shape == varied.shape and generate.is_placeholder(tensor) else tensor
        for tensor, varied in zip(ordinary[0], ordinary[min(1, len(ordinary) - 1)], strict=True)
    )

    def probe(words: str, tensor: torch.Tensor, large: bool = False) -> Probe:
        sample = (*base[:position], tensor.to(example.dtype), *base[position + 1 :])
        numbers = frozenset(tensor.unique()[-4096:].tolist()) if large else frozenset()
        return Probe(f"when `{name}` {words}", sample, numbers)

    if not example.numel():
        return []
    ladders: list[Ladder] = [[probe(*change)] for change in _paddings(example, generate.is_named_mask(name))]
    if example.dtype is torch.bool:
        ladders.append([probe("is inverted", ~example)])
    elif generate.is_named_mask(name) and ladders:
        pass
    elif generate.is_float(example):
        changes = (*_float_changes(base[position]), *_holding(base[position], special or {}))
        ladders += [[probe(*change) for change in ladder] for ladder in changes]
    else:
        for ladder in (*_holding(example, special or {}), *_integer_changes(example)):
            ladders.append([probe(words, tensor, int(tensor.max()) > 10_000) for words, tensor in ladder])
    return ladders


def _float_changes(tensor: torch.Tensor) -> list[list[Change]]:
    free = tensor.abs() < generate.MARK

    def times(factor: float, values: torch.Tensor = tensor) -> torch.Tensor:
        return torch.where(free, values * factor, tensor)

    # One draw of a few values may well miss what most would show.
    factors = (10, 20, 50) if tensor.numel() <= _FEW else ()
    others = [(factor, generate.vary((tensor,), _SEED + factor)[0]) for factor in factors]

    # Three times reaches the far knee of a clamp deep inside a model; a hundred, overflows and checks of the range.
    return [
        [(f"is {factor:g} times larger", times(factor)) for factor in (3, 1.5)],
        [("is negated", times(-1))],
        [(f"is {factor} times smaller", times(1 / factor)) for factor in (1000, 10)],
        [(f"is {factor} times larger", times(factor)) for factor in (100, 10)],
        [("is all zeros", torch.zeros_like(tensor))],
        *_ending_in_zeros(tensor),
        *_repeating(tensor),
        *([(f"has other values, {factor} times larger", times(factor, other))] for factor, other in others),
    ]


def _ending_in_zeros(tensor: torch.Tensor) -> list[list[Change]]:
    """As a pause in speech, or a letterboxed image: quiet beside loud, which scaling never gives."""
    if tensor.numel() < 2:
        return []
    size, axis = max((size, axis) for axis, size in enumerate(tensor.shape))
    end = torch.arange(size - max(size // 3, 1), size)
    return [[(f"ends in zeros along axis {axis}", tensor.index_fill(axis, end, 0))]]


def _repeating(tensor: torch.Tensor) -> list[list[Change]]:
    """As a word said twice, boxes that coincide, or a grey photo: along the first axis, and along the channels."""
    axes = [axis for axis, size in enumerate(tensor.shape) if size > 1]
    channels = [axis for axis in axes[1:] if tensor.shape[axis] <= _CHANNELS]
    return [
        [(f"is the same all along axis {axis}", tensor.narrow(axis, 0, 1).expand_as(tensor).contiguous())]
        for axis in (*axes[:1], *channels[:1])
    ]


def _holding(tensor: torch.Tensor, special: Special) -> list[list[Change]]:
    middle = torch.arange(tensor.numel()).view(tensor.shape) == tensor.numel() // 2
    values = tensor if generate.is_float(tensor) else tensor.long()
    return [[(f"holds {value:.10g}, {why}", values.masked_fill(middle, value))] for value, why in special.items()]


def _paddings(tensor: torch.Tensor, named: bool) -> list[Change]:
    """Nothing, unless the tensor could be a mask: of zeros and ones, or of zeros and a huge negative number."""
    axis = max((axis for axis, size in enumerate(tensor.shape) if size > 1), default=None)
    if axis is None or tensor.is_complex():
        return []
    values = tensor.double()
    low = float(values.min())
    if low <= -1e4 and ((values == 0) | (values == low)).all():
        keep, pad = 0.0, low
    elif tensor.is_floating_point() and not values.any():
        if not named:
            return []
        keep, pad = 0.0, -1e4
    elif ((values == 0) | (values == 1)).all():
        # Some masks mark what counts and others what does not. Padding is mostly at the end.
        keep = float(values.flatten()[0])
        pad = 1 - keep
    elif named and not tensor.is_floating_point():
        keep, pad = 1.0, 0.0
    else:
        return []
    size = tensor.shape[axis]
    places = torch.arange(size).view(-1, *[1] * (tensor.ndim - axis - 1))
    count, full = max(size // 3, 1), torch.full_like(values, keep)
    return [
        ("is padded on the right", full.masked_fill(places >= size - count, pad)),
        ("is padded on the left", full.masked_fill(places < count, pad)),
        ("has no padding", full),
    ]


def _integer_changes(tensor: torch.Tensor) -> list[list[Change]]:
    values, limits = tensor.long(), torch.iinfo(tensor.dtype)
    low, high = int(values.min()), int(values.max())
    generator = torch.Generator().manual_seed(_SEED)

    def between(least: int, most: int) -> torch.Tensor:
        return torch.randint(least, min(most, 2**62) + 1, values.shape, generator=generator)

    def up_to(tops: Sequence[int]) -> list[Change]:
        held = dict.fromkeys(min(top, limits.max) for top in tops)
        return [(f"has values up to {top:,}", between(top // 2, top)) for top in held if top > high]

    reordered = values.flatten().flip(0).view(values.shape), values.roll(-1)
    ladders = [
        # The last two keep a token that the model must find.
        [("has other values", between(low, high)), *(("is reordered", order) for order in reordered)],
        [("is halved", values // 2)],
        [("is one larger", (values + 1).clamp(max=limits.max)), ("is one smaller", (values - 1).clamp(min=limits.min))],
        up_to((30_000, 1000, 100, 10)),
        up_to((10_000_000,)) if limits.max > 30_000 else [],
        *_repeating(values),
    ]
    if limits.min < 0:
        ladders.append([("is negative", -values.abs().clamp(min=1))])
    return ladders


def _size_probes(names: Sequence[str], samples: Samples, axes: Axes) -> Iterator[tuple[str, Places, list[Ladder]]]:
    """For each dynamic axis: a little longer, one, and much longer. Axes of one name vary together."""
    base = samples.inputs[0]
    values = sum(tensor.numel() for tensor in base) + sum(output.size for output in samples.expected[0])
    everywhere = [(position, axis) for position in axes for axis in axes[position]]
    for symbol in dict.fromkeys(axes[position][axis] for position, axis in everywhere):
        places = [(position, axis) for position, axis in everywhere if axes[position][axis] == symbol]
        size = base[places[0][0]].shape[places[0][1]]
        alike = [(position, axis) for position, axis in everywhere if base[position].shape[axis] == size]
        label = f"axis {places[0][1]} of {some((f'`{names[position]}`' for position, _ in places), 3)}"
        if size:
            most = max(4, _LONG_VALUES // max(values, 1))
            lengths = _LONG if places[0][1] else _LONG[1:]  # the first axis is mostly a batch, which has no such limit
            long = [size * min(max(math.ceil(length / size), 8), most) for length in lengths]
            ladders: list[Ladder] = [
                [
                    Probe(f"when {label} has size {new}", _resized(base, group, new))
                    for new in dict.fromkeys(sizes)
                    if new != size
                    for group in ([places] if alike == places else [places, alike])
                ]
                for sizes in ((size + 1, 2 * size, max(size // 2, 1)), (1,), (*long, 4 * size))
            ]
            yield label, places, ladders


def _resized(sample: Tensors, places: Places, size: int) -> Tensors:
    tensors = list(sample)
    for position, axis in places:
        tensors[position] = generate.resize(tensors[position], axis, size)
    # Repeats alone would leave a mean or a maximum as it was, and one item of a batch like the next.
    varied = generate.vary(tuple(tensors), _SEED)
    binary = [bool(((tensor == 0) | (tensor == 1)).all()) for tensor in tensors]
    return tuple(old if keep else new for old, new, keep in zip(tensors, varied, binary, strict=True))


def changing_probe(flat: Flat, ordinary: Sequence[Tensors], position: int) -> str:
    """In words, a change of one input that changes PyTorch's outputs. Empty if none is found."""
    special = special_values(flat, ordinary[0])[position]
    for probe in itertools.chain(*value_probes(flat.input_names, ordinary, position, special)):
        unchanged = (*probe.sample[:position], ordinary[0][position], *probe.sample[position + 1 :])
        with contextlib.suppress(Exception):
            usual = flat.evaluate(unchanged, ordinary)
            outputs = evaluate_if_valid(flat, probe.sample, usual, ordinary, probe.not_sizes)
            pairs = zip(usual, outputs, strict=True)
            if not all(a.shape == b.shape and np.allclose(a, b, 1e-4, 0, equal_nan=True) for a, b in pairs):
                return probe.words
    return ""
