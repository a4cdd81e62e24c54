"""PyTorch's operators. `ops/NAME` is a test of several samples, and `ops/NAME(7)` is sample 7 as a plain model."""

from ...core.case import ModelRef
from ...core.errors import UsageError
from ...core.syntax import parse_arguments
from .. import Listed, Listing
from ..built import Built, Hints
from . import calls, sampling
from .calls import LeftOut, OneCall, OperatorCall


def list_models(location: str) -> Listing:
    return Listing(tuple(map(Listed, calls.names())))


def call_named(model: ModelRef) -> OperatorCall:
    (args, kwargs) = parse_arguments(model.arguments)
    count = sampling.count(model.attribute)
    if kwargs or len(args) != 1 or type(args[0]) is not int or not 0 <= args[0] < count:
        raise UsageError(f"name one of the {count} samples by its number from 0, as in 'ops/{model.attribute}(0)'")
    try:
        return sampling.call_of(model.attribute, args[0])
    except LeftOut as reason:
        raise UsageError(f"{model.name} is left out, since it {reason}") from None


def load(model: ModelRef, seed: int, trained: bool) -> Built:
    call = call_named(model)
    return Built(OneCall(call), Hints(examples=[call.inputs, call.other_values or call.inputs], exact=True), str(call))
