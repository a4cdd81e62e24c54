import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from converter_tests.compare.likeness import relation
from converter_tests.compare.output import compare_output
from converter_tests.compare.tolerance import Rule

SHAPES = st.sampled_from([(1, 10), (2, 24), (1, 9, 20), (1, 3, 6, 8), (1, 4, 4, 4)])


def fits(expected, actual):
    pairs = zip(expected, actual, strict=True)
    return not any(a.shape != b.shape or compare_output("", a, b, Rule(), plots=False).problem for a, b in pairs)


def hint(change, shape=(1, 3, 6, 8), seed=0):
    random = np.random.default_rng(seed)
    expected = [random.normal(size=shape).astype(np.float32) for _ in range(2)]
    return relation(expected, [change(one).astype(np.float32) for one in expected], fits)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda y: y / 320, "one factor: the file's values would match if multiplied by 320"),
        (lambda y: y + 0.5, "one offset: the file's values would match if lowered by 0.5"),
        (lambda y: y[:, ::-1], "axis 1 reversed"),
        (lambda y: np.moveaxis(y, 1, -1), "channels last"),
        (lambda y: special.softmax(y, 1), "a softmax along axis 1 in the file"),
        (special.expit, "a sigmoid in the file"),
        (lambda y: np.concatenate([y[:, :2] * 4, y[:, 2:]], 1), "only at 0-1 of the 3 places along axis 1, where it"),
    ],
)
def test_a_true_relation_is_named(change, words):
    assert words in hint(change)


@given(SHAPES, st.integers(0, 1000), st.sampled_from(["noise", "slight", "zeros", "cubed", "shuffled", "nan", "gelu"]))
def test_no_relation_is_named_where_there_is_none(shape, seed, fault):
    random = np.random.default_rng(seed + 5000)
    changes = {
        "noise": lambda y: random.normal(size=shape),
        "slight": lambda y: y + random.normal(0, 0.01, shape),
        "zeros": np.zeros_like,
        "cubed": lambda y: y**3,
        "shuffled": lambda y: random.permutation(y.ravel()).reshape(shape),
        "nan": lambda y: y * np.nan,
        "gelu": lambda y: y * special.ndtr(y),
    }
    assert hint(changes[fault], shape, seed) == ""
