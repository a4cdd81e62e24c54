"""The ways in which a probe changes the values of one input."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from ..core.errors import some
from . import generate
from .edges import EdgeInputs
from .sensitivity import Sensitivity, Special

_FEW = 64  # values in an input
_CHANNELS = 4  # an axis of at most this size may hold colours or microphones
_PADDING_IDS = (0, 1)  # as BERT and RoBERTa have them
_STANDARD = 10  # the factor within which values count as having a size and a spread of 1
_SEED = 6000


@dataclass(frozen=True, eq=False)
class Variant:
    """An input with other values."""

    id: str
    words: str  # they follow the input's name
    tensor: torch.Tensor
    in_range: bool = False  # of the example's values, so that a quantized file must take it too


Variants = list[Variant]  # ever milder forms of one change, of which the first that PyTorch takes is used


def changes_of(name: str, example: torch.Tensor, base: torch.Tensor, sensitivity: Sensitivity) -> list[Variants]:
    """`base` is the example, or a variation that stands in for it if it is only a placeholder."""
    if not example.numel():
        return []
    if sensitivity.is_plain:
        return [_louder(base, 3, 1.5), _louder(base, 100, 10)]
    is_mask = generate.is_named_mask(name)
    masks = [[variant] for variant in _as_mask(example, is_mask)]
    if example.dtype is torch.bool:
        return [*masks, [Variant("inverted", "is inverted", ~example)]]
    if is_mask and masks:
        return masks
    if generate.is_float(example):
        changes = [*_float_changes(base), *_holding(base, sensitivity.special), *_on_edges(sensitivity.edges)]
        # Zeros in the rows of a sequence mean padding to many models. In an image they do only if the model looks.
        is_sensitive = bool(sensitivity.special or sensitivity.edges.values)
        padded = _padded(base, sensitivity.fillers([0]), is_sensitive) if is_sensitive or base.ndim == 3 else []
        return [*masks, *changes, *padded]
    padded = [] if masks else _padded(example.long(), sensitivity.fillers(_PADDING_IDS), is_sensitive=True)
    changes = [*_holding(example, sensitivity.special), *_integer_changes(example)]
    return [*masks, *changes, *padded, *_on_edges(sensitivity.edges)]


def _times(factor: float, tensor: torch.Tensor) -> torch.Tensor:
    """Huge values mark something, as in a mask, and stay as they are."""
    return torch.where(tensor.abs() < generate.MARK, tensor * factor, tensor)


def _louder(tensor: torch.Tensor, *factors: float) -> Variants:
    """Three times reaches the far knee of a clamp deep inside a model; a hundred, overflows and checks of the range."""
    return [Variant(f"times-{factor:g}", f"is {factor:g} times larger", _times(factor, tensor)) for factor in factors]


def _float_changes(tensor: torch.Tensor) -> list[Variants]:
    def smaller(factor: int) -> Variant:
        return Variant(f"over-{factor}", f"is {factor} times smaller", _times(1 / factor, tensor))

    def redrawn(factor: int) -> Variant:
        (values,) = generate.vary((tensor,), _SEED + factor)
        larger = torch.where(tensor.abs() < generate.MARK, values * factor, tensor)
        return Variant(f"other-times-{factor}", f"has other values, {factor} times larger", larger)

    # One draw of a few values may well miss what most would show.
    others = [[redrawn(factor)] for factor in (10, 20, 50)] if tensor.numel() <= _FEW else []
    return [
        _louder(tensor, 3, 1.5),
        [Variant("negated", "is negated", _times(-1, tensor))],
        [smaller(1000), smaller(10)],
        _louder(tensor, 100, 10),
        [Variant("zeros", "is all zeros", torch.zeros_like(tensor))],
        *_ending_in_zeros(tensor),
        *_repeating(tensor),
        *others,
        *_standard(tensor),
    ]


def _standard(tensor: torch.Tensor) -> list[Variants]:
    """Values that are huge or nearly all alike saturate a softmax or leave it flat, and may at every scale."""
    is_free = tensor.abs() < generate.MARK
    values = torch.where(is_free, tensor, 0) + torch.zeros(1)  # in float32 at least
    spreads = [float(values.std(axis).mean()) for axis, size in enumerate(values.shape) if size > 1]
    if values.abs().mean() <= _STANDARD and min(spreads, default=1) >= 1 / _STANDARD:
        return []
    drawn = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(_SEED))
    forms = (("standard", "has", drawn), ("standard-positive", "has positive", drawn.abs()))
    return [
        [
            Variant(name, f"{words} random values of about 1 in size", torch.where(is_free, new, tensor))
            for name, words, new in forms
        ]
    ]


def _ending_in_zeros(tensor: torch.Tensor) -> list[Variants]:
    """As a pause in speech, or a letterboxed image: quiet beside loud, which scaling never gives."""
    if tensor.numel() < 2:
        return []
    size, axis = max((size, axis) for axis, size in enumerate(tensor.shape))
    end = torch.arange(size - max(size // 3, 1), size)
    return [[Variant("ending-in-zeros", f"ends in zeros along axis {axis}", tensor.index_fill(axis, end, 0))]]


def _repeating(tensor: torch.Tensor) -> list[Variants]:
    """As a word said twice, boxes that coincide, or a grey photo: along the first axis, and along the channels."""
    axes = [axis for axis, size in enumerate(tensor.shape) if size > 1]
    channels = [axis for axis in axes[1:] if tensor.shape[axis] <= _CHANNELS]
    changes = []
    for axis in (*axes[:1], *channels[:1]):
        repeated = tensor.narrow(axis, 0, 1).expand_as(tensor).contiguous()
        changes.append([Variant(f"same-along-{axis}", f"is the same all along axis {axis}", repeated)])
    return changes


def _holding(tensor: torch.Tensor, special: Special) -> list[Variants]:
    middle = torch.arange(tensor.numel()).view(tensor.shape) == tensor.numel() // 2
    is_float = generate.is_float(tensor)
    values = tensor if is_float else tensor.long()
    return [
        [
            Variant(
                f"holding-{value:.17g}", f"holds {value:.10g}, {why}", values.masked_fill(middle, value), not is_float
            )
        ]
        for value, why in special.items()
    ]


def _on_edges(edges: EdgeInputs) -> list[Variants]:
    def variant(name: str, tensor: torch.Tensor) -> Variant:
        held = [f"{value:.8g}" for value in edges.values if (tensor == value).any()]
        where = f", at {some(held, 4)}" if held else ""
        return Variant(name, f"lands exactly on a rounding's or a comparison's edge{where}", tensor)

    bold = [[variant(f"edges-{number}", tensor)] for number, tensor in enumerate(edges.inputs)]
    for number, (forms, tensor) in enumerate(zip(bold, edges.cautious_inputs, strict=False)):
        forms.append(variant(f"edges-{number}-in-range", tensor))
    return bold


def _paddings(size: int) -> Iterator[tuple[str, str, torch.Tensor]]:
    """Yield each way to pad a sequence: an id, words, and the padded places.

    A maximum or a last token may ignore a little padding by chance, so one way leaves a single item.
    """
    places = torch.arange(size)
    count = max(size // 3, 1)
    yield "right", "on the right", places >= size - count
    yield "left", "on the left", places < count
    if size > 2:
        yield "most", "after its first item", places > 0


def _along(places: torch.Tensor, axis: int, tensor: torch.Tensor) -> torch.Tensor:
    return places.view(-1, *[1] * (tensor.ndim - axis - 1))


def _spans(tensor: torch.Tensor, value: float) -> bool:
    """Every quantized range includes zero."""
    return min(float(tensor.min()), 0) <= value <= max(float(tensor.max()), 0)


def _padded(tensor: torch.Tensor, fillers: Sequence[float], is_sensitive: bool) -> list[Variants]:
    """Return an input that is no mask with padding, since the model may work its mask out from that.

    A file with calibrated ranges gets it only if the model looks at such values, and they are in the input's range.
    """
    axes = [axis for axis, size in enumerate(tensor.shape) if size > 1]
    if tensor.ndim > 2 or len(axes) > 2:
        axes = [axis for axis in axes if axis]  # the first is a batch
    changes = []
    for filler, axis in itertools.product(fillers, axes[-2:]):
        in_range = not tensor.is_complex() and (not tensor.is_floating_point() or _spans(tensor, filler))
        for name, words, places in _paddings(tensor.shape[axis]):
            padded = tensor.masked_fill(_along(places, axis, tensor), filler)
            where = f" of axis {axis}" if len(axes) > 1 else ""
            words = f"is padded with {filler:.10g} {words}{where}"
            changes.append([Variant(f"{filler:.17g}-{name}-{axis}", words, padded, is_sensitive and in_range)])
    return changes


def _as_mask(tensor: torch.Tensor, named: bool) -> Variants:
    """Return nothing, unless the tensor could be a mask: of zeros and ones, or of zeros and a huge negative number."""
    axis = max((axis for axis, size in enumerate(tensor.shape) if size > 1), default=None)
    levels = None if tensor.is_complex() else _mask_levels(tensor, named)
    if axis is None or levels is None:
        return []
    keep, pad = levels
    full = torch.full(tensor.shape, keep, dtype=torch.float64)
    variants = [
        Variant(f"padded-{name}", f"is padded {words}", full.masked_fill(_along(places, axis, tensor), pad), True)
        for name, words, places in _paddings(tensor.shape[axis])
    ]
    return [*variants, Variant("unpadded", "has no padding", full, in_range=True)]


def _mask_levels(tensor: torch.Tensor, named: bool) -> tuple[float, float] | None:
    """Return the value of what counts, and that of padding."""
    values = tensor.double()
    low = float(values.min())
    if low <= -1e4 and ((values == 0) | (values == low)).all():
        return 0.0, low
    if tensor.is_floating_point() and not values.any():
        return (0.0, -1e4) if named else None
    if generate.is_binary(values):
        # Some masks mark what counts and others what does not. Padding is mostly at the end.
        keep = float(values.flatten()[0])
        return keep, 1 - keep
    return (1.0, 0.0) if named and not tensor.is_floating_point() else None


def _integer_changes(tensor: torch.Tensor) -> list[Variants]:
    values = tensor.long()
    limits = torch.iinfo(tensor.dtype)
    low = int(values.min())
    high = int(values.max())
    generator = torch.Generator().manual_seed(_SEED)

    def between(least: int, most: int) -> torch.Tensor:
        return torch.randint(least, min(most, 2**62) + 1, values.shape, generator=generator)

    def up_to(*tops: int) -> Variants:
        held = [top for top in dict.fromkeys(min(top, limits.max) for top in tops) if top > high]
        return [Variant(f"up-to-{top}", f"has values up to {top:,}", between(top // 2, top)) for top in held]

    changes = [
        [
            Variant("other", "has other values", between(low, high), in_range=True),
            # These keep a token that the model must find, and repeat no index.
            Variant("reversed", "is reordered", values.flatten().flip(0).view(values.shape), in_range=True),
            Variant("rolled", "is reordered", values.roll(-1), in_range=True),
        ],
        [Variant("halved", "is halved", values // 2)],
        [
            Variant("plus-one", "is one larger", (values + 1).clamp(max=limits.max)),
            Variant("minus-one", "is one smaller", (values - 1).clamp(min=limits.min)),
        ],
        up_to(30_000, 1000, 100, 10),
        up_to(10_000_000) if limits.max > 30_000 else [],
        *_repeating(values),
    ]
    if limits.min < 0:
        negative = Variant("negative", "is negative", -values.abs().clamp(min=1))
        from_the_end = Variant("from-the-end", "is negative", -1 - values.abs())  # it keeps 0 and 1 apart
        changes.append([negative, from_the_end])
    if values.numel() <= _CHANNELS and low > 1:  # a length, from which a mask may be made
        changes.append([Variant("ones", "is 1", torch.ones_like(values))])
    return changes
