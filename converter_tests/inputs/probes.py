"""Unusual inputs, on which a frozen decision, a dropped mask or a narrowed type shows.

Each probe changes one input of an ordinary sample. PyTorch decides which are valid for the model.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..core.errors import describe, some
from ..core.files import GIB
from ..core.sample import Sample, SampleKind
from ..model.flat import Flat, Tensors
from ..model.subject import Axes, Bounds
from . import generate
from .changes import Variant, changes_of
from .samples import same
from .sensitivity import Sensitivity, find_sensitivities
from .validity import evaluate_if_valid

MAX_PROBES = 96
_MAX_BYTES = GIB  # of all the probes' outputs
_LONG = (600, 300)  # a much longer axis has at least one of these sizes. The first is past most limits on a text
_LONG_VALUES = 4_000_000  # and grows more than fourfold only while inputs and outputs stay within this many values
_LARGE = 10_000  # an integer past this must not be taken for a size
_SEED = 6000

Places = Sequence[tuple[int, int]]  # of axes: each one's input and number


@dataclass(frozen=True)
class Probe:
    sample: Sample  # with nothing expected yet
    not_sizes: frozenset[int] = frozenset()  # values that must not be allocated or looped over


Forms = Sequence[Probe]  # ever milder forms of one probe, of which the first valid one is taken


@dataclass
class Probing:
    samples: list[Sample] = field(default_factory=list)
    invalid: list[str] = field(default_factory=list)  # the probes that PyTorch refused, in words
    left_out: int = 0  # for the limits
    # Dynamic axes that PyTorch takes at no other size, each with its error.
    fixed_axes: list[tuple[str, str]] = field(default_factory=list)


def make_probes(
    flat: Flat,
    ordinary: Sequence[Sample],
    axes: Axes,
    wanted: Callable[[Sample], bool],
    is_plain: bool = False,
    bounds: Bounds | None = None,
) -> Probing:
    """Return the `wanted` probes that PyTorch takes, each with its outputs. A plain model gets only louder input."""
    probing = Probing()

    def add(forms: Forms) -> str:
        """Return the last error, if no form of the probe is valid."""
        failure = ""
        for probe in forms:
            inputs = probe.sample.inputs
            if any(same(inputs, sample.inputs) for sample in (*ordinary[:2], *probing.samples)):
                return ""
            before = [sample.inputs for sample in (*ordinary, *probing.samples)]
            try:
                outputs = evaluate_if_valid(flat, inputs, ordinary[0].expected, before, probe.not_sizes)
            except Exception as error:
                failure = describe(error)
            else:
                probing.samples.append(replace(probe.sample, expected=outputs))
                return ""
        return failure

    def is_wanted(forms: Forms) -> bool:
        return any(wanted(probe.sample) for probe in forms)

    for label, places, probes in _size_probes(flat.input_names, ordinary[0], axes, bounds or {}):
        failures = [add(forms) for forms in probes if is_wanted(forms)]
        position, axis = places[0]
        sizes = {sample.inputs[position].shape[axis] for sample in (*ordinary, *probing.samples)}
        if any(failures) and len(sizes) == 1:
            probing.fixed_axes.append((label, max(failures, key=bool)))
    inputs = [sample.inputs for sample in ordinary]
    sensitivities = (
        [Sensitivity(is_plain=True)] * len(inputs[0]) if is_plain else find_sensitivities(flat, _base(inputs))
    )
    by_input = [value_probes(flat.input_names, inputs, *pair) for pair in enumerate(sensitivities)]
    # In rounds, so that with very many inputs each gets its first probe before any gets its second.
    rounds = itertools.chain(*itertools.zip_longest(*by_input, fillvalue=()))
    for forms in filter(is_wanted, rounds):
        size = sum(output.nbytes for sample in probing.samples for output in sample.expected)
        if len(probing.samples) >= MAX_PROBES or size > _MAX_BYTES:
            probing.left_out += 1
        elif add(forms):
            probing.invalid.append(forms[-1].sample.label)
    return probing


def _base(ordinary: Sequence[Tensors]) -> Tensors:
    """A placeholder of zeros or ones would hide what another input does, so its variation stands in for it."""
    pairs = zip(ordinary[0], ordinary[min(1, len(ordinary) - 1)], strict=True)
    return tuple(
        varied if tensor.shape == varied.shape and generate.is_placeholder(tensor) else tensor
        for tensor, varied in pairs
    )


def value_probes(
    names: Sequence[str], ordinary: Sequence[Tensors], position: int, sensitivity: Sensitivity
) -> list[Forms]:
    """Return the probes that change the values of one input."""
    name = names[position]
    example = ordinary[0][position]
    base = _base(ordinary)

    def probe(variant: Variant) -> Probe:
        tensor = variant.tensor
        inputs = (*base[:position], tensor.to(example.dtype), *base[position + 1 :])
        words = f"when `{name}` {variant.words}"
        sample = Sample(f"{name}/{variant.id}", SampleKind.PROBE, words, inputs, in_range=variant.in_range)
        large = () if generate.is_float(tensor) else tensor[tensor.long() > _LARGE].unique()[-4096:].tolist()
        return Probe(sample, frozenset(large))

    return [list(map(probe, variants)) for variants in changes_of(name, example, base[position], sensitivity)]


def _size_probes(
    names: Sequence[str], first: Sample, axes: Axes, bounds: Bounds
) -> Iterator[tuple[str, Places, list[Forms]]]:
    """For each dynamic axis: a little longer, one, and much longer. Axes of one name vary together."""
    base = first.inputs
    values = sum(tensor.numel() for tensor in base) + sum(output.size for output in first.expected)
    most = max(4, _LONG_VALUES // max(values, 1))
    everywhere = [(position, axis) for position in axes for axis in axes[position]]
    for symbol in dict.fromkeys(axes[position][axis] for position, axis in everywhere):
        places = [(position, axis) for position, axis in everywhere if axes[position][axis] == symbol]
        first_input, first_axis = places[0]
        size = base[first_input].shape[first_axis]
        if not size:
            continue
        alike = [(position, axis) for position, axis in everywhere if base[position].shape[axis] == size]
        groups = [places] if alike == places else [places, alike]
        label = f"axis {first_axis} of {some((f'`{names[position]}`' for position, _ in places), 3)}"
        lengths = _LONG if first_axis else _LONG[1:]  # the first axis is mostly a batch, which has no such limit
        long = [size * min(max(math.ceil(length / size), 8), most) for length in lengths]
        probes: list[Forms] = []
        for sizes in ((size + 1, 2 * size, max(size // 2, 1)), (1,), (*long, 4 * size)):
            forms = []
            for new, group in itertools.product(
                dict.fromkeys(min(length, bounds.get(places[0], length)) for length in sizes), groups
            ):
                name = f"{names[first_input]}/axis-{first_axis}-size-{new}"
                words = f"when {label} has size {new}"
                # A sum or a norm over an axis leaves its usual range when the axis grows or shrinks much.
                in_range = first_axis == 0 or new == size + 1
                if new != size:
                    inputs = _resized(base, group, new)
                    forms.append(Probe(Sample(name, SampleKind.PROBE, words, inputs, in_range=in_range)))
            probes.append(forms)
        yield label, places, probes


def _resized(sample: Tensors, places: Places, size: int) -> Tensors:
    tensors = list(sample)
    for position, axis in places:
        tensors[position] = generate.resize(tensors[position], axis, size)
    # Repeats alone would leave a mean or a maximum as it was, and one item of a batch like the next.
    varied = generate.vary(tuple(tensors), _SEED)
    return tuple(old if generate.is_binary(old) else new for old, new in zip(tensors, varied, strict=True))


def changing_probe(flat: Flat, ordinary: Sequence[Tensors], position: int) -> Sample | None:
    """Return a change of one input that changes PyTorch's outputs, if one is found."""
    sensitivity = find_sensitivities(flat, _base(ordinary))[position]
    for probe in itertools.chain(*value_probes(flat.input_names, ordinary, position, sensitivity)):
        inputs = probe.sample.inputs
        unchanged = (*inputs[:position], ordinary[0][position], *inputs[position + 1 :])
        with contextlib.suppress(Exception):
            usual = flat.evaluate(unchanged, ordinary)
            outputs = evaluate_if_valid(flat, inputs, usual, ordinary, probe.not_sizes)
            pairs = zip(usual, outputs, strict=True)
            if not all(a.shape == b.shape and np.allclose(a, b, 1e-4, 0, equal_nan=True) for a, b in pairs):
                return probe.sample
    return None
