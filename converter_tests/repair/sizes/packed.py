"""Packed sequences, written with masks so that they can be exported. Each function stands in for torch's own.

A sequence's data is what torch's would be: the live steps of the sorted batch, in the order of time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ...core.errors import CaseError
from .padded import take

State = tuple[Tensor, ...]  # the hidden state, and an LSTM's cell
_LIVE = "live_steps"  # an attribute of `batch_sizes`, which the model hands on: a mask of steps by sorted sequences


def pack(
    input: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    padded = input.transpose(0, 1) if batch_first else input
    steps, batch = padded.shape[:2]
    sizes = torch.as_tensor(lengths).float()
    order = inverse = None
    if not enforce_sorted:
        places = torch.arange(batch, dtype=torch.float32)
        keys = sizes * batch - places
        ranks = (keys[None] > keys[:, None]).float().sum(1)
        inverse = ranks.long()
        order = ((ranks[None] == places[:, None]).float() * places).sum(1).long()
        sizes = take(sizes, 0, order)
    live = torch.arange(steps, dtype=torch.float32)[:, None] < sizes[None]
    batch_sizes = live.sum(1)[live[:, 0]]
    setattr(batch_sizes, _LIVE, live)
    return PackedSequence(_reordered(padded, order)[live], batch_sizes, order, inverse)


def pad(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    padded, live = _spread(sequence, padding_value)
    padded = _reordered(padded, sequence.unsorted_indices)
    lengths = _reordered(live.float(), sequence.unsorted_indices).sum(0).long()
    if total_length is None:
        padded = padded[live[:, 0]]
    elif total_length > len(padded):
        further = torch.full((total_length - len(padded), *padded.shape[1:]), padding_value, dtype=padded.dtype)
        padded = torch.cat([padded, further])
    else:
        padded = padded[:total_length]
    return padded.transpose(0, 1) if batch_first else padded, lengths


def taking_packed(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Return a recurrent module's `forward`, with packed sequences unrolled."""

    def either(module: nn.RNNBase, input: Any, hx: Any = None) -> Any:
        return _recur(module, input, hx) if isinstance(input, PackedSequence) else forward(module, input, hx)

    return either


def _reordered(batch: Tensor, order: Tensor | None) -> Tensor:
    return batch if order is None else take(batch, 1, order)


def _spread(sequence: PackedSequence, padding: float) -> tuple[Tensor, Tensor]:
    """Return the sorted batch with its padding, and the mask of its live steps."""
    live = getattr(sequence.batch_sizes, _LIVE, None)
    if live is None:
        raise CaseError("a packed sequence must be made inside the model, by pack_padded_sequence or pack_sequence")
    blank = torch.full((*live.shape, *sequence.data.shape[1:]), padding, dtype=sequence.data.dtype)
    return blank.index_put((live,), sequence.data), live


def _recur(module: nn.RNNBase, sequence: PackedSequence, given: Any) -> tuple[PackedSequence, Any]:
    steps, live = _spread(sequence, 0)
    suffixes = ("", "_reverse") if module.bidirectional else ("",)
    is_lstm = module.mode == "LSTM"
    if given is None:
        widths = (module.proj_size or module.hidden_size, module.hidden_size)[: 1 + is_lstm]
        initial = [
            torch.zeros(module.num_layers * len(suffixes), live.shape[1], width, dtype=steps.dtype) for width in widths
        ]
    else:
        initial = [_reordered(part, sequence.sorted_indices) for part in (given if is_lstm else [given])]
    finals: list[State] = []
    for layer in range(module.num_layers):
        directions = []
        for suffix in suffixes:
            state = tuple(part[len(finals)] for part in initial)
            outputs, state = _unrolled(module, f"l{layer}{suffix}", steps, live, state)
            directions.append(outputs)
            finals.append(state)
        steps = torch.cat(directions, 2)
    final = [_reordered(torch.stack(parts), sequence.unsorted_indices) for parts in zip(*finals, strict=True)]
    return sequence._replace(data=steps[live]), tuple(final) if is_lstm else final[0]


def _unrolled(module: nn.RNNBase, layer: str, steps: Tensor, live: Tensor, state: State) -> tuple[Tensor, State]:
    """Run one direction of one layer. A sequence keeps its state through the steps that it does not have."""

    def linear(values: Tensor, name: str) -> Tensor:
        weight, bias = (getattr(module, f"{kind}_{name}_{layer}", None) for kind in ("weight", "bias"))
        return values if weight is None else F.linear(values, weight, bias)

    from_inputs = linear(steps, "ih").unbind(0)
    times = range(len(steps))
    outputs = {}
    for time in reversed(times) if layer.endswith("_reverse") else times:
        hidden, *cell = _cell(module.mode, from_inputs[time], linear(state[0], "hh"), state)
        is_live = live[time, :, None]
        following = (linear(hidden, "hr"), *cell)
        state = tuple(torch.where(is_live, new, old) for new, old in zip(following, state, strict=True))
        outputs[time] = state[0]
    return torch.stack([outputs[time] for time in times]), state


def _cell(mode: str, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    if mode == "GRU":
        reset, update, _ = (from_input + from_hidden).sigmoid().chunk(3, 1)
        candidate = (from_input.chunk(3, 1)[2] + reset * from_hidden.chunk(3, 1)[2]).tanh()
        return (candidate + update * (state[0] - candidate),)
    gates = from_input + from_hidden
    if mode == "LSTM":
        entering, forget, candidate, leaving = gates.chunk(4, 1)
        cell = forget.sigmoid() * state[1] + entering.sigmoid() * candidate.tanh()
        return leaving.sigmoid() * cell.tanh(), cell
    return (gates.tanh() if mode == "RNN_TANH" else gates.relu(),)
