"""Names for pieces of a model, and when two failures count as the same."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..core.case import Job, TargetSpec
from ..core.errors import Fault
from ..core.result import OutputResult, Result

WORKER = "converter_tests.explain.answers"  # the module whose functions workers call
_SAME_SNR = 3  # dB
_SAME_ERROR = 10  # times


@dataclass(frozen=True)
class Part:
    module: str = ""  # empty for the whole model
    call: int = 0  # which of the module's calls
    nodes: tuple[str, ...] = ()  # of its exported graph; empty for the module as it is
    inverted: bool = False  # the whole model without this module
    target: TargetSpec | None = None  # in place of the case's

    def __str__(self) -> str:
        if self.target:
            return f"{replace(self, target=None)}, on {self.target.label}"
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
class PartRequest:
    """A question to a worker about one part."""

    job: Job  # of the whole model
    part: Part
    folder: Path
    blame: bool = False  # also run the file without the runtime's optimisations
    failure: Result | None = None  # what a reproducer must show
    seconds: float = 0  # that a search in the worker may take


def _probe_of(result: Result) -> str:
    return result.failing_input.id if result.failing_input and result.failing_input.probe else ""


def fails_alike(whole: Result, part: Result) -> bool:
    if (whole.status, whole.stage) != (part.status, part.stage):
        return False
    if _probe_of(part) not in ("", _probe_of(whole)):
        return False
    return same_fault(whole.fault, part.fault)


def same_fault(one: Fault | None, other: Fault | None) -> bool:
    if one is None or other is None or one.kind != other.kind:
        return one == other
    # The rest of a message changes with the cut; the operator that it names does not.
    if one.operators:
        return not set(one.operators).isdisjoint(other.operators)
    return difflib.SequenceMatcher(None, one.gist, other.gist).ratio() > 0.85


def same_difference(original: Sequence[OutputResult], again: Sequence[OutputResult]) -> bool:
    """Whether two mismatches of one part on one input are of one kind and about one size."""
    ratios = [min((o.snr_db for o in side if o.snr_db is not None), default=None) for side in (original, again)]
    if ratios[0] is not None and ratios[1] is not None:
        return abs(ratios[0] - ratios[1]) < _SAME_SNR
    wrong = [[output for output in side if output.problem] for side in (original, again)]
    if not all(wrong):  # it was the number of outputs
        return not any(wrong)
    in_values = [all(output.mismatched for output in side) for side in wrong]  # rather than in a shape or a type
    if not all(in_values):
        return not any(in_values)
    # An error as large as the output itself is gross, and how gross often depends on chance.
    errors = [max(min(output.relative_error or 1, 1) for output in side) for side in wrong]
    return max(errors) < _SAME_ERROR * min(errors)
