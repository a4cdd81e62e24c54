"""From a model that a converter refuses or gets wrong, to an equal form of it that converts.

`building` makes the model a list of operators. `trials` learns which of them fail, `methods` propose other forms,
`calls` proves each against PyTorch, and `rewriter` puts them in. The file is always compared with the original model.
"""

import contextlib
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ...case import process
from ...case.converted import unchanged
from ...core.artifact import Port
from ...core.case import Job
from ...core.errors import UsageError, cause_of, describe
from ...core.finding import Finding, FindingKind, Severity
from ...core.result import Result, Rewrite, Stage
from ...core.sample import StreamedInput
from ...core.status import with_findings
from ...inputs.samples import same
from ...model import tracing
from ...model.exporting import is_python_decision, stopping_line
from ...model.flat import Flat, Tensors
from ...model.subject import Subject
from ...targets.flow import Takes
from ...targets.interface import Model
from ...verdict.fixed_sizes import TOO_MANY_ROWS
from ..sizes import with_fixed_sizes
from .building import exported
from .program import Program, ProgramModule
from .rewriter import Blocker, Rewriter, Rewritten
from .trials import Trials

Prepare = Callable[[Model], Model]
Attempt = Callable[[Prepare], Result]  # takes the case through its stages, with the model in that form

_MOST_ATTEMPTS = 12
_EXPORT_ALONE = Rewrite("", "", "", "exported with no write in place, and with its constants folded")

BLOCKER = FindingKind("blocker", Severity.CAUSE, "no rewrite works for {operator} in {subject}{source}\n    {reason}")
NOT_EXPORTED = FindingKind("not-exported", Severity.CAUSE, "nothing can be rewritten: {error}")
OUT_OF_TIME = FindingKind(
    "rewriting-unfinished", Severity.CAUSE, "the search for rewrites ran out of time; give it more with --budget"
)
LEFT_ON_CPU = FindingKind(
    "left-on-cpu", Severity.NOTE, "no rewrite puts {operator} in {subject} on the GPU{source}\n    {reason}"
)


def needs_rewriting(result: Result) -> bool:
    """Whether the float file is to blame for a failure, or the GPU leaves some of it to the CPU."""
    if result.wrong_call or result.stage in (Stage.BUILD, Stage.QUANTIZE):
        return False
    if any(finding.code == TOO_MANY_ROWS.code for finding in result.findings):
        return False
    if result.gpu and result.gpu.refused:
        return True
    return result.blames_converter


def rewritten_file(job: Job, subject: Subject, failure: Result, attempt: Attempt) -> tuple[Result, Prepare]:
    """Return the result of the best form of the model, and how to make that form."""
    process.report((Stage.CONVERT, failure))
    try:
        max_rows = dict(job.case.target.options).get("max_rows")
        start = _start_of(subject.to_convert(), subject, max_rows)
    except UsageError:
        raise
    except Exception as error:
        return _explained(failure, [NOT_EXPORTED(error=_why_not_exported(error))]), unchanged
    with contextlib.closing(Trials(job)) as trials:
        search = _RewriteSearch(subject, start, trials, attempt)
        result = search.run(failure, time.monotonic() + job.budget)
    shutil.rmtree(job.folder / "trials", ignore_errors=True)
    print(f"{trials.conversions} conversions of operators")
    if result.failed and not failure.failed:  # the file was right, though not all on the GPU
        return attempt(unchanged), unchanged
    return result, search.prepare


def _why_not_exported(error: Exception) -> str:
    if is_python_decision(error) and (line := stopping_line(error)):
        return f"the model makes a Python decision on a tensor's values, which no file can hold, at {line}"
    return describe(error)


@dataclass(frozen=True)
class _Start:
    """The model as a program in which no size depends on the data."""

    program: Program
    outputs: tuple[Port, ...]
    rewrites: Sequence[Rewrite]


def _start_of(model: Model, subject: Subject, max_rows: int | None) -> _Start:
    with subject.model.get().called():
        fixed, rewrites = with_fixed_sizes(tracing.in_form(model, Takes.EXPORTABLE), max_rows, subject.every_call())
        return _Start(exported(fixed), fixed.outputs, rewrites)


class _RewriteSearch:
    """Each attempt that fails makes it look closer: at every size of each operator, and then at their neighbours."""

    def __init__(self, subject: Subject, start: _Start, trials: Trials, attempt: Attempt) -> None:
        self._subject = subject
        self._original = subject.model.get()
        self._start = start
        self._trials = trials
        self._attempt = attempt
        self._rewriter = Rewriter(trials, _examples(subject))
        self._rewritten = Rewritten(start.program)

    def prepare(self, model: Model) -> Model:
        start, program = self._start, self._rewritten.program
        if model.module is not self._original:
            start = _start_of(model, self._subject, max_rows=None)  # other weights find other numbers of rows
            program = self._rewriter.replayed(start.program)
        return replace(model, module=Flat(ProgramModule(program), (model.example, {})), outputs=start.outputs)

    def run(self, failure: Result, deadline: float) -> Result:
        result = failure
        tried = None
        blockers: Sequence[Blocker] = ()
        for _ in range(_MOST_ATTEMPTS):
            self._add_example(result)
            self._rewritten = self._rewriter.rewritten(self._start.program)
            blockers = self._rewritten.blockers
            steps = [(step.op, step.results[0] and step.results[0].shape) for step in self._rewritten.program.steps]
            if steps != tried:
                tried = steps
                result = self._attempt(self.prepare)
            if not needs_rewriting(result) or (blockers and _is_due_to(result, blockers)):
                break
            if time.monotonic() > deadline:
                result = _explained(result, [OUT_OF_TIME()]) if result.failed else result
                break
            if not self._trials.is_thorough:
                self._trials.is_thorough = True
                continue
            together = self._rewriter.mend_company(self._rewritten.program, result.stage is Stage.CONVERT)
            if together is not None:
                blockers = blockers or together
                break
        rewrites = tuple(dict.fromkeys([*self._start.rewrites, *self._rewritten.rewrites]))
        result = replace(result, rewrites=rewrites if rewrites or result.failed else (_EXPORT_ALONE,))
        if not needs_rewriting(result):
            return result
        return _explained(result, _findings(blockers, BLOCKER if result.failed else LEFT_ON_CPU))

    def _add_example(self, result: Result) -> None:
        """An operator may be wrong only on the input that the file failed on."""
        failing = result.failing_input.id if result.failing_input else None
        for one in (*map(StreamedInput.of, self._subject.samples), *self._subject.further):
            if one.id == failing and not any(same(one.load(), known) for known in self._rewriter.examples):
                self._rewriter.examples.append(one.load())
                self._trials.forget_the_right()


def _examples(subject: Subject) -> list[Tensors]:
    """Return the first input, and one on which each dynamic axis has another size."""
    first = subject.samples[0].inputs
    chosen = {id(first): first}
    for index, axes in subject.dynamic_axes.items():
        for axis in axes:
            others = (
                one.inputs for one in subject.samples if one.inputs[index].shape[axis] != first[index].shape[axis]
            )
            other = next(others, first)
            chosen[id(other)] = other
    return list(chosen.values())


def _is_due_to(result: Result, blockers: Sequence[Blocker]) -> bool:
    """Whether looking closer would only find one of these again."""
    if not result.failed:
        return True
    return any(
        cause_of(blocker.reason.partition(";")[0]) == cause_of(result.message.partition(";")[0]) for blocker in blockers
    )


def _findings(blockers: Iterable[Blocker], kind: FindingKind) -> Iterator[Finding]:
    """One for each line of the model, however often it is called."""
    seen = set()
    for blocker in blockers:
        place = blocker.step.place
        if (key := (blocker.step.name, place.source or place.module)) not in seen:
            seen.add(key)
            source = f", at {place.source}" if place.source else ""
            yield kind(
                place.module or "the model's forward", operator=blocker.step.name, source=source, reason=blocker.reason
            )


def _explained(result: Result, findings: Iterable[Finding]) -> Result:
    findings = list(findings)
    causes = [finding.message for finding in findings if finding.severity is Severity.CAUSE and result.failed]
    return replace(with_findings(result, findings), message="\n".join(filter(None, [result.message, *causes])))
