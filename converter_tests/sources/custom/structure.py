"""Indexing, in-place writes, and the shapes of inputs and outputs."""

import torch
from torch import Tensor, nn


class StridedSlices(nn.Module):
    """Steps, negative bounds and a dropped axis."""

    custom_input_shape = (1, 3, 9, 11)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return x[:, 1:, ::2, -7:-1:3], x[:, -1]


class GatherAndSelect(nn.Module):
    """Indices that repeat and run backwards."""

    custom_input_shape = (4, 6)

    def __init__(self) -> None:
        super().__init__()
        self.columns = nn.Buffer(torch.tensor([5, 0, 0, 3]))
        self.rows = nn.Buffer(torch.tensor([[3, 0, 1, 1, 2, 0]]))

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.index_select(1, self.columns), x.gather(0, self.rows)


class FlipAndRoll(nn.Module):
    """Reorderings along different axes."""

    custom_input_shape = (1, 3, 9, 11)

    def forward(self, x: Tensor) -> Tensor:
        return torch.roll(x.flip(1, 3), (2, -3), (2, 3))


class RunningSum(nn.Module):
    """A sum along a middle axis."""

    custom_input_shape = (2, 7, 5)

    def forward(self, x: Tensor) -> Tensor:
        return x.cumsum(1)


class TopAndArgmax(nn.Module):
    """Integer outputs that depend on order."""

    custom_input_shape = (3, 17)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        values, indices = x.topk(4)
        return values, indices, x.argmax(0)


class FlattenAfterConv(nn.Module):
    """A reshape must see channels first, whatever the file's layout."""

    custom_input_shape = (1, 3, 5, 7)

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.head = nn.Linear(60, 9)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.conv(x).flatten(1))


class WriteIntoSlice(nn.Module):
    """The result depends on writes made through views."""

    custom_input_shape = (1, 5, 4)

    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(4, 6)

    def forward(self, x: Tensor) -> Tensor:
        out = self.head(x)
        out[..., :3] = out[..., :3] * 5.0 + 1.0
        out[..., 5:] = -out[..., 5:]
        return out


class WriteToInput(nn.Module):
    """The caller's tensor is changed."""

    custom_input_shape = (1, 3, 9, 11)

    def forward(self, x: Tensor) -> Tensor:
        return x.mul_(2).add_(1).tanh()


class TwinInputs(nn.Module):
    """Inputs and outputs of one shape, which only their order tells apart."""

    custom_input_shape = ((1, 3, 4, 5), (1, 3, 4, 5), (1, 3, 4, 5))

    def forward(self, a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, ...]:
        return a - 2 * b, b * c, c - a


class ManyOutputs(nn.Module):
    """Output 10 must come after output 9."""

    custom_input_shape = (1, 6)

    def forward(self, x: Tensor) -> list[Tensor]:
        return [torch.sin(x + step) for step in range(12)]


class NestedOutputs(nn.Module):
    """A dict holding a list and a tuple, of mixed ranks."""

    custom_input_shape = (1, 3, 9, 11)

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def forward(self, x: Tensor) -> dict[str, object]:
        y = self.conv(x)
        return {"maps": [y, y.relu()], "summary": (y.mean((2, 3)), y.amax(1))}


class DetectorHead(nn.Module):
    """Slices of a 5-D tensor, and pixel boxes packed beside scores."""

    custom_input_shape = (1, 8, 5, 6)

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(8, 21, 1)
        cells = torch.meshgrid(torch.arange(6.0), torch.arange(5.0), indexing="xy")
        self.grid = nn.Buffer(torch.stack(cells, -1).view(1, 1, 5, 6, 2))
        self.anchors = nn.Buffer(torch.tensor([30.0, 60, 90, 45, 150, 200]).view(1, 3, 1, 1, 2))

    def forward(self, x: Tensor) -> Tensor:
        raw = self.conv(x).view(1, 3, 7, 5, 6).permute(0, 1, 3, 4, 2).sigmoid()
        centres = (raw[..., :2] * 2 - 0.5 + self.grid) * 64
        sizes = (raw[..., 2:4] * 2) ** 2 * self.anchors
        return torch.cat([centres, sizes, raw[..., 4:]], -1).view(1, -1, 7)


class OneMinusPermuted(nn.Module):
    """Moving the permute past the subtraction must not swap its operands."""

    custom_input_shape = (1, 3, 5, 7)

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        return 1 - self.conv(x).permute(0, 2, 3, 1)


class AddIntoSlice(nn.Module):
    """A partial shortcut, as in ReXNet: the whole tensor is read after a write to a view of it."""

    custom_input_shape = (1, 3, 5, 7)

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, 5, 1)

    def forward(self, x: Tensor) -> Tensor:
        out = self.conv(x)
        out[:, :3] += x
        return out.tanh()
