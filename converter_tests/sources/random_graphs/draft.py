"""A graph while it is being written: its lines, and the shape of each value."""

import random
from collections.abc import Sequence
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
class Value:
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
        self.values: list[Value] = []
        self.constants: list[Value] = []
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

    def input(self, shape: tuple[int, ...]) -> Value:
        self.values.append(Value(f"x{len(self.values)}", shape))
        self._run(f"{self.values[-1]} = torch.empty({shape})")
        return self.values[-1]

    def layer(self, kind: str, code: str) -> str:
        name = f"self.{kind}{len(self.members)}"
        self._run(f"{name} = {code}.eval()")
        self.members.append(f"{name} = {code}")
        return name

    def constant(self, shape: tuple[int, ...]) -> Value:
        """Often one that is already used elsewhere."""
        same = [one for one in self.constants if one.shape == shape]
        if same and self.chance(0.6):
            return self.pick(same)
        name = f"c{len(self.members)}"
        line = f'self.register_buffer("{name}", torch.rand({shape}) + 0.5)'
        self._run(line)
        self.members.append(line)
        self.constants.append(Value(f"self.{name}", shape))
        return self.constants[-1]

    def let(self, code: str) -> Value:
        name = f"v{len(self.lines)}"
        self._run(f"{name} = {code}")
        shape = tuple(self._names[name].shape)
        if not 2 <= len(shape) <= 5 or not 4 <= self._names[name].numel() <= MAX_VALUES:
            raise Unfit
        self.lines.append(f"{name} = {code}  # {'x'.join(map(str, shape))}")
        self.values.append(Value(name, shape))
        return self.values[-1]

    def do(self, line: str) -> None:
        self._run(line)
        self.lines.append(line)

    def mark(self) -> list[int]:
        return [len(one) for one in self._lists]

    def go_back(self, mark: Sequence[int]) -> None:
        for one, length in zip(self._lists, mark, strict=True):
            del one[length:]
