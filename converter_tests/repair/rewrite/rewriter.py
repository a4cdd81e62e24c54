"""Replaces each operator that the converter fails on with the first proven form whose own operators it can do."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from ...core.result import Rewrite
from ...model.flat import Tensors
from .building import Builder
from .calls import StepCall
from .methods import METHODS
from .methods.table import NotApplicable
from .program import Program, Step, Values, filled
from .trials import Piece, Problem, Trials

_DEPTH = 7  # of forms within forms
_JOINTS = ("view_as_real", "view_as_complex")  # with reshapes, they vanish between forms
_FEW = 8  # steps, which are left out of a failing stretch one by one


@dataclass(frozen=True)
class Blocker:
    """An operator that fails, and has no form that works."""

    step: Step
    reason: str


@dataclass
class Rewritten:
    program: Program
    rewrites: list[Rewrite] = field(default_factory=list)
    blockers: list[Blocker] = field(default_factory=list)


class _Forms:
    """The proven forms of one step. Each is made when it is first asked for."""

    def __init__(self) -> None:
        self.freezes_an_axis = False
        self._made: list[tuple[str, Program]] = []
        self._tried = 0

    def of(self, call: StepCall) -> Iterator[tuple[str, Program]]:
        yield from list(self._made)
        if self._tried < 0:
            return
        for number, (words, program) in enumerate(_proposals(call, self._tried), self._tried + 1):
            self._tried = number
            if program and call.equals(program):
                self._made.append((words, program))
                yield words, program
            elif program and call.sizes_vary and call.equals(program, examples=slice(1)):
                self.freezes_an_axis = True
        self._tried = -1


def _proposals(call: StepCall, skipped: int) -> Iterator[tuple[str, Program | None]]:
    """Yield each form past the first few. A method is shown operators that it was not made for, so it may raise."""
    numbers = itertools.count()
    for method in METHODS:
        try:
            forms = list(method(call))
        except Exception as error:
            _log(call, method.__name__, error)
            continue
        for words, form in forms:
            if next(numbers) < skipped:
                continue
            try:
                program = call.as_program(form)
            except Exception as error:
                _log(call, words, error)
                program = None
            yield words, program


def _log(call: StepCall, method: str, error: Exception) -> None:
    if not isinstance(error, NotApplicable):
        print(f"{call.step.op}: {method} does not apply: {str(error)[:200]!r}")


class Rewriter:
    def __init__(self, trials: Trials, examples: Sequence[Tensors]) -> None:
        self.examples = list(examples)
        self._trials = trials
        self._forms: dict[object, _Forms] = defaultdict(_Forms)
        self._chosen: dict[object, tuple[str, Program] | None] = {}  # in this pass
        # The kinds that fail only beside other operators, each with the number of its forms that did not help.
        self._in_company: dict[str, tuple[Problem, int]] = {}

    @torch.no_grad()
    def rewritten(self, program: Program, examples: Sequence[Values] = ()) -> Rewritten:
        """What has not been tried is taken to work, so each pass asks about the forms that the last one chose."""
        while True:
            self._chosen.clear()
            rewritten = self._pass(program, examples or self._inputs_of(program), ())
            if not self._trials.learn():
                return rewritten

    @torch.no_grad()
    def replayed(self, program: Program) -> Program:
        """Rewrite the same model with other weights, by what is already known."""
        self._chosen.clear()
        return self._pass(program, self._inputs_of(program), ()).program

    def _inputs_of(self, program: Program) -> list[Values]:
        return [dict(zip(program.inputs, example, strict=True)) for example in self.examples]

    def _pass(self, program: Program, examples: Sequence[Values], above: tuple[str, ...]) -> Rewritten:
        rewritten = Rewritten(program)
        builder = Builder()
        stand_ins: Values = {value: value for value in program.inputs}
        for call in _calls(program, examples):
            step = call.step
            problem = self._problem(call)
            if problem and (call.identity, above) not in self._chosen:
                self._chosen[call.identity, above] = self._replacement(call, above)
            found = self._chosen[call.identity, above] if problem else None
            if found:
                outputs = builder.inline(found[1], [stand_ins[value] for value in call.tensors], step.place)
                stand_ins.update(zip(step.writes, outputs, strict=True))
                rewritten.rewrites.append(Rewrite(step.place.module, step.name, step.place.source, found[0]))
                continue
            if problem:
                frozen = (
                    "; its rewrite would freeze a dynamic axis" if self._forms[call.identity].freezes_an_axis else ""
                )
                rewritten.blockers.append(Blocker(step, problem.reason + frozen))
                if above:
                    return rewritten
            stand_ins.update(builder.add_like(step, stand_ins, step.place))
        rewritten.program = builder.program(program.inputs, filled(program.outputs, stand_ins))
        return rewritten

    def _problem(self, call: StepCall) -> Problem:
        step = call.step
        is_plain_reshape = step.name == "reshape" and not call.result.is_complex()
        if is_plain_reshape or step.name in _JOINTS or not (call.tensors and all(value.dtype for value in step.writes)):
            return Problem()
        if call.kind in self._in_company:
            return self._in_company[call.kind][0]
        return self._trials.problem(call)

    def _replacement(self, call: StepCall, above: tuple[str, ...]) -> tuple[str, Program] | None:
        if call.configuration in above or len(above) >= _DEPTH:
            return None
        skipped = self._in_company.get(call.kind, (None, 0))[1]
        for words, form in self._forms[call.identity].of(call):
            operands = [dict(zip(form.inputs, map(values.get, call.tensors), strict=True)) for values in call.operands]
            inner = self._pass(form, operands, (*above, call.configuration))
            if not inner.blockers and (skipped := skipped - 1) < 0:
                return words, inner.program
        return None

    @torch.no_grad()
    def mend_company(self, program: Program, is_refusal: bool) -> Sequence[Blocker] | None:
        """For a program that fails though each of its operators is right alone, as when an optimiser joins two.

        Find the fewest steps that fail together, and a form of one of them with which they pass. Return None if there
        is one, and otherwise those steps, as far as they were found.
        """

        def problem_of(stretch: Program, examples: Sequence[Values]) -> Problem:
            return self._trials.problems([Piece.of(stretch, examples)])[0]

        def fails(steps: Sequence[Step]) -> Problem:
            stretch = program.cut(steps)
            problem = problem_of(stretch, self._reaching(program, stretch)) if stretch.outputs else Problem()
            return problem if problem.is_refusal or not is_refusal else Problem()

        if not fails(program.steps):
            return ()
        steps = _fewest_failing(program.steps, fails)
        problem = fails(steps)
        stretch = program.cut(steps)
        examples = self._reaching(program, stretch)
        for call in reversed(list(_calls(stretch, examples))):
            if call.step.name == "reshape" or call.kind in self._in_company:
                continue
            for skipped in itertools.count():
                self._in_company[call.kind] = problem, skipped
                changed = self.rewritten(stretch, examples)
                if any(blocker.step is call.step for blocker in changed.blockers):
                    break
                if not problem_of(changed.program, examples):
                    return None
            del self._in_company[call.kind]
        return [Blocker(step, problem.reason) for step in steps if step.name != "reshape"]

    def _reaching(self, program: Program, stretch: Program) -> list[Values]:
        """Return the values of a stretch's inputs, in each example."""
        before = Program(program.inputs, program.steps[: program.steps.index(stretch.steps[-1])], stretch.inputs)
        return [dict(zip(stretch.inputs, before.run(example), strict=True)) for example in self.examples]


def _calls(program: Program, examples: Sequence[Values]) -> Iterator[StepCall]:
    running = [dict(values) for values in examples]
    for step in program.walk(running):
        call = StepCall.of(step, running)
        for values, results in zip(running, call.results, strict=True):
            values.update(results)
        yield call


def _fewest_failing(steps: Sequence[Step], fails: Callable[[Sequence[Step]], object]) -> Sequence[Step]:
    """Return the shortest stretch that fails. All of `steps` do."""
    end = bisect.bisect_left(range(len(steps)), True, 1, key=lambda end: bool(fails(steps[:end])))
    start = bisect.bisect_left(range(end), True, 1, key=lambda start: not fails(steps[start:end])) - 1
    kept = list(steps[start:end])
    for step in kept[1:-1] if len(kept) <= _FEW else ():
        fewer = [other for other in kept if other is not step]
        kept = fewer if fails(fewer) else kept
    return kept
