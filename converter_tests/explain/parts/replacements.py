"""Code that computes what a faulty operator should. `explain` converts these very functions, then prints them.

People paste them, so they use no name but `torch` and `F`.
"""

import torch
import torch.nn.functional as F


def resize_nearest(x: torch.Tensor, size: tuple[int, ...]) -> torch.Tensor:
    for axis, new in enumerate(size, 2):
        old = x.shape[axis]
        x = x.index_select(axis, torch.tensor([place * old // new for place in range(new)]))
    return x


def subtract(a: torch.Tensor | float, b: torch.Tensor) -> torch.Tensor:
    return b * -1.0 + a


def average_pool(
    x: torch.Tensor, size: list[int], stride: list[int] | None, padding: list[int], divisor: int
) -> torch.Tensor:
    pool = F.avg_pool2d if len(size) == 2 else F.avg_pool3d
    return pool(x, size, stride, padding) * (torch.Size(size).numel() / divisor)


def gelu(x: torch.Tensor) -> torch.Tensor:
    # Abramowitz and Stegun's formula 7.1.26 for erfc, which is within 1.5e-7.
    t = 1 / (1 + 0.2316419 * x.abs())
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return x.relu() - 0.5 * x.abs() * series * torch.exp(-0.5 * x * x)


def gelu_tanh(x: torch.Tensor) -> torch.Tensor:
    return x * torch.sigmoid(1.5957691216 * (x + 0.044715 * x * x * x))


def with_slice(x: torch.Tensor, values: torch.Tensor, axis: int, start: int) -> torch.Tensor:
    before, _, after = x.split([start, values.shape[axis], x.shape[axis] - start - values.shape[axis]], axis)
    return torch.cat([part for part in (before, values, after) if part.shape[axis]], axis)


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: float | bool | None,
) -> torch.Tensor:
    attend = torch.ops.aten.scaled_dot_product_attention
    if attn_mask is None:
        return attend(query, key, value, None, dropout_p, is_causal, **options)
    is_bool = attn_mask.dtype is torch.bool
    seen = (attn_mask if is_bool else attn_mask > -torch.inf).any(-1, keepdim=True)
    mask = attn_mask | ~seen if is_bool else torch.where(seen, attn_mask, 0.0)
    return attend(query, key, value, mask, dropout_p, is_causal, **options) * seen.to(query.dtype)
