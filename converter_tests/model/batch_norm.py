"""How far some inputs lie from the statistics that a model's first batch norm stored in training.

Only the first is asked. It sees the inputs almost as they are, so it tells how they were prepared, while later ones
tell what they show. The model is stopped there, so a call costs about one convolution.
"""

import contextlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..core.recording import Operation, StopRecording, intercept
from .flat import Flat, Tensors

_WEIGHTED = ("convolution", "_convolution", "addmm", "mm", "bmm")
_DEEPEST = 3  # weighted layers before a batch norm that still counts as seeing the inputs
_FEWEST_VALUES = 64  # of a channel, for its variance to mean something
_UNSETTLED = 0.1  # of the stored variance, that may be left of the 1 with which training began


@dataclass(frozen=True)
class Shift:
    offset: float  # of the channels' means, in stored standard deviations, as a root mean square
    spread: float  # the median channel's standard deviation, over the stored one

    @property
    def size(self) -> float:
        """0 is the training data. 1 is a mean that is off by a standard deviation, or a spread that is off by e."""
        return math.hypot(self.offset, math.log(self.spread))


def _first_norm(flat: Flat, call: Tensors) -> Mapping[str, Any]:
    """Return the batch norm's arguments, or none if the call does not get there.

    Operators show a batch norm in a saved program too, which has no modules to hook.
    """
    arguments: dict[str, Any] = {}
    layers = 0

    def handle(operation: Operation) -> Any:
        nonlocal layers
        layers += operation.name in _WEIGHTED
        if layers > _DEEPEST:
            raise StopRecording
        if "batch_norm" in operation.name:
            arguments.update(operation.arguments)
            raise StopRecording
        return operation.run()

    # TorchScript gives StopRecording another type, and a model may refuse values that are only being tried.
    with contextlib.suppress(StopRecording, Exception):
        flat.call(call, mode=lambda: intercept(handle))
    return arguments


def measure_shift(flat: Flat, calls: Iterable[Tensors]) -> Shift | None:
    """Return None where the model has no statistics to go by, or these calls give none."""
    means, variances, count = [], [], 0
    with flat.called():
        for call in calls:
            norm = _first_norm(flat, call)
            if not _has_learned(flat, norm):
                return None
            values = norm["input"].transpose(0, 1).flatten(1).float()
            means.append(values.mean(1))
            variances.append((values - means[-1][:, None]).square_().mean(1))
            count += values.shape[1]
    if count < _FEWEST_VALUES:
        return None
    mean = torch.stack(means).mean(0)
    variance = torch.stack(variances).mean(0) + torch.stack(means).var(0, correction=0)
    stored = norm["running_var"].float()
    alive = stored > 1e-3 * stored.mean()  # weight decay leaves some channels with nothing but rounding
    offset = ((mean - norm["running_mean"]).square() / stored)[alive].mean().sqrt()
    spread = (variance / stored)[alive].median().sqrt().clamp(min=1e-6)
    shift = Shift(float(offset), float(spread))
    return shift if math.isfinite(shift.size) else None


def _has_learned(flat: Flat, norm: Mapping[str, Any]) -> bool:
    """Whether the batch norm uses stored statistics, and those have left their initial values behind."""
    variance = norm.get("running_var")
    if variance is None or norm.get("training") or not norm["running_mean"].any():
        return False
    module = next((one for one in flat.modules() if getattr(one, "running_var", None) is variance), None)
    steps = int(getattr(module, "num_batches_tracked", None) or 0)  # older checkpoints did not count them
    momentum = getattr(module, "momentum", None)
    left = (1 - momentum) ** steps if steps and momentum else 0.0
    # A variance under what would be left shows that training had another momentum.
    return not _UNSETTLED * float(variance.median()) < left <= 1.001 * float(variance.min())
