from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import samples_of
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from converter_tests.compare.tolerance import Rule
from converter_tests.verdict import hints
from converter_tests.verdict.evidence import Figures
from converter_tests.verdict.hints import HintTest

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

TWO_CHANNELS = "2 of the 3 places along axis 1 (0-1)"
SHAPES = st.sampled_from([(1, 10), (2, 24), (1, 9, 20), (1, 3, 6, 8), (1, 4, 4, 4)])


def hint_for(expected, actual):
    """The arrays are one output's, on each input."""
    subject = SimpleNamespace(ordinary=samples_of([[one] for one in expected]), rule=Rule())
    file = SimpleNamespace(ran=[[one] for one in actual])
    trial = HintTest(SimpleNamespace(subject=subject, file=file, figures=Figures()))
    return hints.relation("y", expected, actual, hints.Tests(partial(trial.passes, 0), partial(trial.explains, 0)))


def hint(change, shape=(1, 3, 6, 8), seed=0):
    random = np.random.default_rng(seed)
    expected = [random.normal(size=shape).astype(np.float32) for _ in range(2)]
    return hint_for(expected, [change(one).astype(np.float32) for one in expected])


@pytest.mark.parametrize(
    ("change", "code", "data"),
    [
        (lambda y: y / 320, "hint-output-factor", {"factor": pytest.approx(320), "offset": 0}),
        (lambda y: y + 0.5, "hint-output-factor", {"factor": 1, "offset": pytest.approx(-0.5)}),
        (lambda y: y[:, ::-1], "hint-output-layout", {"change": "with axis 1 reversed, as from RGB to BGR"}),
        (lambda y: np.moveaxis(y, 1, -1), "hint-output-layout", {"change": "if it were read as channels last"}),
        (
            lambda y: special.softmax(y, 1),
            "hint-output-squashed",
            {"function": "a softmax along axis 1", "side": "the file"},
        ),
        (special.expit, "hint-output-squashed", {"function": "a sigmoid", "side": "the file"}),
        (
            lambda y: np.concatenate([y[:, :2] * 4, y[:, 2:]], 1),
            "hint-output-factor",
            {"places": TWO_CHANNELS, "factor": pytest.approx(0.25)},
        ),
        (lambda y: np.concatenate([y[:, :2] ** 3, y[:, 2:]], 1), "hint-output-channels", {"places": TWO_CHANNELS}),
    ],
)
def test_a_true_relation_is_named(change, code, data):
    found = hint(change)
    assert (found.code, {key: found.data[key] for key in data}) == (code, data)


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
    assert hint(changes[fault], shape, seed) is None


@given(SHAPES, st.integers(0, 1000))
def test_a_factor_that_only_brings_the_error_within_the_tolerance_is_no_hint(shape, seed):
    """A wrong epsilon is nearly a factor, and the rest of it is small. That does not make it one."""
    assert hint(lambda y: y * 1.0002 + 7e-5 * np.cos(100 * y), shape, seed) is None
