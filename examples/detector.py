"""A small detector of coloured boxes, of the kind that int8 harms.

Run this file to train it, which takes about a minute. It writes best.pt, images/, labels/ and data.yaml into the
working folder.
"""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert, generalized_box_iou_loss
from torchvision.utils import save_image

SIZE = 128
CELLS = SIZE // 8


def _block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class Detector(nn.Module):
    """Gives 7 x 256 values as YOLO does: centre, width and height as shares of the image, then three class scores."""

    custom_input_shape = (1, 3, SIZE, SIZE)
    centres: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _block(3, 12, 2), _block(12, 24, 2), _block(24, 32, 2), _block(32, 32), _block(32, 32)
        )
        self.head = nn.Conv2d(32, 7, 1)
        assert self.head.bias is not None
        nn.init.constant_(self.head.bias[4:], -4)
        steps = (torch.arange(CELLS) + 0.5) / CELLS
        self.register_buffer("centres", torch.stack(torch.meshgrid(steps, steps, indexing="xy")).flatten(1))

    def decode(self, raw: Tensor) -> Tensor:
        shares = raw.sigmoid()
        centre = self.centres + (shares[:, :2] * 2 - 1) * 8 / SIZE
        size = (shares[:, 2:4] * 2) ** 2 * 10 / SIZE
        return torch.cat([centre, size, shares[:, 4:]], 1)

    def forward(self, image: Tensor) -> Tensor:
        return self.decode(self.head(self.body(image)).flatten(2))


def _scene(seed: int) -> tuple[Tensor, Tensor]:
    """Return an image, and a row of class, centre, width and height for each of its boxes."""
    draw = np.random.default_rng(seed)
    rows, columns = torch.meshgrid(torch.arange(SIZE) + 0.5, torch.arange(SIZE) + 0.5, indexing="ij")
    image = F.interpolate(torch.from_numpy(draw.uniform(0.3, 0.7, (1, 3, 6, 6))).float(), SIZE, mode="bilinear")[0]
    image += torch.from_numpy(draw.normal(0, 0.03, image.shape)).float()
    boxes = []
    for cell in draw.permutation(16)[: draw.integers(2, 7)]:
        x, y = (np.array(divmod(cell, 4)) + 0.5) * SIZE / 4 + draw.uniform(-7, 7, 2)
        width, height = draw.uniform(6, 16, 2)
        colour = draw.integers(3)
        cover = (width / 2 + 0.5 - (columns - x).abs()).clamp(0, 1) * (height / 2 + 0.5 - (rows - y).abs()).clamp(0, 1)
        image = image * (1 - cover) + cover * (torch.eye(3) * 0.8 + 0.1)[colour, :, None, None]
        boxes.append([colour, x / SIZE, y / SIZE, width / SIZE, height / SIZE])
    return image.clamp(0, 1), torch.tensor(boxes).float()


def _loss(model: Detector, scenes: list[tuple[Tensor, Tensor]]) -> Tensor:
    raw = model.head(model.body(torch.stack([image for image, _ in scenes]))).flatten(2)
    which = torch.cat([torch.full((len(boxes),), number) for number, (_, boxes) in enumerate(scenes)])
    boxes = torch.cat([boxes for _, boxes in scenes])
    cell = (boxes[:, 2] * CELLS).long() * CELLS + (boxes[:, 1] * CELLS).long()
    present = torch.zeros_like(raw[:, 4:])
    present[which, boxes[:, 0].long(), cell] = 1
    found, true = (box_convert(one, "cxcywh", "xyxy") for one in (model.decode(raw)[which, :4, cell], boxes[:, 1:]))
    scores = F.binary_cross_entropy_with_logits(raw[:, 4:], present, reduction="sum") / len(boxes)
    return scores + 3 * generalized_box_iou_loss(found, true, "mean") + 16 * F.l1_loss(found, true)


def _train(steps: int = 900) -> Detector:
    torch.manual_seed(0)
    model = Detector()
    scenes = [_scene(seed) for seed in range(1500)]
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=steps)
    for _ in range(steps):
        optimiser.zero_grad()
        _loss(model, [scenes[number] for number in torch.randint(len(scenes), (16,))]).backward()
        optimiser.step()
        schedule.step()
    return model


def _save_scenes(part: str, first_seed: int) -> None:
    for kind in ("images", "labels"):
        Path(kind, part).mkdir(parents=True, exist_ok=True)
    for number in range(100):
        image, boxes = _scene(first_seed + number)
        save_image(image, f"images/{part}/{number}.png")
        lines = (f"{colour:.0f} {x} {y} {width} {height}\n" for colour, x, y, width, height in boxes.tolist())
        Path(f"labels/{part}/{number}.txt").write_text("".join(lines))


if __name__ == "__main__":
    torch.save(_train().state_dict(), "best.pt")
    _save_scenes("train", 0)
    _save_scenes("val", 20_000)
    Path("data.yaml").write_text("path: .\ntrain: images/train\nval: images/val\nnames: [red, green, blue]\n")
