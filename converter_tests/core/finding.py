"""What a check has to say. Each kind of finding is declared once, beside the code that finds it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from .errors import Fault, some, some_inputs


class Severity(StrEnum):
    FAULT = "fault"  # the case fails
    BLIND = "blind"  # a pass would prove nothing
    UNCHECKED = "unchecked"  # a pass says nothing about this
    CAUSE = "cause"  # it explains a fault
    NOTE = "note"


@dataclass(frozen=True)
class Raised:
    """An exception that kept something from being compared."""

    stage: str
    fault: Fault | None = None


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    message: str
    subject: str = ""  # the output, the input or the layer that it is about
    data: dict[str, Any] = field(default_factory=dict)  # what the message was made from
    raised: Raised | None = None  # a fault that has this is an error, and not a mismatch

    @property
    def is_hint(self) -> bool:
        return self.code.startswith("hint-")


KINDS: dict[str, "FindingKind"] = {}  # all that have been declared, by code


@dataclass(frozen=True)
class FindingKind:
    """A stable code with its words. Call it with a subject and data to make a `Finding`.

    `words` is a format string over ``subject`` and the data, or a function that takes the data as keywords.
    A format string shortens a list: ``{names}`` shows 8 items, ``{names:3}`` shows 3, and ``{inputs:;}`` is for the
    words of samples.
    """

    code: str
    severity: Severity
    words: str | Callable[..., str]

    def __post_init__(self) -> None:
        if KINDS.setdefault(self.code, self) is not self:
            raise ValueError(f"two kinds of finding have the code {self.code}")

    def __call__(self, subject: str = "", *, raised: Raised | None = None, **data: Any) -> Finding:
        if isinstance(self.words, str):
            values = {key: _Items(value) if isinstance(value, list) else value for key, value in data.items()}
            message = self.words.format(subject=subject, **values)
        else:
            message = self.words(subject=subject, **data)
        return Finding(self.code, self.severity, message, subject, data, raised)


@dataclass(frozen=True)
class _Items:
    items: Sequence[Any]

    def __format__(self, spec: str) -> str:
        if spec == ";":
            return some_inputs(self.items)
        return some(self.items, int(spec)) if spec else some(self.items)
