"""A graph while it is being written, and the steps that it is made of."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn import functional

Item = TypeVar("Item")
MAX_VALUES = 6000  # in one tensor


class Unfit(Exception):
    """A step does not apply to the value that it was given."""


@dataclass(frozen=True)
class Variable:
    name: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return self.name

    @property
    def rank(self) -> int:
        return len(self.shape)


class Draft:
    """Each line runs on the meta device as it is added, so no choice depends on a machine's arithmetic."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self.members: list[str] = []  # the lines of __init__
        self.lines: list[str] = []  # those of forward
        self.values: list[Variable] = []
        self.constants: list[Variable] = []
        self._lists: list[list[Any]] = [self.members, self.lines, self.values, self.constants]
        self._names: dict[str, Any] = {"torch": torch, "nn": nn, "F": functional, "self": nn.Module()}

    def pick(self, items: Sequence[Item]) -> Item:
        """Python promises the same numbers in every version only of `random()`."""
        if not items:
            raise Unfit
        return items[int(self._random.random() * len(items))]

    def chance(self, share: float) -> bool:
        return self._random.random() < share

    def shuffled(self, items: Sequence[Item]) -> list[Item]:
        return sorted(items, key=lambda _: self._random.random())

    def _run(self, line: str) -> None:
        try:
            with torch.device("meta"), torch.no_grad():
                exec(line, self._names)
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            raise Unfit from error

    def input(self, shape: tuple[int, ...]) -> Variable:
        self.values.append(Variable(f"x{len(self.values)}", shape))
        self._run(f"{self.values[-1]} = torch.empty({shape})")
        return self.values[-1]

    def layer(self, kind: str, code: str) -> str:
        name = f"self.{kind}{len(self.members)}"
        self._run(f"{name} = {code}.eval()")
        self.members.append(f"{name} = {code}")
        return name

    def constant(self, shape: tuple[int, ...]) -> Variable:
        """Often one that is already used elsewhere."""
        same = [one for one in self.constants if one.shape == shape]
        if same and self.chance(0.6):
            return self.pick(same)
        name = f"c{len(self.members)}"
        line = f'self.register_buffer("{name}", torch.rand({shape}) + 0.5)'
        self._run(line)
        self.members.append(line)
        self.constants.append(Variable(f"self.{name}", shape))
        return self.constants[-1]

    def let(self, code: str) -> Variable:
        name = f"v{len(self.lines)}"
        self._run(f"{name} = {code}")
        shape = tuple(self._names[name].shape)
        if not 2 <= len(shape) <= 5 or not 4 <= self._names[name].numel() <= MAX_VALUES:
            raise Unfit
        self.lines.append(f"{name} = {code}  # {'x'.join(map(str, shape))}")
        self.values.append(Variable(name, shape))
        return self.values[-1]

    def do(self, line: str) -> None:
        self._run(line)
        self.lines.append(line)

    def mark(self) -> list[int]:
        return [len(one) for one in self._lists]

    def go_back(self, mark: Sequence[int]) -> None:
        for one, length in zip(self._lists, mark, strict=True):
            del one[length:]


# The steps that a graph is made of. Each takes a value and returns a new one, or raises `Unfit`.
#
# They put side by side what a converter's optimiser likes to fuse, fold or reorder. None has a jump, a pole or a
# product of two unbounded values, so that a mismatch is a fault and not rounding.

_ACTIVATIONS = ["F.relu({})", "F.relu6({})", "F.hardswish({})", "F.silu({})", "F.leaky_relu({}, 0.2)", "F.elu({})"]
_ACTIVATIONS += ["torch.tanh({})", "torch.sigmoid({})", "F.hardsigmoid({})", "{}.clamp(-0.5, 1.5)", "{}.abs()", "-{}"]


def _spatial(x: Variable, most: int = 3) -> int:
    if not 1 <= x.rank - 2 <= most:
        raise Unfit
    return x.rank - 2


def convolution(g: Draft, x: Variable) -> Variable:
    axes = _spatial(x)
    channels = x.shape[1]
    groups = channels if g.chance(0.25) else 1
    size = g.pick((1, 2, 3, 3))
    arguments = f"{channels}, {groups * g.pick((1, 2)) if groups > 1 else g.pick((3, 4, 6))}, {size}"
    kind = "ConvTranspose" if axes == 2 and groups == 1 and g.chance(0.15) else "Conv"
    for word, default, values in (("stride", 1, (1, 1, 2)), ("padding", 0, (0, size // 2)), ("groups", 1, (groups,))):
        value = g.pick(values)
        if value != default:
            arguments += f", {word}={value}"
    arguments += ", dilation=2" * (kind == "Conv" and g.chance(0.1)) + ", bias=False" * g.chance(0.3)
    y = g.let(f"{g.layer('conv', f'nn.{kind}{axes}d({arguments})')}({x})")
    y = batch_norm(g, y) if g.chance(0.4) else y
    return activation(g, y) if g.chance(0.5) else y


def linear(g: Draft, x: Variable) -> Variable:
    arguments = f"{x.shape[-1]}, {g.pick((4, 5, 8))}" + ", bias=False" * g.chance(0.3)
    return g.let(f"{g.layer('linear', f'nn.Linear({arguments})')}({x})")


def batch_norm(g: Draft, x: Variable) -> Variable:
    return g.let(f"{g.layer('norm', f'nn.BatchNorm{max(x.rank - 2, 1)}d({x.shape[1]})')}({x})")


def layer_norm(g: Draft, x: Variable) -> Variable:
    if x.shape[-1] < 4:
        raise Unfit
    return g.let(f"{g.layer('norm', f'nn.LayerNorm({x.shape[-1]}, eps=0.01)')}({x})")


def activation(g: Draft, x: Variable) -> Variable:
    return g.let(g.pick(_ACTIVATIONS).format(x))


def padding(g: Draft, x: Variable) -> Variable:
    widths = tuple(g.pick((0, 1, 1, 2)) for _ in range(2 * _spatial(x, 2)))
    how = g.pick(("", "", ", value=0.5", ', mode="reflect"'))
    y = g.let(f"F.pad({x}, {widths}{how})")
    return g.pick((convolution, pooling))(g, y) if g.chance(0.6) else y


def pooling(g: Draft, x: Variable) -> Variable:
    size = g.pick((2, 3))
    kind = g.pick(("max", "avg"))
    arguments = f"{size}, {g.pick((1, 2))}, {g.pick((0, size // 2))}" + ", ceil_mode=True" * g.chance(0.25)
    return g.let(f"F.{kind}_pool{_spatial(x, 2)}d({x}, {arguments})")


def permute(g: Draft, x: Variable) -> Variable:
    channels_last = (0, *range(2, x.rank), 1)
    channels_first = (0, x.rank - 1, *range(1, x.rank - 1))
    order = g.pick((channels_last, channels_first, tuple(g.shuffled(range(x.rank)))))
    if order == tuple(range(x.rank)):
        raise Unfit
    y = g.let(f"{x}.permute{order}")
    return g.pick((with_number, with_constant, activation))(g, y) if g.chance(0.5) else y


def reshape(g: Draft, x: Variable) -> Variable:
    axis = g.pick(range(x.rank))
    if g.chance(0.45):
        return g.let(f"{x}.flatten({min(axis, x.rank - 2)}, {min(axis + 1, x.rank - 1)})")
    part = g.pick([one for one in (1, 2, 2, 3) if x.shape[axis] % one == 0])
    return g.let(f"{x}.reshape{(*x.shape[:axis], part, x.shape[axis] // part, *x.shape[axis + 1 :])}")


def _index(g: Draft, x: Variable, strided: bool) -> str:
    axis = g.pick([axis for axis, size in enumerate(x.shape) if size > 2])
    return ", ".join([*":" * axis, g.pick(("1:", ":-1", f":{x.shape[axis] // 2}", *(("::2",) * strided)))])


def slicing(g: Draft, x: Variable) -> Variable:
    return g.let(f"{x}[{_index(g, x, strided=True)}]")


def with_number(g: Draft, x: Variable) -> Variable:
    return g.let(
        g.pick(("{} * 0.5", "{} * -1.5", "{} + 0.75", "1 - {}", "{} - 0.25", "{} / 2", "2 * {} - 1")).format(x)
    )


def _broadcast(g: Draft, x: Variable) -> tuple[int, ...]:
    shape = tuple(size if g.chance(0.5) else 1 for size in x.shape)
    return shape[g.pick(range(x.rank)) :]


def with_constant(g: Draft, x: Variable) -> Variable:
    form = g.pick(("{x} + {c}", "{x} * {c}", "{x} - {c}", "{c} - {x}", "{x} / {c}", "torch.maximum({x}, {c} - 1)"))
    return g.let(form.format(x=x, c=g.constant(_broadcast(g, x))))


def with_other(g: Draft, x: Variable) -> Variable:
    def fits(other: Variable) -> bool:
        return all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], other.shape[::-1], strict=False))

    other = g.pick([one for one in g.values if one != x and fits(one)])
    forms = ("{x} + {y}", "{x} + {y}", "{x} - {y}", "{x} * torch.sigmoid({y})", "torch.minimum({x}, {y})")
    # Both TFLite converters refuse `alpha`, so it is rare.
    return g.let(("torch.add({x}, {y}, alpha=0.5)" if g.chance(0.01) else g.pick(forms)).format(x=x, y=other))


def reduction(g: Draft, x: Variable) -> Variable:
    axis = g.pick(range(x.rank))
    kind = g.pick(("mean", "mean", "amax", "sum"))
    if x.shape[axis] == 1 or (kind == "sum" and x.shape[axis] > 8):
        raise Unfit
    if g.chance(0.5):
        return g.let(f"{x}.{kind}({axis})")
    return g.let(f"{x} - 0.5 * {x}.{kind}({axis}, keepdim=True)")


def concatenation(g: Draft, x: Variable) -> Variable:
    axis = g.pick(range(x.rank))

    def rest(one: Variable) -> tuple[int, ...]:
        return *one.shape[:axis], one.rank, *one.shape[axis + 1 :]

    other = g.pick([one for one in g.values if rest(one) == rest(x)])
    return g.let(f"torch.cat([{x}, {other}], {axis})")


def write_in_place(g: Draft, x: Variable) -> Variable:
    """Into a value of its own, which is read afterwards, whole or through a view that was taken before."""
    y = g.let(f"{x} * 0.5")
    index = _index(g, x, strided=False)
    view = g.let(f"{y}.transpose(0, -1)") if g.chance(0.25) else y
    forms = ("{y}[{i}] += torch.tanh({x}[{i}])", "{y}[{i}] *= -0.5", "{y}[{i}] = {x}[{i}] + 1", "{y}[{i}].relu_()")
    g.do(g.pick((*forms, "{y}.add_(0.25)")).format(x=x, y=y, i=index))
    return activation(g, view)


def attention(g: Draft, x: Variable) -> Variable:
    if x.rank not in (3, 4) or min(x.shape[-2:]) < 2 or math.prod(x.shape[-2:]) > 200:
        raise Unfit
    keys = g.let(f"torch.tanh({g.layer('keys', f'nn.Linear({x.shape[-1]}, {x.shape[-1]})')}({x}))")
    weights = g.let(f"({keys} @ {keys}.transpose(-1, -2) / {math.sqrt(x.shape[-1]):.2f}).softmax(-1)")
    return g.let(f"{weights} @ {x}")


# Each step, and how often it is tried.
STEPS: dict[Callable[[Draft, Variable], Variable], int] = {
    convolution: 6,
    linear: 2,
    batch_norm: 1,
    layer_norm: 1,
    activation: 2,
    padding: 2,
    pooling: 3,
    permute: 4,
    reshape: 2,
    slicing: 2,
    with_number: 3,
    with_constant: 3,
    with_other: 5,
    reduction: 1,
    concatenation: 1,
    write_in_place: 1,
    attention: 1,
}
