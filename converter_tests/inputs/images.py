"""Fits an image to a model's input, and says where its points land there."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from ..core.errors import UsageError
from ..core.model_settings import Channels, Recipe, Resize
from ..sources.built import Hints
from ..sources.media import read_pixels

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


@dataclass(frozen=True)
class Preparation:
    """How RGB pixels in [0, 1] become a model's values. The mean and std are in RGB order, whatever the channels'."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    channels: Channels = Channels.RGB

    @classmethod
    def of(cls, recipe: Recipe, hints: Hints) -> "Preparation":
        return cls(recipe.mean or hints.mean or cls.mean, recipe.std or hints.std or cls.std, recipe.channels)

    @property
    def flags(self) -> str:
        mean, std = (",".join(f"{number:g}" for number in numbers) for numbers in (self.mean, self.std))
        return f"--mean {mean} --std {std} --channels {self.channels}"

    def apply(self, pixels: torch.Tensor) -> torch.Tensor:
        """Bytes only get their order."""
        if pixels.is_floating_point():
            pixels = (pixels - _by_channel(self.mean)) / _by_channel(self.std)
        return self.ordered(pixels)

    def undo(self, values: torch.Tensor) -> torch.Tensor:
        values = self.ordered(values)
        return values * _by_channel(self.std) + _by_channel(self.mean) if values.is_floating_point() else values

    def ordered(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels.flip(1) if self.channels is Channels.BGR else pixels


def _by_channel(numbers: tuple[float, ...]) -> torch.Tensor:
    return torch.tensor(numbers).view(-1, 1, 1)


def read_input(file: Path, recipe: Recipe, hints: Hints, like: torch.Tensor | None) -> tuple[torch.Tensor, str]:
    """Return an image as the model takes it, and the steps in words, for somebody who must do the same in an app.

    `like` is an input that the model is known to take.
    """
    shape = tuple(like.shape) if like is not None and like.ndim == 4 and like.shape[1] in (1, 3) else None
    is_grey = shape is not None and shape[1] == 1
    pixels = read_pixels(file, is_grey)
    white = int(np.iinfo(pixels.dtype).max)
    preparation = Preparation.of(recipe, hints)
    is_bgr = recipe.channels is Channels.BGR and not is_grey
    if hints.preprocess and has_own_preprocessing(recipe, hints):
        if white == 255:
            image = Image.fromarray(pixels[..., 0] if is_grey else pixels)
            tensor, start = hints.preprocess(image), ""
        else:
            tensor = hints.preprocess(torch.from_numpy(pixels / np.float32(white)).permute(2, 0, 1))
            start = f", divided by {white}"
        own = " ".join(repr(hints.preprocess).split())
        words = f"{'grey' if is_grey else 'RGB'}{start}, then the model's own {own}{', then BGR' * is_bgr}"
        return preparation.ordered(tensor[None]).contiguous(), words

    size = recipe.image_size or (shape[2:] if shape else None)
    if size is None:
        raise UsageError("the model does not say what size of image it takes: give --image-size or --input-shape")
    frame = Frame((pixels.shape[1], pixels.shape[0]), (size[1], size[0]), recipe.resize or Resize.CROP)
    bars = _GREY * white // 255
    # Pillow has more than 8 bits only for an image of one channel.
    planes = pixels.transpose(2, 0, 1).astype(np.uint8 if white == 255 else np.float32)
    fitted = [np.asarray(frame.fit(Image.fromarray(plane), bars=bars)) for plane in planes]
    tensor = torch.from_numpy(np.stack(fitted))[None]
    steps = ["grey" if is_grey else recipe.channels.upper(), _fitting_words(frame, bars)]
    if like is not None and like.dtype is torch.uint8:
        steps.append("left as values from 0 to 255" if white == 255 else "divided by 257, and rounded to 8 bits")
        return preparation.apply((tensor / (white // 255)).round().byte()), "; ".join(steps)
    if not {len(preparation.mean), len(preparation.std)} <= {1, len(planes)}:
        raise UsageError(f"--mean and --std take 1 or {len(planes)} numbers for this model's images")
    normalising = [
        f"{words} {', '.join(map(str, numbers[::-1] if is_bgr else numbers))}"
        for words, numbers in (("minus", recipe.mean or hints.mean), ("divided by", recipe.std or hints.std))
        if numbers
    ]
    steps += [f"divided by {white}", *(normalising or ["left in [0, 1], and not normalised"])]
    return preparation.apply(tensor / white), "; ".join(steps)


def _fitting_words(frame: Frame, bars: int) -> str:
    size = "{} wide and {} high".format(*frame.size)
    fitted = {
        Resize.CROP: f"scaled to cover {size}, and cropped in the centre",
        Resize.STRETCH: f"stretched to {size}",
        Resize.LETTERBOX: f"scaled to fit within {size}, and centred between bars of the value {bars}",
    }
    return f"{fitted[frame.resize]} (bilinear, with antialiasing)"
