"""Names the tensors that the file holds in a way that few apps expect."""

from ..core.artifact import NHWC
from ..core.finding import FindingKind, Severity
from .evidence import Evidence, Observations

CHANNELS_LAST = FindingKind("channels-last", Severity.NOTE, "the file has channels last in {tensors}")
MEMORY_ORDER = FindingKind(
    "memory-order",
    Severity.NOTE,
    "the app must {verb} {subject} with its axes in the order {order} in memory{words}, although its shape is {shape}",
)


def note_layouts(evidence: Evidence) -> Observations:
    runner = evidence.runner
    unusual = [one.name for one in (*runner.inputs, *runner.outputs) if one.layout == NHWC and len(one.shape) != 4]
    if unusual:
        yield CHANNELS_LAST(tensors=unusual)
    for verb, tensors in (("lay out", runner.inputs), ("read", runner.outputs)):
        for tensor in (one for one in tensors if one.memory_order):
            words = " (channels last)" if tensor.is_channels_last_in_memory else ""
            shape = "x".join(map(str, tensor.shape))
            yield MEMORY_ORDER(
                tensor.name, verb=verb, order=list(map(str, tensor.memory_order)), words=words, shape=shape
            )
