"""A dispatch mode that decides near-ties the other way: at roundings, comparisons, and wherever values are ranked.

It runs in float64. There, a value that float32 holds exactly came from an input or from exact arithmetic, so no runtime
has an excuse for it: a half that must round to even, a zero from a ReLU, or the first of two equal maxima.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .arithmetic import Shaken
from .operators import COMPARING, ORDERING, POOLING, ROUNDING, SOFTMAXES, arguments_of, is_step, name_of, some_values
from .ties import TieOrder, has_free_ties

_NEAR = 1e-5  # relative to an operand's size: as far as rounding in a converted model moves it
_NOISE_REACH = 16  # times the usual distance between an operand in float32 and in float64, which cancellation raises
_FURTHEST = 100  # times `_NEAR`. An operand that moves by more has been thrown by an earlier step, and not by rounding
# Runtimes approximate these, so that a result is inexact even where it has saturated at a round number such as 1.
_APPROXIMATED = frozenset(("tanh", "sigmoid", "erf", "exp", "expm1", "_softmax", "gelu", "silu", "softplus", "elu"))
_TRACE = 1e-12  # relative: it moves nothing, but float32 cannot hold it


class Jittered(TorchDispatchMode):
    """Draw 0 decides every near-tie upwards and draw 1 downwards. Later ones toss a coin for each."""

    def __init__(self, draw: int, first: Shaken, ties: TieOrder, pool_indices: bool, break_ties: bool) -> None:
        """`first` has watched the same call in float32, and `ties` orders the equal keys of sorts.

        `break_ties` lets an argmax pick any of its equal maxima, as it may where a probe has made them equal.
        """
        super().__init__()
        self._draw = draw
        self._ties = ties
        self._pool_indices = pool_indices
        self._break_ties = break_ties
        self._saturates = first.saturates
        self._near = max(_NEAR, 2 * first.resolution)
        self._in_float32 = iter(first.step_operands)
        self._generator = torch.Generator().manual_seed(draw // 2)  # a pair of draws has opposite noise

    @staticmethod
    def applies_to(operators: Collection[str], pool_indices: bool) -> bool:
        steps = {*ROUNDING, *COMPARING, *ORDERING, "nms", *(POOLING if pool_indices else ())}
        return not steps.isdisjoint(operators)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = name_of(func, args, kwargs)
        if not (args and isinstance(args[0], torch.Tensor) and args[0].numel()):
            return func(*args, **kwargs)
        operand = args[0]
        if name in SOFTMAXES and self._saturates:  # also the milder ones, whose errors the saturated one magnifies
            args = (operand * (1 + self._near * self._noise(operand) * _inexact(operand)), *args[1:])
        if name in _APPROXIMATED and operand.dtype is torch.float64:
            factors = 1 - _TRACE * (operand != 0).double()
            return func(*args, **kwargs).mul_(factors)
        reach = self._step_reach(operand) if is_step(name, operand) else None
        if name in ROUNDING and reach is not None:
            moved = operand + reach * self._directions(operand) * _inexact(operand)
            return func(operand.copy_(moved) if func._schema.is_mutable else moved, *args[1:], **kwargs)
        if name in COMPARING and not (func._schema.is_mutable or operand.is_complex()):
            reach = self._reach(operand.double()) if reach is None else reach
            return self._compare(func(*args, **kwargs), operand, torch.as_tensor(args[1], dtype=torch.float64), reach)
        if name == "nms":
            return func(operand, self._shuffled(args[1], keep_ties=False), *args[2:], **kwargs)
        if name in ORDERING or (name in POOLING and self._pool_indices):
            return self._rank(func, name, args, kwargs)
        return func(*args, **kwargs)

    def _reach(self, tensor: torch.Tensor) -> torch.Tensor:
        size = tensor.abs().nan_to_num(0, 0, 0)
        some = some_values(size)
        some = some[(some > 0) & (some < 1e8)]  # neither padding nor a mask
        return self._near * (size + (some.median() if some.numel() else 1e-30))

    def _step_reach(self, operand: torch.Tensor) -> torch.Tensor:
        """Return how far rounding may move each value, with what it was seen to do to this very operand."""
        reach = self._reach(operand)
        exact = some_values(operand)
        rounded = next(self._in_float32, None)
        if rounded is None or rounded.shape != exact.shape:
            return reach
        apart = (rounded - exact).abs()[_inexact(exact)].nan_to_num(0, 0, 0)
        if not apart.numel():
            return reach
        return torch.maximum(reach, (_FURTHEST * reach).clamp(max=_NOISE_REACH * float(apart.median())))

    def _directions(self, like: torch.Tensor) -> torch.Tensor:
        noise = self._noise(like).sign() if self._draw > 1 else torch.ones(())
        return -noise if self._draw == 1 else noise

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        noise = 2 * torch.rand(like.shape, generator=self._generator, dtype=torch.float64) - 1
        return -noise if self._draw % 2 else noise

    def _compare(
        self, result: torch.Tensor, left: torch.Tensor, right: torch.Tensor, reach: torch.Tensor
    ) -> torch.Tensor:
        if not result.numel():
            return result
        left = left.double()
        near = ((left - right).abs() <= reach) & (left != right)
        # A threshold such as 0.3 is inexact too, but is the same number wherever it is compared.
        near &= _inexact(left) | _inexact(right) if right.ndim else _inexact(left)
        return torch.where(near, self._directions(result) > 0, result)

    def _shuffled(self, tensor: torch.Tensor, keep_ties: bool) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor if keep_ties else tensor.double() + 0.25 * self._noise(tensor)
        if not keep_ties:
            return tensor + self._reach(tensor) * self._noise(tensor)
        reach = self._reach(tensor)
        by_value = torch.sin(tensor / reach * (1e4 + 1e3 * (self._draw // 2))).nan_to_num(0)
        return tensor + reach * (-by_value if self._draw % 2 else by_value) * _inexact(tensor)

    def _rank(self, func: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The indices come from jittered values, and the values from the true ones."""
        if has_free_ties(func, args, kwargs):
            given = arguments_of(func, (self._shuffled(args[0], keep_ties=True), *args[1:]), kwargs)
            indices = self._ties.indices(given)
            return args[0].gather(given["dim"], indices), indices
        # PyTorch promises the first of equal maxima, and the order of a stable sort.
        keep_ties = name != "kthvalue" and not (self._break_ties and args[0].is_floating_point())
        jittered = func(self._shuffled(args[0], keep_ties), *args[1:], **kwargs)
        return (func(*args, **kwargs)[0], jittered[1]) if isinstance(jittered, tuple) else jittered


def _inexact(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor != tensor.float()) & tensor.isfinite() & (tensor.abs() < 1e38)
