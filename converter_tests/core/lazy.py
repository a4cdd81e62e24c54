"""A sequence that makes each item anew when it is read, so that a long one takes no memory."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

_Item = TypeVar("_Item")


class Lazy(Sequence[_Item]):
    """It has the items of `map(function, *arguments)`."""

    def __init__(self, function: Callable[..., _Item], *arguments: Sequence[Any]) -> None:
        self._function = function
        self._arguments = arguments

    def __len__(self) -> int:
        return len(self._arguments[0])

    def __iter__(self) -> Iterator[_Item]:
        return map(self._function, *self._arguments)

    def __getitem__(self, index: Any) -> Any:
        chosen = [argument[index] for argument in self._arguments]
        return Lazy(self._function, *chosen) if isinstance(index, slice) else self._function(*chosen)
