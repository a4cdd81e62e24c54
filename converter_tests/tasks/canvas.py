"""Draws one side's answer on the input that the model got, for the report."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw

from ..compare.boxes import Boxes
from ..inputs.images import Size

_SIDE = 256  # pixels
_COLOURS = np.array(
    [
        *((255, 59, 48), (0, 230, 118), (41, 121, 255), (255, 214, 0), (213, 0, 249), (0, 229, 255)),
        *((255, 145, 0), (198, 255, 0), (255, 128, 171), (124, 77, 255), (141, 110, 99), (0, 137, 123)),
    ],
    np.uint8,
)


def _colour(number: int) -> tuple[int, ...]:
    return tuple(_COLOURS[number % len(_COLOURS)].tolist())


class Canvas:
    """Coordinates are in the pixels of the model's input. Without an image, nothing is drawn."""

    def __init__(self, image: np.ndarray | None, size: Size) -> None:
        self._scale = _SIDE / max(size)
        self._size = max(round(size[0] * self._scale), 1), max(round(size[1] * self._scale), 1)
        self._has_image = image is not None
        self._picture = Image.new("RGB", self._size)
        if image is not None:
            self.paint(image[0, :3], image)

    def paint(self, planes: np.ndarray, like: np.ndarray) -> None:
        """Show one plane or three in place of the input. The values of `like` span from black to white."""
        finite = like[np.isfinite(like)].astype(float)
        low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
        shares = np.nan_to_num((planes - low) / (high - low or 1)).clip(0, 1)
        pixels = np.broadcast_to((shares * 255).astype(np.uint8), (3, *planes.shape[1:]))
        self._picture = Image.fromarray(pixels.transpose(1, 2, 0)).resize(self._size)

    def boxes(self, boxes: Boxes, are_labels: bool = False) -> None:
        draw = ImageDraw.Draw(self._picture)
        corners = np.sort(boxes.corners.reshape(-1, 2, 2) * self._scale, axis=1).clip(-9, _SIDE + 9)
        for box, kind in zip(corners, boxes.classes.tolist(), strict=True):
            draw.rectangle(box.ravel().tolist(), outline="white" if are_labels else _colour(kind), width=2 - are_labels)

    def points(self, points: np.ndarray, are_labels: bool = False) -> None:
        draw = ImageDraw.Draw(self._picture)
        for number, (x, y) in enumerate((points * self._scale).clip(-9, _SIDE + 9).tolist()):
            if np.isfinite([x, y]).all():
                fill = None if are_labels else _colour(number)
                draw.circle((x, y), 6 if are_labels else 3, fill, outline="white" if are_labels else "black")

    def mask(self, classes: np.ndarray) -> None:
        """The first class is left clear, since it is mostly the background."""
        layer = np.dstack([_COLOURS[(classes - 1) % len(_COLOURS)], (classes > 0) * np.uint8(150)])
        overlay = Image.fromarray(layer).resize(self._size, Image.Resampling.NEAREST)
        self._picture.paste(overlay, mask=overlay)

    def encoded(self) -> str:
        if not self._has_image:
            return ""
        file = io.BytesIO()
        self._picture.save(file, "JPEG", quality=80, subsampling=0)
        return base64.b64encode(file.getvalue()).decode()
