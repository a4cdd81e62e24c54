"""Every way to compute an operator with others, in the order in which they are tried: the fastest files come first.

A method only proposes. A form is used once it has given PyTorch's results, and the converter has taken its operators.
"""

from collections.abc import Callable, Iterator

from ..calls import Formula, StepCall
from . import complex_numbers, decomposing, formulas, linear, ranks, sampling, windows
from .table import WRITTEN

__all__ = ["METHODS", "formulas", "sampling", "windows"]  # importing these three fills `WRITTEN`

Method = Callable[[StepCall], Iterator[tuple[str, Formula]]]  # it yields forms, each with words for the user


def written(call: StepCall) -> Iterator[tuple[str, Formula]]:
    yield from WRITTEN.get(call.step.name, ())


METHODS: tuple[Method, ...] = (
    complex_numbers.as_pairs,
    ranks.with_fewer_axes,
    decomposing.promoted,
    written,
    linear.by_matrices,
    decomposing.decomposed,
    linear.by_positions,
    decomposing.in_32_bits,
    ranks.with_four_axes,
)
