"""Small models that reduced precision ruins, each beside a twin that it does not. The labels are model-labelled."""

import torch
from torch import Tensor, nn


class SeparateScores(nn.Module):
    """A detector's head, with boxes in pixels."""

    custom_input_shape = (1, 3, 32, 32)

    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Sequential(nn.Conv2d(3, 12, 4, 4), nn.ReLU(), nn.Conv2d(12, 4 + 10, 1), nn.Sigmoid())

    def parts(self, x: Tensor) -> tuple[Tensor, Tensor]:
        boxes, scores = self.head(x).flatten(2).split([4, 10], dim=1)
        return 512 * boxes, scores

    def forward(self, x: Tensor) -> object:
        return self.parts(x)


class PackedScores(SeparateScores):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat(self.parts(x), dim=1)


class SmallMask(nn.Module):
    """Causal attention in a residual block."""

    custom_input_shape, masked = (1, 12, 16), -20.0

    def __init__(self) -> None:
        super().__init__()
        self.project, self.mix = nn.Linear(16, 48), nn.Linear(16, 16)

    def hide(self, scores: Tensor, later: Tensor) -> Tensor:
        return scores + later * self.masked

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = self.project(x).chunk(3, dim=-1)
        scores = self.hide(queries @ keys.transpose(1, 2) / 4, torch.ones(12, 12).triu(1))
        return x + self.mix(scores.softmax(-1) @ values)


class AddedMask(SmallMask):
    masked = -1e4


class FilledMask(SmallMask):
    def hide(self, scores: Tensor, later: Tensor) -> Tensor:
        return scores.masked_fill(later > 0, -1e4)


class Segmenter(nn.Module):
    """It labels a minority of the pixels as foreground."""

    custom_input_shape, threshold = (1, 3, 24, 24), 0.6

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 1, 3))

    def forward(self, x: Tensor) -> Tensor:
        y = self.body(x)
        return (y - y.mean() > self.threshold).int()


class AllBackground(Segmenter):
    threshold = 50.0


class _Block(nn.Module):
    def __init__(self, norm: nn.Module, gain: float = 1) -> None:
        super().__init__()
        self.up, self.norm, self.down, self.gain = nn.Linear(16, 32), norm, nn.Linear(32, 16), gain

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.norm(self.up(x) * self.gain)) / 20


class Quiet(nn.Module):
    """Six residual blocks. The fourth adds so little that the outputs alone hardly show whether it works."""

    custom_input_shape, gain, kind = (1, 5, 16), 1.0, "LayerNorm"

    def __init__(self) -> None:
        super().__init__()
        gains = (1, 1, 1, self.gain, 1, 1)
        self.blocks = nn.Sequential(*(_Block(getattr(nn, self.kind)(32), gain) for gain in gains))

    def forward(self, x: Tensor) -> Tensor:
        return self.blocks(x)


class LoudLayerNorm(Quiet):
    gain = 600.0


class LoudRmsNorm(LoudLayerNorm):
    kind = "RMSNorm"
