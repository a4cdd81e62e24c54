"""Whether an output's comparison could have failed at all."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from . import metrics, rows
from .leeway import Leeway
from .output import compare_output
from .tolerance import Rule, usual


def says_nothing(values: Sequence[np.ndarray]) -> bool:
    return all(not value.size or (metrics.is_float(value) and np.isnan(value).all()) for value in values)


def is_blind(values: Sequence[np.ndarray], rule: Rule, leeways: Sequence[Leeway | None] = ()) -> bool:
    """Whether one output's values for different inputs would pass as each other, or zeros for them all."""
    if says_nothing(values):
        return True
    usually = usual(values)

    def passes(expected: np.ndarray, constant: np.ndarray, leeway: Leeway | None) -> bool:
        constant = rows.align([""], [expected], [constant], replace(rule, row_axes=()))[0]
        return compare_output("", expected, constant, rule, usually, leeway=leeway).defect is None

    pairs = list(itertools.zip_longest(values, leeways))
    if all(passes(expected, np.zeros_like(expected), leeway) for expected, leeway in pairs):
        return True
    # Some file returns a constant and passes as soon as one input's values pass for all the others.
    return len(values) > 1 and any(
        all(passes(expected, constant, leeway) for expected, leeway in pairs if expected is not constant)
        for constant in values[:3]
    )
