import numpy as np
import pytest

from converter_tests.compare import float16
from converter_tests.compare.float16 import RangeFault
from converter_tests.core.trace import Operator, Trace


def traces(ops, wide, narrow):
    """A chain of operators, each of which computes one number."""
    operators = [Operator(f"layer{i}", op, (i - 1,), (i,)) for i, op in enumerate(ops)]
    return (Trace(operators, {i: np.float32([v]) for i, v in enumerate(side)}, set()) for side in (wide, narrow))


@pytest.mark.parametrize(
    ("ops", "wide", "narrow", "loss"),
    [
        (["MUL", "ADD", "RSQRT", "MUL"], [1e6, 1e6, 1e-3, 1], [np.inf, np.inf, 0, 0], RangeFault.RESULT),
        (["MUL", "ADD", "RSQRT", "MUL"], [1e-9, 1e-9, 3e4, 1], [0, 0, np.inf, np.inf], RangeFault.UNDERFLOW),
        (["CONV_2D", "ADD"], [3e4, 3e4], [np.inf, np.inf], RangeFault.INSIDE),
        # A mask overflows without harm, also when something else goes wrong later.
        (["ADD", "SOFTMAX", "GREATER", "MUL"], [-1e9, 0.5, 1, 2], [-np.inf, 0.5, 0, 0], None),
        # A tensor that was fused away holds anything.
        (["MUL", "PAD", "CONV_2D"], [1e6, 3, 1], [np.inf, np.inf, 1], None),
    ],
)
def test_only_an_overflow_that_does_harm_is_named(ops, wide, narrow, loss):
    wide, narrow = traces(ops, wide, narrow)
    found = float16.first_loss(wide, narrow, float16.wrong_layers(wide, narrow))
    assert (found and (found.loss, found.operator.module)) == (loss and (loss, "layer0"))
