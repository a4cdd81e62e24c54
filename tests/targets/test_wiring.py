from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from converter_tests.case.external import pair_inputs
from converter_tests.core.artifact import Artifact, Port, TensorInfo, held_as
from converter_tests.core.case import Existing
from converter_tests.core.errors import CaseError, UsageError
from converter_tests.targets.interface import OpenFile
from converter_tests.targets.wiring import connect, from_file, shape_in, to_file


@given(st.lists(st.integers(1, 4), max_size=5).map(tuple), st.sampled_from(["nchw", "nhwc", ""]))
def test_transposes_undo_each_other(shape, layout):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    there = to_file(array, layout)
    assert there.shape == shape_in(layout, shape)
    assert np.array_equal(from_file(there, layout), array)
    if len(shape) == 4 and layout == "nhwc":
        assert np.array_equal(there[..., -1], array[:, -1])


def paired(model, file, order=(), layout="", declared=False):
    """Both sides as shapes by name. Returns, for each of the model's inputs, its name and layout in the file."""
    opened = OpenFile(tuple(TensorInfo(*item) for item in file.items()), (), None, in_order=declared)
    ports = pair_inputs([Port(*item) for item in model.items()], opened, Existing(Path(), (layout,), order))
    return [f"{port.name_in_file} {port.layout}".strip() for port in ports]


@given(st.permutations(range(12)))
def test_numbered_names_pair_in_numeric_order(numbers):
    found = paired({f"x{n}": (2,) for n in range(12)}, {f"args_{n}": (2,) for n in numbers})
    assert found == [f"args_{n}" for n in range(12)]


def test_the_models_own_names_pair():
    found = paired({"a": (2,), "b": (2,)}, {"serving_default_b:0": (2,), "serving_default_a:0": (2,)})
    assert found == ["serving_default_a:0", "serving_default_b:0"]


def test_tensors_that_nothing_tells_apart_need_the_flag():
    model, file = {"a": (2,), "b": (2,)}, {"p": (2,), "q": (2,)}
    with pytest.raises(UsageError, match="--input-order 0,1"):
        paired(model, file)
    assert paired(model, file, order=("q", "p")) == paired(model, file, order=("1", "0")) == ["q", "p"]
    assert paired(model, file, declared=True) == ["p", "q"]


def test_layout_comes_from_shapes_only_where_they_settle_it():
    assert paired({"x": (1, 3, 8, 8)}, {"p": (-1, 8, 8, 3)}) == ["p nhwc"]
    assert paired({"x": (1, 3, 3, 3)}, {"p": (1, 3, 3, 3)}, layout="nhwc") == ["p nhwc"]
    with pytest.raises(UsageError, match="--layout"):
        paired({"x": (1, 3, 3, 3)}, {"p": (1, 3, 3, 3)})


def echo(names, in_order):
    """A runner for a model of three inputs, whose file has the named ones and returns what they got."""
    ports = held_as([Port(name, (1,)) for name in "abc"], "nchw", "args")
    file = OpenFile(tuple(TensorInfo(name, (1,)) for name in names), (TensorInfo("y"),), lambda feed: {"y": feed})
    return connect(file, Artifact(Path(), ports, (Port("y", (), name_in_file="y"),), in_order))


@pytest.mark.parametrize(
    ("names", "fed", "lacks"),
    [
        (["args_2", "args_0", "args_1"], {"args_0": 0, "args_1": 1, "args_2": 2}, ()),
        (["args_2", "args_0"], {"args_0": 0, "args_2": 2}, (1,)),
        (["r", "p", "q"], {"r": 0, "p": 1, "q": 2}, ()),
        (["a", "c"], {"a": 0, "c": 2}, (1,)),
    ],
)
def test_a_converters_file_is_fed_by_name_or_else_in_order(names, fed, lacks):
    runner = echo(names, in_order=True)
    assert (runner.run([np.array([n]) for n in range(3)]), runner.lacks) == ([fed], lacks)


@pytest.mark.parametrize(("names", "in_order"), [("pqr", False), ("pq", True), ("pqrs", True)])
def test_a_pairing_is_never_guessed(names, in_order):
    with pytest.raises(CaseError, match="are not the model's 3"):
        echo(names, in_order)
