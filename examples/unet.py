"""An ordinary U-Net that litert-torch converts without complaint, and gets wrong."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class UNet(nn.Module):
    custom_input_shape = (1, 3, 45, 60)

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.down = nn.Conv2d(8, 16, 3, stride=2, padding=1)
        self.head = nn.Conv2d(24, 2, 3, padding=1)

    def forward(self, image: Tensor) -> Tensor:
        skip = self.stem(image).relu()
        up = F.interpolate(self.down(skip).relu(), size=skip.shape[2:])
        return self.head(torch.cat([skip, up], 1))
