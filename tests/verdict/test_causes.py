"""What is said of a file in reduced precision. The runtime's part is faked, since no CPU shows most of these."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import QUICK, codes, finding
from torch import nn

from converter_tests import check
from converter_tests.core.artifact import Arithmetic
from converter_tests.core.trace import Operator, Trace
from converter_tests.targets.toolchain import Toolchain

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")


def checked(precision, calls=8, probes=False):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(32, 32), nn.Tanh()), [(torch.randn(2, 32),) for _ in range(calls)]
    return check(model, inputs, target=f"{QUICK},precision={precision}", probes=probes, weights="conditioned")


def negated(file):
    return replace(file, outputs=[outputs and [-one for one in outputs] for outputs in file.outputs])


def one_layer(op, wide, narrow):
    """Return a stand-in for `Evidence.traces`: a layer that gives these results in float32 and in float16."""
    layer = Operator("layer", op, ("x",), ("y",))
    results = {False: wide, True: narrow}

    def traces(places, narrow=False, only=()):
        values = {"x": np.ones(100, np.float32), "y": np.float32([results[narrow]])}
        return [Trace([layer], values, constants=set()) for _ in places]

    return traces


@pytest.mark.parametrize(("op", "code", "value"), [("MEAN", "overflow-of-sum", 1e6), ("ADD", "overflow-inside", 1e4)])
def test_an_overflow_inside_a_layer_fails_though_its_result_would_fit(before_checks, op, code, value):
    @before_checks
    def overflow(evidence):
        inside = one_layer(op, 1e4, np.inf)
        # Only an input on which some value is out of range is looked at in float16.
        evidence.traces = lambda *given, **how: [
            replace(trace, values={**trace.values, "loud": np.float32([1e5])}) for trace in inside(*given, **how)
        ]

    result = checked("fp16")
    assert (result.status, finding(result, code)["value"]) == ("mismatch", value)
    assert "right-in-float32" in codes(result)


@pytest.mark.parametrize(("narrow", "code"), [(2, "first-wrong-layer"), (1, "no-wrong-layer")])
def test_without_an_overflow_the_first_wrong_layer_is_sought(before_checks, narrow, code):
    @before_checks
    def go_wrong(evidence):
        evidence.file, evidence.traces = negated(evidence.file), one_layer("ADD", 1, narrow)

    result = checked("fp16")
    assert (result.status, {"right-in-float32", code} <= set(codes(result))) == ("mismatch", True)


def test_a_pass_in_float16_says_how_near_it_came_to_an_overflow_and_what_was_not_watched(before_checks):
    @before_checks
    def come_near(evidence):
        evidence.traces = one_layer("ADD", 3e4, 3e4)

    result = checked("fp16", calls=65, probes=True)
    assert (result.status, finding(result, "near-overflow")["value"]) == ("pass", 3e4)
    assert (finding(result, "overflows-unwatched")["count"], "probes-in-float32" in codes(result)) == (64, True)


@pytest.mark.parametrize(("narrow", "status"), [(np.float16(0.1), "pass"), (0.1, "blind")])
def test_a_layer_whose_result_is_not_rounded_ran_in_float32(before_checks, monkeypatch, narrow, status):
    @before_checks
    def compute_in_float16(evidence):
        monkeypatch.setattr(Toolchain, "arithmetic", Arithmetic.FLOAT16)
        evidence.traces = one_layer("ADD", 0.1, narrow)

    result = checked("fp16")
    wanted = {"partly-float32", "no-float16"} if status == "blind" else set()
    assert (result.status, {"partly-float32", "no-float16"} & set(codes(result))) == (status, wanted)


@pytest.mark.parametrize(("wrong", "code"), [("on_cpu", "misses-budget-on-cpu"), ("file", "meets-budget-on-cpu")])
def test_a_quantized_file_is_held_to_its_budget_on_the_cpu_too(before_checks, wrong, code):
    @before_checks
    def also_run_on_the_cpu(evidence):
        evidence.on_cpu = evidence.file
        setattr(evidence, wrong, negated(evidence.file))

    result = checked("int8")
    assert (result.status, [one for one in codes(result) if one.endswith("on-cpu")]) == ("mismatch", [code])


def test_ranges_that_were_averaged_are_named_as_a_cause(before_checks):
    @before_checks
    def calibrate_by_average(evidence):
        tools = evidence.file.tools
        tools = replace(tools, options={**tools.options, "calibrator": "average"})
        evidence.file = replace(negated(evidence.file), tools=tools)

    assert "averaged-ranges" in codes(checked("int8"))
