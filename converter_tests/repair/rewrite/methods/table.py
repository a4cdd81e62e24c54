"""The table of forms that are written out for particular operators."""

from collections.abc import Callable

from ..calls import Formula

WRITTEN: dict[str, list[tuple[str, Formula]]] = {}  # by operator, in the order in which they are tried


class NotApplicable(Exception):
    """A form does not cover these arguments."""


def require(condition: object) -> None:
    if not condition:
        raise NotApplicable


def form(words: str, *operators: str) -> Callable[[Formula], Formula]:
    """Declare a function that takes those operators' arguments, in the order of their schema."""

    def declare(function: Formula) -> Formula:
        for name in operators:
            WRITTEN.setdefault(name, []).append((words, function))
        return function

    return declare
