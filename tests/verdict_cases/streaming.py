import torch
from labels import LITERT, ONNX, TRACE, TWIN, right, wrong
from torch import nn


@wrong(ONNX, LITERT, TRACE)
@right(TWIN)
class KeepsItsTail(nn.Module):
    custom_input_shape = (1, 2, 8)

    def __init__(self):
        super().__init__()
        self.conv, self.tail = nn.Conv1d(2, 2, 3), nn.Buffer(torch.zeros(1, 2, 2))

    def forward(self, x):
        y = self.conv(torch.cat([self.tail, x], 2))
        self.tail.copy_(x[..., -2:])
        return y

    twin = forward


@wrong(ONNX, LITERT)
@right(TWIN)
class KeyValueCache(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 24)
        self.keys, self.values = nn.Buffer(torch.zeros(1, 6, 8)), nn.Buffer(torch.zeros(1, 6, 8))

    def example_inputs(self):
        return torch.randn(1, 1, 8), torch.tensor([0])

    def forward(self, x, position):
        query, self.keys[:, position], self.values[:, position] = self.project(x).chunk(3, -1)
        scores = (query @ self.keys.transpose(1, 2)).masked_fill(torch.arange(6) > position, -1e9)
        return scores.softmax(-1) @ self.values

    twin = forward


@wrong(TRACE)
@right(TWIN)
class StateInAnAttribute(nn.Module):
    custom_input_shape = (1, 6)

    def __init__(self):
        super().__init__()
        self.cell, self.hidden = nn.GRUCell(6, 5), None

    def forward(self, x):
        self.hidden = self.cell(x, self.hidden)
        return self.hidden

    twin = forward


@wrong(TWIN)
class StateDecays(StateInAnAttribute):
    def twin(self, x):
        output = self.cell(x, self.hidden)
        self.hidden = 0.99 * output
        return output


@wrong(TRACE)
class CountsItsCalls(nn.Module):
    custom_input_shape = (1, 6)

    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x + torch.sin(torch.arange(6) * self.calls / 10)


@right(TRACE, LITERT)
class FillsATableOnce(nn.Module):
    custom_input_shape = (1, 6)

    def __init__(self):
        super().__init__()
        self.table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(6.0).cos()
        return x * self.table


@right(TRACE, LITERT)
class StateInAndOut(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(6, 5)

    def example_inputs(self):
        return torch.randn(1, 6), torch.zeros(1, 5), torch.zeros(1, 5)

    def forward(self, x, h, c):
        return self.cell(x, (h, c))


@wrong(TWIN)
class StatesSwapped(StateInAndOut):
    def twin(self, x, h, c):
        return self.cell(x, (c, h))


@wrong(TRACE)
class ResetsOnAFlag(StateInAndOut):
    def example_inputs(self):
        return *super().example_inputs(), torch.tensor(False)

    def forward(self, x, h, c, restart):
        return self.cell(x, None if restart else (h, c))
