"""Two real litert-torch faults, each inside a larger network.

Try: converter-tests explain examples/buried.py:Decoder
"""

from __future__ import annotations

import torch
from torch import Tensor, nn


def _block(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())


class Decoder(nn.Module):
    """A transposed convolution with both padding and output padding does not convert."""

    custom_input_shape = (1, 3, 10, 12)

    def __init__(self) -> None:
        super().__init__()
        self.stem = _block(3, 8)
        up = nn.ConvTranspose2d(2, 4, 3, stride=(3, 2), padding=1, output_padding=(0, 1))
        self.body = nn.Sequential(_block(8, 8), _block(8, 2), nn.Sequential(nn.Tanh(), up, nn.ReLU()), _block(4, 4))
        self.head = nn.Conv2d(4, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(self.stem(x)))


class _Tables(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        for i in range(6):
            self.register_buffer(f"table{i}", torch.randn(12, 7).t())

    def forward(self, x: Tensor) -> Tensor:
        for i in range(6):
            x = torch.tanh(x * getattr(self, f"table{i}") + 0.5)
        return x


class Modulated(nn.Module):
    """Constants that are transposed views get mixed up with one another, on some conversions."""

    custom_input_shape = (1, 3, 7, 12)

    def __init__(self) -> None:
        super().__init__()
        self.stem = _block(3, 8)
        self.body = nn.Sequential(_block(8, 8), nn.Sequential(nn.Conv2d(8, 4, 1), _Tables()), _block(4, 4))
        self.head = nn.Conv2d(4, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(self.stem(x)))
