import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from converter_tests.core.errors import UsageError
from converter_tests.core.result import TensorInfo
from converter_tests.targets.layout import from_file, shape_in, to_file
from converter_tests.targets.wiring import Wire, infer


@given(st.lists(st.integers(1, 4), max_size=5).map(tuple), st.sampled_from(["nchw", "nhwc", ""]))
def test_transposes_undo_each_other(shape, layout):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    there = to_file(array, layout)
    assert there.shape == shape_in(layout, shape)
    assert np.array_equal(from_file(there, layout), array)
    if len(shape) == 4 and layout == "nhwc":
        assert np.array_equal(there[..., -1], array[:, -1])


def wires(ours, theirs, order=(), layout="", declared=False):
    return infer("input", list(ours.items()), [TensorInfo(*item) for item in theirs.items()], order, layout, declared)


@given(st.permutations(range(12)))
def test_numbered_names_pair_in_numeric_order(numbers):
    found = wires({f"x{n}": (2,) for n in range(12)}, {f"args_{n}": (2,) for n in numbers})
    assert [numbers[wire.position] for wire in found] == list(range(12))


def test_the_models_own_names_pair():
    assert wires({"a": (2,), "b": (2,)}, {"serving_default_b:0": (2,), "serving_default_a:0": (2,)}) == [
        Wire(1),
        Wire(0),
    ]


def test_tensors_that_nothing_tells_apart_need_the_flag():
    ours, theirs = {"a": (2,), "b": (2,)}, {"p": (2,), "q": (2,)}
    with pytest.raises(UsageError, match="--input-order 0,1"):
        wires(ours, theirs)
    assert wires(ours, theirs, order=("q", "p")) == wires(ours, theirs, order=("1", "0")) == [Wire(1), Wire(0)]
    assert wires(ours, theirs, declared=True) == [Wire(0), Wire(1)]


def test_layout_comes_from_shapes_only_where_they_settle_it():
    assert wires({"x": (1, 3, 8, 8)}, {"p": (-1, 8, 8, 3)}) == [Wire(0, "nhwc")]
    assert wires({"x": (1, 3, 3, 3)}, {"p": (1, 3, 3, 3)}, layout="nhwc") == [Wire(0, "nhwc")]
    with pytest.raises(UsageError, match="--layout"):
        wires({"x": (1, 3, 3, 3)}, {"p": (1, 3, 3, 3)})
