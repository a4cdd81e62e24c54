import torch
import torch.nn.functional as F
from labels import LITERT, ONNX, TRACE, TWIN, right, wrong
from torch import nn


class _Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(1000, 16), nn.Linear(16, 4)

    def example_inputs(self):
        return torch.randint(100, (1, 9)), torch.ones(1, 9, dtype=torch.long)

    def attend(self, ids, mask=None):
        hidden = self.table(ids)
        scores = hidden @ hidden.transpose(1, 2) / 16
        if mask is not None:
            scores = scores.masked_fill(mask[:, None] == 0, -1e9)
        return self.head(scores.softmax(-1) @ hidden)


@wrong(TRACE)
class SkipsAFullMask(_Text):
    def forward(self, ids, mask):
        return self.attend(ids, None if mask.all() else mask)


@right(TRACE, ONNX, LITERT)
class Attends(_Text):
    def forward(self, ids, mask):
        return self.attend(ids, mask)


@wrong(TWIN)
class AssumesRightPadding(Attends):
    def twin(self, ids, mask):
        return self.attend(ids, torch.arange(9)[None] < mask.sum(1, keepdim=True))


@wrong(TWIN)
class VocabularyCut(Attends):
    def twin(self, ids, mask):
        return self.attend(ids.clamp(max=511), mask)


@wrong(TRACE)
class LastRealToken(_Text):
    def forward(self, ids, mask):
        return self.attend(ids, mask)[:, int(mask.sum()) - 1]


@right(TRACE, LITERT)
class NeverReadsItsSegments(_Text):
    def forward(self, ids, segments):
        return self.attend(ids)


@wrong(TRACE)
class LengthAsANumber(_Text):
    def example_inputs(self):
        return torch.randint(100, (1, 9)), torch.tensor([9])

    def forward(self, ids, length):
        return self.head(self.table(ids[:, : int(length.item())]).mean(1))


@right(TRACE, LITERT)
class LengthAsATensor(LengthAsANumber):
    def forward(self, ids, length):
        return self.attend(ids, torch.arange(9)[None] < length.clamp(min=1))


@wrong(f"{TRACE},dynamic=[1]")
class DividesByLen(_Text):
    def forward(self, ids, mask):
        return self.attend(ids, mask).sum(1) / len(ids[0])


@wrong(f"{TRACE},dynamic=[1]")
class TruncatesLongTexts(_Text):
    def forward(self, ids, mask):
        if ids.shape[1] > 128:
            ids, mask = ids[:, :128], mask[:, :128]
        return self.attend(ids, mask).mean(1)


@right(f"{TRACE},dynamic=[0,1]", "onnx:dynamic=[1]")
class MeanOfAnyLength(_Text):
    def forward(self, ids, mask):
        return (self.attend(ids, mask) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


@wrong(LITERT)
@right(ONNX)
class Hashes(_Text):
    """litert-torch multiplies in 32 bits."""

    def forward(self, ids, mask):
        return self.attend(ids * 1000003 % 997, mask)


@right(LITERT, ONNX)
class RowWithNothingToAttendTo(nn.Module):
    """Such a row is undefined. PyTorch gives zeros there, litert-torch NaN, and the ONNX file a mean."""

    def example_inputs(self):
        return torch.randn(1, 2, 6, 4), torch.ones(1, 6, dtype=torch.bool)

    def forward(self, x, mask):
        allowed = torch.ones(6, 6, dtype=torch.bool).tril() & mask[:, None, None]
        return F.scaled_dot_product_attention(x, x, x, attn_mask=allowed)


@wrong(TWIN)
class EpsilonChanged(nn.Module):
    custom_input_shape = (4, 32)

    def forward(self, x):
        return F.layer_norm(x, (32,), eps=1e-12)

    def twin(self, x):
        return F.layer_norm(x, (32,), eps=1e-5)


@wrong(TWIN)
class LowRankAdapterScaled(_Text):
    def __init__(self):
        torch.manual_seed(2)
        super().__init__()
        self.down, self.up = nn.Linear(4, 2, bias=False), nn.Linear(2, 4, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, ids, mask, scale=2):
        y = self.attend(ids, mask)
        return y + scale * self.up(self.down(y))

    def twin(self, ids, mask):
        return type(self).forward(self, ids, mask, 1)


@wrong(TWIN)
class LastOfEqualMaxima(nn.Module):
    def example_inputs(self):
        return (torch.tensor([[0.0, 1, 1, 0], [0, 0, 0, 1], [1, 1, 0, 0]]),)

    def forward(self, votes):
        return votes.argmax(1)

    def twin(self, votes):
        return 3 - votes.flip(1).argmax(1)


@right(ONNX)
class HalfEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True) for _ in range(3))).half()

    def example_inputs(self):
        return (torch.randn(1, 16, 32).half(),)

    def forward(self, x):
        return self.net(x)


@wrong(TWIN)
class HalfEncoderTooLoud(HalfEncoder):
    def twin(self, x):
        return self.net(x) * 1.03


@right(ONNX)
class HalfFromBytes(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 16)).half()

    def example_inputs(self):
        return (torch.randint(256, (4, 32), dtype=torch.uint8),)

    def forward(self, x):
        return self.net(x.half() / 255)


@right(TRACE)
class CodesInAFloatColumn(_Text):
    def example_inputs(self):
        return (torch.tensor([[1.0, 3500.5, 72.5], [999.0, 5200.25, 80.5], [0.0, -20.5, 61.5]]),)

    def forward(self, table):
        return self.head(self.table(table[:, 0].long())) * table[:, 1:].mean(1, keepdim=True)


@right(TRACE)
class StockEncoderLayer(_Text):
    """PyTorch would run this layer as one fused operator, which the tracer cannot export."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, ids, mask):
        hidden = self.layer(self.table(ids), src_key_padding_mask=mask == 0)
        return self.head((hidden * mask[..., None]).sum(1))
