"""Answers that PyTorch leaves open, and wrong ones that lie close to them. The labels are model-labelled."""

import torch
from labels import LITERT, ONNX, TRACE, TWIN, right, wrong
from torch import nn
from torch.nn import functional as F


class _Votes(nn.Module):
    custom_input_shape = (40, 6)

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 3)

    def votes(self, x):
        return (self.layer(x) > 0).sum(1)


def _last_first(keys, count=None):
    """Return the places of the largest keys, with equal ones from the last to the first."""
    return (len(keys) - 1 - keys.flip(0).argsort(descending=True, stable=True))[:count]


@right(TWIN, ONNX, TRACE)
class TiesInASort(_Votes):
    def forward(self, x):
        return self.votes(x).argsort(descending=True)

    def twin(self, x):
        return _last_first(self.votes(x))


@right(TWIN, TRACE, LITERT)
class TiesInATopK(_Votes):
    def forward(self, x):
        top = self.votes(x).float().topk(7)
        return top.values, top.indices, x[top.indices]

    def twin(self, x):
        places = _last_first(self.votes(x), 7)
        return self.votes(x).float()[places], places, x[places]


@right(TWIN)
class TiesBehindAGather(_Votes):
    def forward(self, x):
        return x[self.votes(x).argsort(descending=True)].tanh()

    def twin(self, x):
        return x[_last_first(self.votes(x))].tanh()


@wrong(TWIN)
class SortedTheOtherWay(_Votes):
    def forward(self, x):
        return self.votes(x).argsort(descending=True)

    def twin(self, x):
        return self.votes(x).argsort()


@wrong(TWIN)
class StableSortIsNot(_Votes):
    def forward(self, x):
        return self.votes(x).argsort(descending=True, stable=True)

    def twin(self, x):
        return _last_first(self.votes(x))


@wrong(TWIN)
class OneOfTheTiesTwice(_Votes):
    def forward(self, x):
        return self.votes(x).argsort(descending=True)

    def twin(self, x):
        order = self.votes(x).argsort(descending=True)
        return torch.cat([order[:1], order[:1], order[2:]])


class _Slots(nn.Module):
    def example_inputs(self):
        return torch.tensor([0.5, -1.5, 2.0, 0.25]), torch.tensor([2, 3, 5, 6])


@right(TWIN, ONNX)
class FirstWriteWins(_Slots):
    def forward(self, values, slots):
        return torch.ones(8).index_put_((slots,), values)

    def twin(self, values, slots):
        return torch.ones(8).index_put_((slots.flip(0),), values.flip(0))


@wrong(TWIN)
class RepeatsNotSummed(_Slots):
    def forward(self, values, slots):
        return torch.ones(8).index_put_((slots,), values, accumulate=True)

    def twin(self, values, slots):
        return torch.ones(8).index_put_((slots,), values + 1)


@wrong(TWIN)
class NegativeIndexClamped(_Slots):
    def forward(self, values, slots):
        return values.repeat(2)[slots]

    def twin(self, values, slots):
        return values.repeat(2)[slots.clamp(min=0)]


@right(TRACE, ONNX)
class EmptyWindow(nn.Module):
    def example_inputs(self):
        return torch.randn(9, 4), torch.tensor(6)

    def forward(self, frames, end):
        return frames[3:end]


@right(TRACE, LITERT)
class InputUsedForItsType(nn.Module):
    def example_inputs(self):
        return torch.randint(1, 200, (2, 24), dtype=torch.int32), torch.randn(2, 24)

    def forward(self, counts, like):
        return counts.type_as(like)


class _Causal(nn.Module):
    def example_inputs(self):
        return torch.randn(1, 2, 6, 4), torch.ones(1, 6, dtype=torch.bool)

    def forward(self, x, mask):
        return F.scaled_dot_product_attention(x, x, x, attn_mask=torch.ones(6, 6).tril().bool() & mask[:, None, None])


@wrong(TWIN)
class LeftPaddingAttendedTo(_Causal):
    """The rows after the padding are defined, although those within it are not."""

    def twin(self, x, mask):
        return _Causal.forward(self, x, mask | (mask.cumsum(1) == 0))


@wrong(TWIN)
class FirstOfEachTieRepeated(_Votes):
    """Each row is one that some order puts there, but no order has them all."""

    def forward(self, x):
        return x[self.votes(x).topk(12).indices]

    def twin(self, x):
        votes = self.votes(x)
        return x[(votes == votes.topk(12).values[:, None]).float().argmax(1)]


@wrong(TWIN)
class AllOfATieChosen(_Votes):
    def forward(self, x):
        return torch.zeros_like(x).scatter(1, x.topk(2).indices, 1.0)

    def twin(self, x):
        return (x >= x.topk(2).values[:, -1:]).float()


@right(TWIN)
class TiesInAnOddOrder(_Votes):
    def forward(self, x):
        return x[self.votes(x).topk(12).indices]

    def twin(self, x):
        shuffled = x[torch.arange(40) * 17 % 40]
        return shuffled[self.votes(shuffled).argsort(descending=True, stable=True)[:12]]
