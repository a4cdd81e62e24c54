"""Rows in any order, and nothing else."""

import numpy as np
import pytest
from conftest import codes, samples_of, status_of
from hypothesis import given
from hypothesis import strategies as st

from converter_tests.compare.tolerance import Rule
from converter_tests.core.errors import UsageError
from converter_tests.verdict.strict import judge

seeds = st.integers(0, 10_000)


@given(seeds, st.integers(2, 30), st.booleans())
def test_rows_match_in_any_order_but_only_whole(seed, count, batched):
    rng = np.random.default_rng(seed)
    names, rule, order = ["d.boxes", "d.scores", "d.labels"], Rule(unordered=True), np.roll(np.arange(count), 1)
    draw = [
        [rng.uniform(0, 300, (count, 4)), rng.permutation(count) + 1.0, rng.integers(0, 3, count)] for _ in range(2)
    ]

    def status(change, rule=rule):
        expected, actual = (
            [[a[None] if batched else a for a in outputs] for outputs in side] for side in (draw, map(change, draw))
        )
        return status_of(judge(names, samples_of(expected), actual, rule))

    assert status(lambda outputs: [a[order] for a in outputs]) == "pass"
    assert status(lambda outputs: [a[order] for a in outputs], Rule()) == "mismatch"
    assert status(lambda outputs: [outputs[0][order], *outputs[1:]]) == "mismatch"
    assert status(lambda outputs: [a[[0, *range(count - 1)]] for a in outputs]) == "mismatch"


def changed(shapes, change, seed=0, row_axes=(), prepare=lambda array: array):
    rng = np.random.default_rng(seed)
    expected = [[prepare(rng.uniform(0.5, 1, shape)) for shape in shapes] for _ in range(2)]
    actual = [[change(array) for array in outputs] for outputs in expected]
    return judge(list("abc")[: len(shapes)], samples_of(expected), actual, Rule(unordered=True, row_axes=row_axes))


@given(seeds)
@pytest.mark.parametrize(
    ("shapes", "axis"),
    [
        ([(3, 9, 4), (3, 9)], 1),
        ([(3, 2, 4), (3, 2, 80)], 1),
        ([(3, 4, 50), (3, 7, 50)], -1),
        ([(3, 30, 6)], 1),
        ([(3, 2, 6)], 1),
    ],
)
def test_each_image_has_its_own_order_but_keeps_its_own_rows_and_fields(shapes, axis, seed):
    def reordered(array):
        return np.stack([np.roll(image, number, 0 if axis == 1 else -1) for number, image in enumerate(array, 1)])

    def fields_swapped(array):
        return np.flip(array, -1 if axis == 1 else 1) if array.ndim == 3 else array

    assert status_of(changed(shapes, reordered, seed)) == "pass"
    assert status_of(changed(shapes, lambda array: array[::-1], seed)) == "mismatch"
    assert status_of(changed(shapes, fields_swapped, seed)) == "mismatch"


@pytest.mark.parametrize(("shape", "fields"), [((1, 8, 64), 1), ((1, 5, 85), 2), ((8, 64), 0)])
def test_pixels_beside_scores_tell_the_fields_from_the_rows(shape, fields):
    def in_pixels(array):
        np.moveaxis(array, fields, 0)[:4] *= 640
        return array

    rows = 2 * len(shape) - 3 - fields
    assert status_of(changed([shape], lambda array: np.flip(array, rows), prepare=in_pixels)) == "pass"
    assert status_of(changed([shape], lambda array: np.flip(array, fields), prepare=in_pixels)) == "mismatch"


def test_in_doubt_rows_stay_in_order_until_their_axis_is_declared():
    for axis in (1, 2):
        result = changed([(1, 8, 64)], lambda array, axis=axis: np.flip(array, axis))
        assert (status_of(result), "rows-in-order" in codes(result)) == ("mismatch", True)
    for declared, status in (((("", -1),), "pass"), ((("a", 2),), "pass"), ((("", 1),), "mismatch")):
        assert status_of(changed([(1, 8, 64)], lambda array: np.flip(array, 2), row_axes=declared)) == status
    with pytest.raises(UsageError, match="axis 3 for a"):
        changed([(1, 8, 64)], np.flip, row_axes=(("a", 3),))


def test_near_twins_both_find_their_partner():
    """Settling the closest pair first would leave the other two a tolerance and a half apart."""
    expected = [[np.array([0.0, 1.0, 50.0]) + offset] for offset in (0, 100)]
    actual = [[values[[2, 1, 0]] + [0, 0.6, 0.9]] for (values,) in expected]
    assert status_of(judge(["y"], samples_of(expected), actual, Rule(0, 1.0, unordered=True))) == "pass"
