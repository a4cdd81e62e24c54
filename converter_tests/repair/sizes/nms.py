"""Non-maximum suppression with fixed sizes and no loop.

The best candidates are taken in blocks. A block first loses what the boxes kept before it overlap. Within the block, a
box is kept if no better box that is kept overlaps it: that rule is applied to all boxes at once, pass after pass. Up to
the first box that the last pass has changed, the result is exactly that of taking one box at a time.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .calls import Run
from .padded import Padded, Rows, number, take

_BLOCK = 256  # its table of overlaps fits the processor's cache
_BLOCKS = 8  # at most, since each adds operators to the file
_PASSES = 32  # at least. One is needed for each link in a chain of boxes that overlap


@torch.library.custom_op("converter_tests::batched_nms", mutates_args=())
def _batched_nms(dets: Tensor, scores: Tensor, classes: Tensor, iou_threshold: float) -> Tensor:
    raise NotImplementedError("it only marks a place in a graph")


@_batched_nms.register_fake
def _(dets: Tensor, scores: Tensor, classes: Tensor, iou_threshold: float) -> Tensor:
    return dets.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def traceable_batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    return _batched_nms(boxes, scores, idxs, iou_threshold)


def suppress(
    boxes: Padded, scores: Padded, classes: Padded | None, threshold: float, wanted: int | None, run: Run
) -> Padded:
    """Return the indices of the boxes that are kept, best first, and tell `run` if those may not be all.

    The tensors have the same rows. `wanted` is how many of the boxes the model goes on to use, if that is known.
    """
    rows = scores.rows
    length = min(rows.capacity, max(run.room, run.room_per_box * (wanted or 0)))
    most = min(wanted or length, length)
    passes = max(_PASSES, math.isqrt(run.room))

    order = scores.best(length)
    fields = [take(boxes.values, 0, order)]
    if classes:
        fields.append(take(classes.values.to(boxes.values.dtype), 0, order)[:, None])
    keep, changed = _kept(torch.cat(fields, 1), rows, threshold, most, passes)

    settled = (1 - changed.cumsum(0)).relu()
    kept = Padded.indices(order, 0, Rows(length, keep * settled > 0), into=rows)
    found = kept.rows.count
    enough = rows.count
    if wanted:  # twice as many as would do at the rate so far
        enough = torch.minimum(enough, (number(2 * length * wanted) / found.clamp(min=1)).floor())
    needed = torch.maximum(enough * (rows.count > length).float(), (1 - settled[-1:]) * (2 * passes) ** 2)
    run.needed.append(needed * (found < wanted).float() if wanted else needed)
    return kept.first(most)


def _kept(boxes: Tensor, rows: Rows, threshold: float, most: int, passes: int) -> tuple[Tensor, Tensor]:
    """For boxes in order, return 1 for each that is kept, and 1 for each that the last pass has changed."""
    length = len(boxes)
    block_size = min(length, max(_BLOCK, math.ceil(length / _BLOCKS)))
    places = torch.arange(block_size, dtype=torch.float32)
    is_better = (places[None] < places[:, None]).float()
    live = Rows(length, count=rows.count).live.float()
    keeps: list[Tensor] = []
    changes = []
    for start in range(0, length, block_size):
        block = boxes[start : start + block_size]
        allowed = live[None, start : start + block_size]
        if keeps:
            earlier, flags = boxes[:start], torch.cat(keeps)
            if start > most:  # once that many are kept, the rest do not matter
                first = Rows(start, flags > 0).order(most)
                earlier, flags = take(earlier, 0, first), take(flags, 0, first)
            allowed = (allowed - F.linear(flags[None], _overlaps(block, earlier, threshold))).relu()
        beaten_by = _overlaps(block, block, threshold) * is_better[: len(block), : len(block)]
        keep = before = allowed
        for _ in range(min(passes, len(block))):
            before, keep = keep, (allowed - F.linear(keep, beaten_by)).relu()
        keeps.append(keep[0])
        changes.append((keep - before).abs()[0])
    return torch.cat(keeps), torch.cat(changes)


def _overlaps(boxes: Tensor, others: Tensor, threshold: float) -> Tensor:
    """Return 1 for each pair that overlaps by more than the threshold. A fifth field is the class."""
    left, top, right, bottom, *label = boxes.split(1, 1)
    other_left, other_top, other_right, other_bottom, *other_label = others.t().split(1, 0)
    width = (torch.minimum(right, other_right) - torch.maximum(left, other_left)).relu()
    height = (torch.minimum(bottom, other_bottom) - torch.maximum(top, other_top)).relu()
    shared = width * height
    areas = (right - left) * (bottom - top) + (other_right - other_left) * (other_bottom - other_top)
    overlaps = shared / (areas - shared) > threshold
    return (overlaps & (label[0] == other_label[0]) if label else overlaps).float()
