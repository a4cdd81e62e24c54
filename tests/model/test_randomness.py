"""The line that makes a model give two results for one input."""

import itertools

import numpy as np
import pytest
import torch
from conftest import QUICK, write
from torch import nn

from converter_tests.model.flat import Flat
from converter_tests.model.randomness import random_lines

COUNTER = itertools.count()


def drawn(x):
    torch.rand(3).sum()
    noise = torch.empty_like(x)
    noise.normal_()  # here
    return (x + noise).relu()


def dropped(x):
    y = nn.functional.dropout(x.sin())  # here
    return y.cos()


def from_numpy(x):
    y = x.sin() + torch.from_numpy(np.random.rand(64))  # here
    return y.cos()


def counted(x):
    y = torch.empty(2, 64)
    y[0] = x
    y[1] = x * next(COUNTER)  # here
    return y.sum(0)


@pytest.mark.parametrize("forward", [drawn, dropped, from_numpy, counted])
def test_only_the_line_whose_difference_reaches_the_output_is_named(forward):
    model = nn.Module()
    model.forward = forward
    inputs = (torch.linspace(1, 2, 64),)
    (line,) = random_lines(Flat(model, (inputs, {})), inputs)
    assert line.endswith("# here")


def test_explain_gives_that_line(cli):
    write("a.py", "class Net(nn.Module):\n    def forward(self, x):\n        return x + torch.rand_like(x)")
    assert "a.py:6: return x + torch.rand_like(x)" in cli("explain", "a.py", "--target", QUICK).result["message"]
