"""Pooling, padding and resizing."""

import torch.nn.functional as F
from torch import Tensor, nn

from ._noise import noise


class AvgPoolOverhang(nn.Module):
    """The last window reaches past the padding; only the edge cells go wrong."""

    def forward(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=True)

    def example_inputs(self) -> tuple[Tensor, ...]:
        return (noise(1, 2, 6, 8) + 3.0,)


class AvgPoolWithoutPadCount(nn.Sequential):
    """Edge cells divide by fewer values."""

    custom_input_shape = (1, 3, 9, 11)

    def __init__(self) -> None:
        super().__init__(nn.AvgPool2d(3, 2, 1, count_include_pad=False))


class AvgPoolDivisor(nn.Sequential):
    """A divisor other than the window's size."""

    custom_input_shape = (1, 3, 9, 11)

    def __init__(self) -> None:
        super().__init__(nn.AvgPool2d(2, divisor_override=3))


class MaxPoolNegative(nn.Module):
    """All values are negative, so padding with zeros would win."""

    custom_input_shape = (1, 3, 9, 11)

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(-1 - x.abs(), 3, 2, 1)


class MaxPoolCeil(nn.Sequential):
    """A partial last window."""

    custom_input_shape = (1, 3, 9, 11)

    def __init__(self) -> None:
        super().__init__(nn.MaxPool2d(2, ceil_mode=True))


class MaxPoolDilated(nn.Sequential):
    """A window with gaps."""

    custom_input_shape = (1, 3, 9, 11)

    def __init__(self) -> None:
        super().__init__(nn.MaxPool2d(2, stride=1, dilation=(2, 3)))


class AdaptivePoolUneven(nn.Sequential):
    """The output size does not divide the input's, so windows overlap."""

    custom_input_shape = (1, 3, 9, 11)

    def __init__(self) -> None:
        super().__init__(nn.AdaptiveAvgPool2d((4, 3)))


class WrapAroundPad(nn.Module):
    """Four different widths, so that a swap of sides or axes shows."""

    custom_input_shape = (1, 2, 5, 7)

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x, (3, 1, 2, 4), mode="circular")


class ReflectPad(nn.Sequential):
    """Mirrors without repeating the edge."""

    custom_input_shape = (1, 3, 9, 11)

    def __init__(self) -> None:
        super().__init__(nn.ReflectionPad2d((3, 1, 2, 4)))


class ReplicatePad(nn.Sequential):
    """Repeats the edge."""

    custom_input_shape = (1, 3, 9, 11)

    def __init__(self) -> None:
        super().__init__(nn.ReplicationPad2d((3, 1, 2, 4)))


class ConstantPadAndCrop(nn.Module):
    """A fill other than zero, a negative width, and padded channels."""

    custom_input_shape = (1, 3, 9, 11)

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x, (2, -1, 0, 3, 1, 0), value=0.7)


class BilinearHalfPixel(nn.Sequential):
    """A ratio that is not whole, sampled at pixel centres."""

    custom_input_shape = (1, 3, 9, 11)

    def __init__(self) -> None:
        super().__init__(nn.Upsample((14, 17), mode="bilinear"))


class BilinearAlignCorners(nn.Sequential):
    """The other sampling convention."""

    custom_input_shape = (1, 3, 9, 11)

    def __init__(self) -> None:
        super().__init__(nn.Upsample((14, 17), mode="bilinear", align_corners=True))


class NearestUneven(nn.Sequential):
    """Up on one axis and down on the other, where floor and round differ."""

    custom_input_shape = (1, 3, 9, 11)

    def __init__(self) -> None:
        super().__init__(nn.Upsample((13, 7), mode="nearest"))


class BicubicResize(nn.Sequential):
    """Frameworks disagree on the cubic's coefficient."""

    custom_input_shape = (1, 3, 9, 11)

    def __init__(self) -> None:
        super().__init__(nn.Upsample(scale_factor=2, mode="bicubic"))


class PixelShuffleOrder(nn.Sequential):
    """PyTorch orders the channels of a block unlike depth-to-space."""

    custom_input_shape = (1, 12, 3, 5)

    def __init__(self) -> None:
        super().__init__(nn.PixelShuffle(2))


class GridSample(nn.Module):
    """Some points fall outside the image."""

    custom_input_shape = ((1, 2, 5, 7), (1, 4, 3, 2))

    def forward(self, x: Tensor, grid: Tensor) -> Tensor:
        return F.grid_sample(x, grid, align_corners=False)


class MaxPoolCeilExactFit(nn.Sequential):
    """The windows end at the last row, so ceil_mode must add none."""

    custom_input_shape = (1, 3, 5, 8)

    def __init__(self) -> None:
        super().__init__(nn.MaxPool2d(3, 2, ceil_mode=True))


class MaxPoolEvenPadded(nn.Sequential):
    """An even window with padding makes the output larger than the input, which "same" padding does not."""

    custom_input_shape = (1, 3, 5, 7)

    def __init__(self) -> None:
        super().__init__(nn.MaxPool2d(2, 1, 1))


class MaxPoolIndices(nn.Sequential):
    """Where each maximum lay, as SegNet's decoder needs."""

    custom_input_shape = (1, 3, 6, 10)

    def __init__(self) -> None:
        super().__init__(nn.MaxPool2d(2, return_indices=True))


class BilinearScaleFactor(nn.Sequential):
    """The places come from the factor itself, not from the rounded size."""

    custom_input_shape = (1, 3, 5, 7)

    def __init__(self) -> None:
        super().__init__(nn.Upsample(scale_factor=1.7, mode="bilinear"))
