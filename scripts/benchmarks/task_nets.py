"""A small network for each task, with its scenes and its loss. Each trains in under a minute."""

from collections.abc import Callable, Sequence

import task_scenes
import torch
import torch.nn.functional as F
from task_scenes import SIZE, SMALL, Scene
from torch import Tensor, nn
from torchvision.ops import box_convert, generalized_box_iou_loss


def _block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def _centres(cells: int) -> Tensor:
    steps = (torch.arange(cells) + 0.5) / cells
    return torch.stack(torch.meshgrid(steps, steps, indexing="xy")).flatten(1)


class _Net(nn.Module):
    custom_input_shape = (1, 3, SMALL, SMALL)
    steps = 400
    scene: Callable[[int], Scene]

    def loss(self, images: Tensor, answers: Sequence[Tensor]) -> Tensor:
        return F.cross_entropy(self(images), torch.stack(list(answers)))

    def fit(self) -> None:
        data = [self.scene(seed) for seed in range(1500)]
        optimiser = torch.optim.AdamW(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=self.steps)
        for _ in range(self.steps):
            images, answers = zip(*(data[i] for i in torch.randint(len(data), (16,))), strict=True)
            optimiser.zero_grad()
            self.loss(torch.stack(images), answers).backward()
            optimiser.step()
            schedule.step()
        self.eval()


class Classifier(_Net):
    scene = staticmethod(task_scenes.textures)

    def __init__(self, outputs: int = 12) -> None:
        super().__init__()
        self.body = nn.Sequential(_block(3, 16, 2), _block(16, 32, 2), _block(32, 48))
        self.head = nn.Linear(48, outputs)

    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.body(image).mean((2, 3)))


class Embedder(Classifier):
    scene = staticmethod(task_scenes.fabrics)

    def __init__(self) -> None:
        super().__init__(32)
        self.weaves = nn.Parameter(torch.randn(32, 40))

    def forward(self, image: Tensor) -> Tensor:
        return F.normalize(super().forward(image))

    def loss(self, images: Tensor, answers: Sequence[Tensor]) -> Tensor:
        return F.cross_entropy(6 * self(images) @ F.normalize(self.weaves, dim=0), torch.stack(list(answers)))


class Segmenter(_Net):
    scene = staticmethod(task_scenes.regions)

    def __init__(self, outputs: int = 4) -> None:
        super().__init__()
        self.body = nn.Sequential(_block(3, 12), _block(12, 12), _block(12, 12))
        self.head = nn.Conv2d(12, outputs, 3, padding=1)

    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.body(image))


class Denoiser(Segmenter):
    scene = staticmethod(task_scenes.grainy)

    def __init__(self) -> None:
        super().__init__(3)

    def forward(self, image: Tensor) -> Tensor:
        return image + 0.1 * super().forward(image)

    def loss(self, images: Tensor, answers: Sequence[Tensor]) -> Tensor:
        return F.l1_loss(self(images), torch.stack(list(answers)))


class Keypoints(_Net):
    """It gives pixels, by a soft-argmax over heat maps."""

    custom_input_shape = (1, 3, SIZE, SIZE)
    scene = staticmethod(task_scenes.dots)
    steps = 600
    centres: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(_block(3, 12, 2), _block(12, 16, 2), _block(16, 16), _block(16, 16))
        self.heat = nn.Conv2d(16, 3, 1)
        self.register_buffer("centres", _centres(SIZE // 4) * SIZE)

    def forward(self, image: Tensor) -> Tensor:
        weights = self.heat(self.body(image)).flatten(2).softmax(-1)
        return (weights[:, :, None] * self.centres).sum(-1)

    def loss(self, images: Tensor, answers: Sequence[Tensor]) -> Tensor:
        return F.l1_loss(self(images), torch.stack(list(answers)))


class Detector(_Net):
    """It gives 7 x 256 as YOLO does: centre, width and height as shares of the image, then three class scores."""

    custom_input_shape = (1, 3, SIZE, SIZE)
    scene = staticmethod(task_scenes.boxes)
    steps = 900
    centres: Tensor

    def __init__(self) -> None:
        super().__init__()
        widths = ((3, 12, 2), (12, 24, 2), (24, 32, 2), (32, 32, 1), (32, 32, 1))
        self.body = nn.Sequential(*(_block(*one) for one in widths))
        self.head = nn.Conv2d(32, 7, 1)
        self.head.get_parameter("bias").data[4:] = -4
        self.register_buffer("centres", _centres(SIZE // 8))

    def _decoded(self, raw: Tensor) -> Tensor:
        shares = raw.sigmoid()
        centre = self.centres + (shares[:, :2] * 2 - 1) * 8 / SIZE
        size = (shares[:, 2:4] * 2) ** 2 * 10 / SIZE
        return torch.cat([centre, size, shares[:, 4:]], 1)

    def forward(self, image: Tensor) -> Tensor:
        return self._decoded(self.head(self.body(image)).flatten(2))

    def loss(self, images: Tensor, answers: Sequence[Tensor]) -> Tensor:
        raw = self.head(self.body(images)).flatten(2)
        which = torch.cat([torch.full((len(rows),), number) for number, rows in enumerate(answers)])
        rows = torch.cat(list(answers))
        column, row = (rows[:, 1:3] * SIZE // 8).long().T
        cell = row * (SIZE // 8) + column
        present = torch.zeros_like(raw[:, 4:])
        present[which, rows[:, 0].long(), cell] = 1
        found, true = (box_convert(one, "cxcywh", "xyxy") for one in (self._decoded(raw)[which, :4, cell], rows[:, 1:]))
        scores = F.binary_cross_entropy_with_logits(raw[:, 4:], present, reduction="sum") / len(rows)
        return scores + 3 * generalized_box_iou_loss(found, true, "mean") + 16 * F.l1_loss(found, true)
