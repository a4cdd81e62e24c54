"""Fits an image to a model's input, and says where its points land there."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageOps

from ..core.errors import UsageError
from ..core.model_settings import Recipe, Resize
from ..sources.built import Hints

Size = tuple[int, int]  # width and height
_GREY = 114  # of a letterbox's bars, as in YOLO's training


@dataclass(frozen=True)
class Frame:
    source: Size
    size: Size
    resize: Resize

    @property
    def _scaled(self) -> np.ndarray:
        """The width and height that the whole image gets."""
        factors = np.divide(self.size, self.source)
        if self.resize is Resize.STRETCH:
            return np.array(self.size)
        if self.resize is Resize.CROP:
            return np.multiply(self.source, factors.max())
        return np.multiply(self.source, factors.min()).round().clip(1)

    @property
    def _corner(self) -> np.ndarray:
        corner = (self.size - self._scaled) / 2
        return corner if self.resize is Resize.CROP else np.floor(corner)

    def place(self, points: np.ndarray) -> np.ndarray:
        """Map x and y, along the last axis, from the image's pixels to the input's."""
        return np.asarray(points * self._scaled / self.source + self._corner)

    def fit(
        self, image: Image.Image, how: Image.Resampling = Image.Resampling.BILINEAR, bars: int = _GREY
    ) -> Image.Image:
        if self.resize is Resize.CROP:
            return ImageOps.fit(image, self.size, how)
        width, height = map(int, self._scaled)
        left, top = map(int, self._corner)
        canvas = Image.new(image.mode, self.size, (bars,) * len(image.getbands()))
        canvas.paste(image.resize((width, height), how), (left, top))
        return canvas


def has_own_preprocessing(recipe: Recipe, hints: Hints) -> bool:
    is_overridden = recipe.image_size or recipe.mean or recipe.std or recipe.input_shape or recipe.resize
    return bool(hints.process or (hints.preprocess and not is_overridden))


def to_tensor(image: Image.Image, recipe: Recipe, hints: Hints, like: torch.Tensor | None) -> torch.Tensor:
    """`like` is an input that the model is known to take."""
    known = like is not None and like.ndim == 4 and like.shape[1] in (1, 3)
    shape = tuple(like.shape) if like is not None and known else None
    image = image.convert("L" if shape and shape[1] == 1 else "RGB")
    if hints.preprocess and has_own_preprocessing(recipe, hints):
        return hints.preprocess(image)[None]
    size = recipe.image_size or (shape[2:] if shape else None)
    if size is None:
        raise UsageError("the model does not say what size of image it takes: give --image-size or --input-shape")
    image = Frame(image.size, (size[1], size[0]), recipe.resize or Resize.CROP).fit(image)
    pixels = torch.from_numpy(np.array(image)).reshape(*size, -1).permute(2, 0, 1)[None].contiguous()
    if like is not None and like.dtype is torch.uint8:
        return pixels
    mean = recipe.mean or hints.mean or (0.0,)
    std = recipe.std or hints.std or (1.0,)
    if not {len(mean), len(std)} <= {1, pixels.shape[1]}:
        raise UsageError(f"--mean and --std take 1 or {pixels.shape[1]} numbers for this model's images")
    return (pixels / 255).sub_(torch.tensor(mean).view(-1, 1, 1)).div_(torch.tensor(std).view(-1, 1, 1))


def in_words(recipe: Recipe, hints: Hints, tensor: torch.Tensor) -> str:
    """Say how `to_tensor` made this tensor, for somebody who must do the same in an app."""
    colours = "grey" if tensor.shape[1] == 1 else "RGB"
    if has_own_preprocessing(recipe, hints):
        return f"{colours}, then the model's own {' '.join(repr(hints.preprocess).split())}"
    size = f"{tensor.shape[-1]} wide and {tensor.shape[-2]} high"
    fitted = {
        Resize.CROP: f"scaled to cover {size}, and cropped in the centre",
        Resize.STRETCH: f"stretched to {size}",
        Resize.LETTERBOX: f"scaled to fit within {size}, and centred between bars of the value {_GREY}",
    }
    steps = [colours, f"{fitted[recipe.resize or Resize.CROP]} (bilinear, with antialiasing)"]
    if tensor.dtype is torch.uint8:
        return "; ".join([*steps, "left as values from 0 to 255"])
    steps.append("divided by 255")
    for words, numbers in (("minus", recipe.mean or hints.mean), ("divided by", recipe.std or hints.std)):
        steps += [f"{words} {', '.join(map(str, numbers))}"] if numbers else []
    return "; ".join(steps)
