"""A file whose output is its next call's input."""

from dataclasses import replace

import pytest
import torch
from conftest import QUICK, codes, finding
from torch import nn

from converter_tests import check

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")


class Step(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x, state):
        return self.call(x, state)


def checked(call, state):
    inputs = torch.linspace(0, 1, 16)[None], state
    return check(Step(call), inputs, target=QUICK, probes=False, feedback={"output": "state"})


def test_a_file_that_raises_on_its_own_state_is_an_error(before_checks):
    @before_checks
    def raise_from_now_on(evidence):
        evidence.runner = replace(evidence.runner, run=lambda arrays: 1 / 0)

    result = checked(torch.add, torch.zeros(1, 16))
    assert (result.status, result.stage, finding(result, "fails-on-own-state")["step"]) == ("error", "run", 1)


def test_drift_that_rounding_gives_pytorch_too_is_no_fault(before_checks):
    @before_checks
    def round_otherwise(evidence):
        run = evidence.runner.run
        evidence.runner = replace(evidence.runner, run=lambda arrays: [one * 1.0000002 for one in run(arrays)])

    result = checked(lambda x, state: (x + 4 * state).sin(), torch.zeros(1, 16))
    assert (result.status, "drift-unstable" in codes(result)) == ("pass", True)


def until_full(x, state):
    if state.min() > 104.5:
        raise IndexError("the cache is full")
    return state + 1 + x.sin() / 20


def test_the_steps_end_where_pytorch_fails():
    result = checked(until_full, torch.full((1, 16), 100.0))
    assert (finding(result, "few-steps")["count"], len(result.drift)) == (5, 5)
