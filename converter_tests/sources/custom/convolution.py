"""Convolutions in one to three dimensions, forwards and transposed."""

import torch.nn.functional as F
from torch import Tensor, nn

from ._noise import noise


class GroupedConv(nn.Sequential):
    """More than one group, but not depthwise."""

    custom_input_shape = (1, 12, 5, 7)

    def __init__(self) -> None:
        super().__init__(nn.Conv2d(12, 6, 3, padding=1, groups=3))


class DepthwiseMultiplier(nn.Sequential):
    """Two filters a channel."""

    custom_input_shape = (1, 3, 9, 11)

    def __init__(self) -> None:
        super().__init__(nn.Conv2d(3, 6, 3, groups=3))


class DilatedConv(nn.Sequential):
    """Kernel, dilation and padding all differ by axis."""

    custom_input_shape = (1, 3, 9, 11)

    def __init__(self) -> None:
        super().__init__(nn.Conv2d(3, 4, (3, 2), dilation=(2, 3), padding=(2, 1)))


class StridedConvEvenInput(nn.Sequential):
    """PyTorch pads both sides where SAME pads one."""

    custom_input_shape = (1, 3, 8, 10)

    def __init__(self) -> None:
        super().__init__(nn.Conv2d(3, 4, 3, stride=2, padding=1))


class SameConvEvenKernel(nn.Sequential):
    """The padding is lopsided."""

    custom_input_shape = (1, 3, 9, 11)

    def __init__(self) -> None:
        super().__init__(nn.Conv2d(3, 4, 4, padding="same"))


class CubeConv(nn.Sequential):
    """Channels, height and width are equal, so shapes say nothing about layout."""

    custom_input_shape = (1, 6, 6, 6)

    def __init__(self) -> None:
        super().__init__(nn.Conv2d(6, 6, 3, padding=1))


class PaddedDeconv(nn.Sequential):
    """Stride with padding and output padding."""

    custom_input_shape = (1, 2, 5, 6)

    def __init__(self) -> None:
        super().__init__(nn.ConvTranspose2d(2, 4, 3, stride=(3, 2), padding=1, output_padding=(0, 1)))


class DepthwiseDeconv(nn.Sequential):
    """A transposed convolution with one group a channel."""

    custom_input_shape = (1, 4, 3, 5)

    def __init__(self) -> None:
        super().__init__(nn.ConvTranspose2d(4, 4, 2, stride=2, groups=4))


class DecoderDeconv(nn.Sequential):
    """The usual doubling block, with a norm to fold in."""

    custom_input_shape = (1, 3, 9, 11)

    def __init__(self) -> None:
        super().__init__(nn.ConvTranspose2d(3, 5, 4, stride=2, padding=1), nn.BatchNorm2d(5), nn.ReLU())


class Audio1d(nn.Sequential):
    """A one-dimensional stack."""

    custom_input_shape = (1, 4, 37)

    def __init__(self) -> None:
        super().__init__(nn.Conv1d(4, 6, 5, stride=2, padding=2), nn.BatchNorm1d(6), nn.ReLU(), nn.MaxPool1d(2))


class Volume3d(nn.Sequential):
    """A three-dimensional convolution."""

    custom_input_shape = (1, 2, 5, 6, 7)

    def __init__(self) -> None:
        super().__init__(nn.Conv3d(2, 3, (2, 3, 3), stride=(1, 2, 1), padding=(0, 1, 1)))


class Pool3d(nn.Sequential):
    """A three-dimensional pool."""

    custom_input_shape = (1, 2, 4, 6, 8)

    def __init__(self) -> None:
        super().__init__(nn.MaxPool3d(2))


class TwinStridedKernels(nn.Module):
    """Two different non-contiguous kernels of one shape must stay distinct. Do not make them contiguous."""

    custom_input_shape = ((1, 5, 9), (1, 5, 9))

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Buffer(noise(8, 5, seed=1).t().unsqueeze(1))
        self.second = nn.Buffer(noise(8, 5, seed=2).t().unsqueeze(1))

    def forward(self, u: Tensor, v: Tensor) -> Tensor:
        return F.conv_transpose1d(u, self.first, stride=2) - F.conv_transpose1d(v, self.second, stride=2)


class NormBeforePaddedConv(nn.Sequential):
    """The norm cannot be folded into the convolution, since the padding does not get its bias."""

    custom_input_shape = (1, 3, 9)

    def __init__(self) -> None:
        super().__init__(nn.BatchNorm1d(3), nn.Conv1d(3, 4, 3, padding=1))
