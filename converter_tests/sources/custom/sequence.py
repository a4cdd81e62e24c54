"""Recurrent layers and attention."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._noise import noise


class LstmExplicitState(nn.Module):
    """State goes in and comes out; h and c have the same shape."""

    custom_input_shape = ((1, 4, 3), (1, 1, 6), (1, 1, 6))

    def __init__(self) -> None:
        super().__init__()
        self.rnn = nn.LSTM(3, 6, batch_first=True)

    def forward(self, steps: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, ...]:
        sequence, (h, c) = self.rnn(steps, (h, c))
        return sequence, h, c


class BidirectionalLstm(nn.Module):
    """A file may keep this state between calls."""

    custom_input_shape = (5, 2, 3)

    def __init__(self) -> None:
        super().__init__()
        self.rnn = nn.LSTM(3, 4, bidirectional=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.rnn(x)[0]


class StackedGru(nn.Module):
    """Frameworks order the gates and apply the reset differently."""

    custom_input_shape = (2, 5, 3)

    def __init__(self) -> None:
        super().__init__()
        self.rnn = nn.GRU(3, 4, num_layers=2, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.rnn(x)[0]


class CausalAttention(nn.Module):
    """The fused operator, with its own mask."""

    custom_input_shape = ((1, 2, 5, 8), (1, 2, 5, 8), (1, 2, 5, 8))

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class CrossAttention(nn.Module):
    """Queries and keys of different lengths; the weights come out too."""

    custom_input_shape = ((1, 4, 12), (1, 7, 12))

    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(12, 3, batch_first=True)

    def forward(self, query: Tensor, memory: Tensor) -> tuple[Tensor, ...]:
        return self.attention(query, memory, memory)


class EncoderLayer(nn.Sequential):
    """A whole transformer block."""

    custom_input_shape = (5, 2, 12)

    def __init__(self) -> None:
        super().__init__(nn.TransformerEncoderLayer(12, 3, 20))


class MaskedScores(nn.Module):
    """Keyword inputs of three dtypes; the mask's -1e9 must not loosen the tolerance."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(20, 6)

    def forward(self, ids: Tensor, padding: Tensor, query: Tensor) -> Tensor:
        scores = (self.table(ids) * query).sum(-1)
        return scores.masked_fill(padding, -1e9)

    def example_inputs(self) -> dict[str, Tensor]:
        return {"ids": torch.tensor([[3, 19, 7, 0, 0]]), "padding": torch.arange(5)[None] > 2, "query": noise(1, 1, 6)}
