"""What the checks beside the outputs' budget have to say."""

import contextlib
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from ...compare.verdict import Verdict
from ...core.errors import describe
from ...core.result import Status


@dataclass
class Findings:
    faults: list[str] = field(default_factory=list)  # each makes the case a mismatch
    causes: list[str] = field(default_factory=list)  # they only explain one
    blind: str = ""  # why a pass would prove nothing
    out_of_range: bool = False  # of float16
    notes: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def trying(self, what: str) -> Iterator[None]:
        """A file that runs may still not let us look inside. Then the user is told what was left out."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.unchecked.append(f"{what}, which could not be measured: {describe(error)}")

    def added_to(self, verdict: Verdict) -> Verdict:
        verdict = replace(verdict, notes=(*verdict.notes, *self.notes), unchecked=(*self.unchecked, *verdict.unchecked))
        if verdict.status is Status.MISMATCH or self.faults:
            earlier = [verdict.message] if verdict.status is Status.MISMATCH else []
            return replace(verdict, status=Status.MISMATCH, message="\n".join([*earlier, *self.faults, *self.causes]))
        return replace(verdict, status=Status.BLIND, message=self.blind) if self.blind else verdict
