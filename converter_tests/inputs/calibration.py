"""The inputs that a quantizer observes, to choose its ranges."""

from collections.abc import Sequence
from pathlib import Path

from ..core.errors import UsageError
from ..core.files import shown
from ..core.finding import Finding, FindingKind, Severity
from ..core.sample import Sample, SampleKind
from ..model.flat import positional_names, tensors_in
from .feed import Feed
from .samples import CALIBRATION

_GENERATED = 16

CALIBRATED_ON_INPUTS = FindingKind(
    "calibrated-on-inputs", Severity.NOTE, "{count} inputs were also calibrated on, which flatters the figures"
)


def read_calibration(feed: Feed, paths: Sequence[Path], first: Sample) -> tuple[list[Sample], list[Finding]]:
    """Return the user's data, which must have the shapes of the first sample."""
    flat = feed.flat
    samples: list[Sample] = []
    files = set()
    for file, _, (args, kwargs) in feed.reader.read(paths, "--calibration"):
        named = {**dict(zip(positional_names(flat.model), args, strict=False)), **kwargs}
        by_name = named.keys() == set(flat.input_names)
        inputs = tuple(named[name] for name in flat.input_names) if by_name else tensors_in((args, kwargs))
        if [tensor.shape for tensor in inputs] != [tensor.shape for tensor in first.inputs]:
            raise UsageError(f"the calibration data in {shown(file)} does not have the shapes of the model's inputs")
        samples.append(Sample(f"calibration-{len(samples)}", SampleKind.CALIBRATION, shown(file), inputs))
        files.add(file)
    shared = files.intersection(feed.files)
    return samples, [CALIBRATED_ON_INPUTS(count=len(shared))] if shared else []


def generate_calibration(feed: Feed) -> list[Sample]:
    seeds = range(CALIBRATION, CALIBRATION + _GENERATED)
    words = f"generated, seeds {seeds[0]} to {seeds[-1]}"
    return [Sample(f"calibration-{seed}", SampleKind.CALIBRATION, words, feed.draw(seed)) for seed in seeds]
