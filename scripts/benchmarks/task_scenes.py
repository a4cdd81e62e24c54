"""Seeded pictures with their true answers, on which `task_nets` trains."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

SIZE = 128
SMALL = 48
_COLOURS = torch.eye(3) * 0.8 + 0.1
Scene = tuple[Tensor, Tensor]


def _pixels(size: int) -> tuple[Tensor, ...]:
    return torch.meshgrid(torch.arange(size) + 0.5, torch.arange(size) + 0.5, indexing="xy")


def _background(rng: np.random.Generator, size: int, grain: float = 0.03) -> Tensor:
    coarse = torch.from_numpy(rng.uniform(0.3, 0.7, (1, 3, 6, 6))).float()
    noise = torch.from_numpy(rng.normal(0, grain, (3, size, size))).float()
    return F.interpolate(coarse, size, mode="bilinear")[0] + noise


def _painted(image: Tensor, cover: Tensor, colour: Tensor) -> Tensor:
    return image * (1 - cover) + cover * colour[:, None, None]


def _as_saved(image: Tensor) -> Tensor:
    return (image.clamp(0, 1) * 255).round() / 255


def dots(seed: int) -> Scene:
    """The answer is x and y of a red, a green and a blue dot."""
    rng = np.random.default_rng(seed)
    xs, ys = _pixels(SIZE)
    image = _background(rng, SIZE)
    points = torch.from_numpy(rng.uniform(10, SIZE - 10, (3, 2))).float()
    for colour, (x, y) in zip(_COLOURS, points, strict=True):
        image = _painted(image, (rng.uniform(3, 6) - torch.hypot(xs - x, ys - y)).clamp(0, 1), colour)
    return _as_saved(image), points


def boxes(seed: int) -> Scene:
    """The answer is a row of class, centre, width and height for each box, in shares of the image."""
    rng = np.random.default_rng(seed)
    xs, ys = _pixels(SIZE)
    image = _background(rng, SIZE)
    rows = []
    for cell in rng.permutation(16)[: rng.integers(2, 7)]:
        x, y = (np.array(divmod(cell, 4)) + 0.5) * SIZE / 4 + rng.uniform(-7, 7, 2)
        width, height = rng.uniform(6, 16, 2)
        colour = int(rng.integers(3))
        cover = (width / 2 + 0.5 - (xs - x).abs()).clamp(0, 1) * (height / 2 + 0.5 - (ys - y).abs()).clamp(0, 1)
        image = _painted(image, cover, _COLOURS[colour])
        rows.append([colour, x / SIZE, y / SIZE, width / SIZE, height / SIZE])
    return _as_saved(image), torch.tensor(rows).float()


def _stripes(rng: np.random.Generator, angle: float, period: float) -> Tensor:
    xs, ys = _pixels(SMALL)
    return torch.sin((xs * np.cos(angle) + ys * np.sin(angle)) * 2 * np.pi / period + rng.uniform(0, 7))


def textures(seed: int) -> Scene:
    """The answer is which of 12 directions the faint stripes have."""
    rng = np.random.default_rng(seed)
    kind = int(rng.integers(12))
    stripes = _stripes(rng, (kind + rng.normal(0, 0.2)) * np.pi / 12, rng.uniform(5, 9))
    return _as_saved(_background(rng, SMALL, 0.08) + rng.uniform(0.02, 0.08) * stripes), torch.tensor(kind)


def fabrics(seed: int) -> Scene:
    """The answer is which of 40 weaves it shows. Seeds that lie 10,000 apart have other weaves."""
    rng = np.random.default_rng(seed)
    identity = seed // 10_000 * 40 + int(rng.integers(40))
    own = np.random.default_rng(1_000_000 + identity)
    threads = [_stripes(rng, own.uniform(0, np.pi) + rng.normal(0, 0.04), own.uniform(4, 10)) for _ in range(3)]
    return _as_saved(_background(rng, SMALL, 0.08) + 0.06 * torch.stack(threads)), torch.tensor(identity)


def regions(seed: int) -> Scene:
    """The answer is each pixel's class: 0, or the channel that a disc brightens, from 1."""
    rng = np.random.default_rng(seed)
    xs, ys = _pixels(SMALL)
    mask = torch.zeros(SMALL, SMALL, dtype=torch.long)
    for _ in range(4):
        x, y = rng.uniform(4, SMALL - 4, 2)
        mask[torch.hypot(xs - x, ys - y) < rng.uniform(3, 9)] = int(rng.integers(1, 4))
    lit = F.one_hot(mask, 4).permute(2, 0, 1)[1:]
    return _as_saved(_background(rng, SMALL, 0.06) + 0.17 * lit), mask


def grainy(seed: int) -> Scene:
    """The answer is the picture without its grain."""
    rng = np.random.default_rng(seed)
    xs, ys = _pixels(SMALL)
    clean = _background(rng, SMALL, 0)
    for _ in range(5):
        x, y = rng.uniform(4, SMALL - 4, 2)
        cover = (rng.uniform(3, 9) - torch.hypot(xs - x, ys - y)).clamp(0, 1)
        clean = _painted(clean, cover, torch.from_numpy(rng.uniform(0.1, 0.9, 3)).float())
    return _as_saved(clean + torch.from_numpy(rng.normal(0, 0.08, clean.shape)).float()), clean
