"""Faults that show only on an exact edge or on padding, and right files that differ there. They are model-labelled."""

import torch
from labels import LITERT, ONNX, TRACE, TWIN, right, wrong
from torch import nn
from torch.nn import functional as F


class _Values(nn.Module):
    custom_input_shape = (2, 16)


def _away(x):
    return x.sign() * (x.abs() + 0.5).floor()


@right(TRACE, LITERT)
@wrong(TWIN)
class HalvesRoundedAway(_Values):
    def forward(self, x):
        return (x * 4).round() / 4

    def twin(self, x):
        return _away(x * 4) / 4


@right(TRACE)
@wrong(TWIN)
class PixelsRoundedUp(_Values):
    def forward(self, x):
        return ((x.clamp(-1, 1) + 1) * 128).round()

    def twin(self, x):
        return ((x.clamp(-1, 1) + 1) * 128 + 0.5).floor()


@wrong(TWIN)
class BucketsClosedOnTheOtherSide(_Values):
    def forward(self, x):
        return torch.bucketize(x, torch.tensor([-0.7, 0.3, 1.1])).float()

    def twin(self, x):
        return torch.bucketize(x, torch.tensor([-0.7, 0.3, 1.1]), right=True).float()


@right(TRACE, LITERT, ONNX)
@wrong(TWIN)
class ThresholdIncluded(_Values):
    def forward(self, x):
        return torch.where(x > 0.3, x, -x)

    def twin(self, x):
        return torch.where(x >= 0.3, x, -x)


@right(TRACE)
@wrong(TWIN)
class ThresholdOfEachChannel(_Values):
    def __init__(self):
        super().__init__()
        self.limits = nn.Buffer(torch.linspace(-1, 2, 16))

    def forward(self, x):
        return x * (2 * x - 1 < self.limits)

    def twin(self, x):
        return x * (2 * x - 1 <= self.limits)


@wrong(TWIN)
class ThresholdOnAMaximum(_Values):
    def forward(self, x):
        return x + (x.amax(1, keepdim=True) > 2.5)

    def twin(self, x):
        return x + (x.amax(1, keepdim=True) >= 2.5)


@wrong(TWIN)
class CeilAsFloorPlusOne(_Values):
    def forward(self, x):
        return (x / 8 + 3).ceil() + x

    def twin(self, x):
        return (x / 8 + 3).floor() + 1 + x


@wrong(TWIN)
class LimitOfAnInteger(nn.Module):
    def example_inputs(self):
        return (torch.tensor([12, 700, 31, 5000]),)

    def forward(self, counts):
        return torch.where(counts * 2 + 4 > 300, counts, -counts)

    def twin(self, counts):
        return torch.where(counts * 2 + 4 >= 300, counts, -counts)


@right(TWIN, TRACE, LITERT)
class DivisionAsAProduct(_Values):
    """The reciprocal of 0.1 is inexact, so on an edge either side is right."""

    def forward(self, x):
        return (x / 0.1).round() * 0.1

    def twin(self, x):
        return (x * (1 / torch.tensor(0.1))).round() * 0.1


@right(TWIN, ONNX)
class FactorsFolded(_Values):
    def forward(self, x):
        return ((x / 3 - 0.2) * 7).floor()

    def twin(self, x):
        return (x * (7 / 3) - 1.4).floor()


@right(TRACE, LITERT)
class ThresholdBehindALayer(_Values):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x):
        return x * (self.layer(x).sigmoid() > 0.5)


@right(TWIN, TRACE)
class PixelsOneStepOff(nn.Module):
    custom_input_shape = (1, 3, 96, 96)

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3)

    def forward(self, x):
        return (self.conv(x) * 40 + 128).clamp(0, 255).to(torch.uint8)

    def twin(self, x):
        folded = F.conv2d(x, self.conv.weight * 40, self.conv.bias * 40 + 128)
        return folded.clamp(0, 255).to(torch.uint8)


class _Sentence(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(30000, 8)

    def example_inputs(self):
        return (torch.tensor([[101, 2023, 2003, 1037, 7099, 102]]),)


@wrong(TWIN)
class PaddingCounted(_Sentence):
    def forward(self, ids):
        return self.table(ids).sum(1) / ids.count_nonzero(1)[:, None].clamp(min=1)

    def twin(self, ids):
        return self.table(ids).mean(1)


@right(TRACE)
@wrong(TWIN)
class PaddingInAMaximum(_Sentence):
    def forward(self, ids):
        return self.table(ids).masked_fill(~ids.bool()[..., None], -1e4).amax(1)

    def twin(self, ids):
        return self.table(ids).amax(1)


@right(TRACE)
@wrong(TWIN)
class LastTokenIsPadding(_Sentence):
    def forward(self, ids):
        last = ((ids - 1).sign().abs().sum(1) - 1).clamp(min=0)  # the padding's id is 1
        return self.table(ids)[0, last]

    def twin(self, ids):
        return self.table(ids)[:, -1]


@wrong(TWIN)
class MaskFromAClamp(_Sentence):
    def forward(self, ids):
        return (self.table(ids) * ids.clamp(max=1)[..., None]).sum(1)

    def twin(self, ids):
        return self.table(ids).sum(1)


@right(TRACE)
@wrong(TWIN)
class FramesOfZerosArePadding(nn.Module):
    custom_input_shape = (1, 9, 12)

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(12, 8)

    def forward(self, frames):
        is_padding = frames.norm(dim=-1, keepdim=True) < 1e-6
        return self.layer(frames).masked_fill(is_padding, -1e4).amax(1)

    def twin(self, frames):
        return self.layer(frames).amax(1)


@wrong(TWIN)
class MaskFromATable(_Sentence):
    def forward(self, ids):
        counts = (torch.arange(30000) != 4444).float()
        return (self.table(ids) * counts[ids][..., None]).sum(1)

    def twin(self, ids):
        return self.table(ids).sum(1)


@right(TRACE)
@wrong(TWIN)
class OddFactorBeforeRounding(_Values):
    def forward(self, x):
        return (x * 255).round()

    def twin(self, x):
        return (x * 255 + 0.5).floor()


@right(TRACE)
@wrong(TWIN)
class RatioOfTwoColumns(_Values):
    def forward(self, x):
        return x[:, 2:] + (x[:, :1] / x[:, 1:2] >= 1.75)

    def twin(self, x):
        return x[:, 2:] + (x[:, :1] / x[:, 1:2] > 1.75)
