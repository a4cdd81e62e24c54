"""Norms, activations and arithmetic."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._noise import noise


class TanhGelu(nn.Module):
    """Swapping in exact GELU errs by under 5e-4: atol=1e-3 would miss it."""

    def __init__(self) -> None:
        super().__init__()
        self.act = nn.GELU(approximate="tanh")

    def forward(self, x: Tensor) -> Tensor:
        return self.act(x)

    def example_inputs(self) -> tuple[Tensor, ...]:
        return (torch.linspace(-4.0, 4.0, 48).reshape(2, 24),)


class ExactGelu(nn.Module):
    """The same swap in the other direction."""

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(x)

    def example_inputs(self) -> tuple[Tensor, ...]:
        return (torch.linspace(-4.0, 4.0, 48).reshape(2, 24),)


class HardActivations(nn.Module):
    """The inputs reach both knees of each."""

    custom_input_shape = (2, 40)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        x = 4 * x
        return F.hardswish(x), F.hardsigmoid(x), F.relu6(x), F.hardtanh(x, -0.5, 2.0)


class ActivationParameters(nn.Module):
    """No parameter has its default."""

    custom_input_shape = (2, 40)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return F.leaky_relu(x, 0.3), F.elu(x, 0.6), F.softplus(x, beta=2.5)


class ChannelPrelu(nn.Sequential):
    """One slope a channel must follow the layout."""

    custom_input_shape = (1, 3, 9, 11)

    def __init__(self) -> None:
        super().__init__(nn.Conv2d(3, 5, 1), nn.PReLU(5))


class SoftmaxAxes(nn.Module):
    """Axes other than the last."""

    custom_input_shape = (1, 3, 9, 11)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return F.softmax(x, 1), F.log_softmax(x, 2)


class GroupNormAffine(nn.Sequential):
    """Statistics over groups of channels."""

    custom_input_shape = (2, 6, 5, 7)

    def __init__(self) -> None:
        super().__init__(nn.GroupNorm(3, 6))


class InstanceNormAffine(nn.Sequential):
    """Statistics for each image and channel."""

    custom_input_shape = (2, 3, 5, 7)

    def __init__(self) -> None:
        super().__init__(nn.InstanceNorm2d(3, affine=True))


class LayerNormWideEpsilon(nn.Sequential):
    """Two axes, and an epsilon large enough to matter."""

    custom_input_shape = (2, 3, 5, 7)

    def __init__(self) -> None:
        super().__init__(nn.LayerNorm([5, 7], eps=0.1))


class RmsNorm(nn.Sequential):
    """No mean is subtracted."""

    custom_input_shape = (2, 5, 12)

    def __init__(self) -> None:
        super().__init__(nn.RMSNorm(12, eps=1e-6))


class Moments(nn.Module):
    """Variance with and without Bessel's correction, and a unit vector."""

    custom_input_shape = (2, 5, 7)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.var(1), x.std(2, unbiased=False), F.normalize(x, dim=1)


class IntegerDivision(nn.Module):
    """Floor and truncation part ways on negative numbers."""

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        n = torch.floor(x * 9).to(torch.int32)
        return torch.div(n, 4, rounding_mode="floor"), torch.div(n, 4, rounding_mode="trunc"), n % 4

    def example_inputs(self) -> tuple[Tensor, ...]:
        return (noise(3, 9),)


class IntegerInputs(nn.Module):
    """Integers in, integers and booleans out."""

    def forward(self, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
        return a * b - 3, a > b

    def example_inputs(self) -> tuple[Tensor, ...]:
        return (torch.arange(-6, 6, dtype=torch.int32), torch.arange(9, -15, -2, dtype=torch.int32))


class RoundHalfToEven(nn.Module):
    """Half of the values lie exactly between two integers."""

    custom_input_shape = (3, 16)

    def forward(self, x: Tensor) -> Tensor:
        return torch.round(torch.floor(x * 6) / 2)


class StridedConstantChain(nn.Module):
    """A run of constants that are transposed views. Do not make them contiguous."""

    custom_input_shape = (1, 7, 12)

    def __init__(self) -> None:
        super().__init__()
        for i in range(6):
            self.register_buffer(f"table{i}", noise(12, 7, seed=10 + i).t())

    def forward(self, x: Tensor) -> Tensor:
        for i in range(6):
            x = torch.tanh(x * getattr(self, f"table{i}") + 0.5)
        return x
