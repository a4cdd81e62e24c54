"""Names for pieces of a model, and when two failures count as the same."""

from __future__ import annotations

import difflib
import re
from dataclasses import dataclass
from pathlib import Path

from ..core.case import Case
from ..core.errors import cause_of
from ..core.result import Result, Status

_OPERATOR = re.compile(r"\b\w+::\w+|\b(?:aten|prims?|tfl|tf|mhlo|stablehlo|relax)\.\w+|\b[A-Z][A-Z0-9]*_[A-Z0-9_]+\b")


@dataclass(frozen=True)
class Part:
    module: str = ""  # empty for the whole model
    call: int = 0  # which of the module's calls
    nodes: tuple[str, ...] = ()  # of its exported graph; empty for the module as it is
    inverted: bool = False  # the whole model without this module

    def __str__(self) -> str:
        name = (self.module or "the model") + (f" (call {self.call + 1})" if self.call else "")
        if self.nodes:
            return f"{name}: {', '.join(self.nodes) if len(self.nodes) < 4 else f'{len(self.nodes)} operators'}"
        return f"the model without {name}" if self.inverted else name


@dataclass(frozen=True)
class CallTree:
    """A call of a module, and the calls that it makes."""

    part: Part
    children: tuple[CallTree, ...] = ()

    @property
    def size(self) -> int:
        return 1 + sum(child.size for child in self.children)


@dataclass(frozen=True)
class Request:
    """A question to a worker about one part."""

    case: Case
    part: Part
    folder: Path
    blame: bool = False  # also run the file without the runtime's optimisations
    failure: Result | None = None  # what a reproducer must show


def _probe_of(result: Result) -> str:
    return result.failing_input.words if result.failing_input and result.failing_input.probe else ""


def fails_alike(whole: Result, part: Result) -> bool:
    if (whole.status, whole.stage) != (part.status, part.stage):
        return False
    if _probe_of(part) not in ("", _probe_of(whole)):
        return False
    if whole.status in (Status.MISMATCH, Status.TIMEOUT):
        return True
    ours, theirs = (result.message.partition("\n")[0] for result in (whole, part))
    if whole.status is Status.CRASH:
        return ours == theirs
    if ours.partition(":")[0] != theirs.partition(":")[0] and ours.partition(":")[0].endswith(("Error", "Exception")):
        return False
    # Messages hold file names, sizes and node numbers that change with the cut; the operator that they name does not.
    if operators := set(_OPERATOR.findall(ours)):
        return bool(operators & set(_OPERATOR.findall(theirs)))
    return difflib.SequenceMatcher(None, cause_of(ours), cause_of(theirs)).ratio() > 0.85
