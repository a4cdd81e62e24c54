"""A second look at an image, from which PyTorch makes labels for the first.

PyTorch's answer on the image itself is no stand-in for a label, since PyTorch could never be wrong by it. Its answer on
a slightly smaller copy differs about as the truth does. That keeps left and right, and the whole image.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from .metric import Answer

_SCALE = 0.9


@dataclass(frozen=True)
class View:
    outputs: Sequence[np.ndarray]  # PyTorch's
    scale: np.ndarray  # the share of the input's width and height that the copy covers, from its top left corner


def resized(images: np.ndarray, height: int, width: int, mode: str = "bilinear") -> np.ndarray:
    tensor = torch.tensor(images, dtype=torch.float32)
    return F.interpolate(tensor, (height, width), mode=mode).numpy()


def smaller_view(answer: Answer) -> View | None:
    image = answer.image
    if image is None:
        return None
    width, height = (round(_SCALE * side) for side in answer.size)
    margins = (0, 0), (0, 0), (0, image.shape[2] - height), (0, image.shape[3] - width)
    outputs = answer.with_input(image, np.pad(resized(image, height, width), margins, "edge"))
    return None if outputs is None else View(outputs, np.divide((width, height), answer.size))
