"""What the runtime did with the file that an app's developer should know, or that a pass leaves open."""

from ..core.artifact import NHWC
from ..core.finding import FindingKind, Severity
from .evidence import Evidence, Observations

NOT_ON_GPU = FindingKind("not-on-gpu", Severity.BLIND, "this shows nothing about a GPU: all of the file ran on the CPU")
PARTLY_ON_CPU = FindingKind(
    "partly-on-cpu", Severity.UNCHECKED, "the GPU for {count} of {total} operators, which ran on the CPU in float32"
)


def check_gpu_share(evidence: Evidence) -> Observations:
    """How much of the file the GPU ran. What it refuses falls back to the CPU, where the GPU is not being tested."""
    gpu = evidence.runner.gpu
    if gpu is None:
        return
    if not gpu.on_gpu:
        yield NOT_ON_GPU()
    elif gpu.on_gpu < gpu.operators:
        yield PARTLY_ON_CPU(count=gpu.operators - gpu.on_gpu, total=gpu.operators)


CHANNELS_LAST = FindingKind("channels-last", Severity.NOTE, "the file has channels last in {tensors}")
MEMORY_ORDER = FindingKind(
    "memory-order",
    Severity.NOTE,
    "the app must {verb} {subject} with its axes in the order {order} in memory{words}, although its shape is {shape}",
)


def note_layouts(evidence: Evidence) -> Observations:
    """Names the tensors that the file holds in a way that few apps expect."""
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


# Names the inputs whose shape is dynamic in the file, but which were run only at the largest size that it takes.

ONLY_LARGEST_SIZE = FindingKind(
    "only-largest-size",
    Severity.UNCHECKED,
    "smaller sizes of {inputs}, since the file does not say which axes vary. Give a smaller input to show them",
)


def note_untried_sizes(evidence: Evidence) -> Observations:
    varied = {evidence.subject.input_names[place] for place in evidence.subject.dynamic_axes}
    inputs = [one.model_name for one in evidence.runner.inputs if one.is_bounded and one.model_name not in varied]
    if inputs:
        yield ONLY_LARGEST_SIZE(inputs=inputs)


PROBES_NOT_HELD = FindingKind(
    "probes-not-held", Severity.UNCHECKED, "probes whose values the file's input type cannot hold: {inputs:;}"
)


def note_unheld_probes(evidence: Evidence) -> Observations:
    """Names the probes that a file was not given, since its input has a narrower type than the model's."""
    if evidence.has_fault:
        return
    ran = zip(evidence.subject.samples, (evidence.strict or evidence.file).outputs, strict=False)
    skipped = [sample.label for sample, outputs in ran if outputs is None]
    if skipped:
        yield PROBES_NOT_HELD(inputs=skipped)
