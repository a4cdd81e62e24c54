"""Once the search has ended: where the part is, who is at fault, what else fails, a fix, and a reproducer."""

import contextlib
import re
import shutil
from collections.abc import Container, Iterable
from dataclasses import replace

from ... import targets
from ...core.case import Job, TargetSpec
from ...core.errors import NoOutputs, OutOfTime
from ...core.files import clear
from ...core.result import Culprit, Result, Stage, Status
from ...reports.messages import outcome, rewrite_lines
from ...run.local import finish, task_for
from ..part import Part
from .searcher import Searcher

# Groups explained failures, so that a hunt ends with distinct faults and not with failing seeds.

# Operators that only carry values to the faulty one.
_NEUTRAL = {"clone", "contiguous", "alias", "detach"}


def cause_of(result: Result, culprit: Culprit) -> tuple[object, ...] | None:
    """Equal for failures that one rewrite cures, or else whose smallest failing parts have the same operators.

    None where the search did not end.
    """
    if culprit.cause:
        return result.target, culprit.cause
    if not culprit.complete or not culprit.ops:
        return None
    names = {match[1].rstrip("_") for line in culprit.ops if (match := re.match(r"(?:\w+\.)?(\w+)", line))}
    return result.target, result.status, result.stage, *sorted(names - _NEUTRAL)


def distinct(results: Iterable[Result]) -> list[list[Result]]:
    """The explained ones by cause, commonest first. In each group, one with a reproducer comes first."""
    groups: dict[object, list[Result]] = {}
    for result in results:
        if result.culprit:
            groups.setdefault(cause_of(result, result.culprit) or result.key, []).append(result)
    ordered = (sorted(group, key=lambda one: not (one.culprit and one.culprit.reproducer)) for group in groups.values())
    return sorted(ordered, key=lambda group: -len(group))


# From a culprit to a way round it. Nothing is advised that the part has not been seen to pass with.


def workaround(searcher: Searcher, part: Part, attempts: int) -> TargetSpec | None:
    """Return the target with one option changed, if the part passes on it."""
    others = targets.workarounds(searcher.job.case.target)
    return next((target for target in others if passes(searcher, replace(part, target=target), attempts)), None)


def rewriting_job(job: Job) -> Job | None:
    """Return the whole case with `rewrite=true`, if its target has that option."""
    spec = job.case.target
    if spec.file or "rewrite" not in targets.flow_of(spec).options:
        return None
    target = targets.make_spec(spec.name, {**dict(spec.options), "rewrite": True}, spec.typed)
    return replace(job, case=replace(job.case, target=target), folder=job.folder / "rewritten", keep=True)


def with_rewrites(culprit: Culprit, rewritten: Result) -> Culprit:
    """The operators that were rewritten on the culprit's own line are its cause."""
    if not rewritten:
        return culprit
    own = {one.operator for one in rewritten.rewrites if one.source and one.source == culprit.source}
    fix = "\n".join([f"convert with --target {rewritten.target}", *rewrite_lines(rewritten.rewrites)])
    return replace(culprit, fix=fix, cause=", ".join(sorted(own)), fixes_model=True, fixed_file=rewritten.artifact)


def passes(searcher: Searcher, part: Part, attempts: int) -> bool:
    for _ in range(attempts):
        searcher.try_part(part)
        searcher.settle([part])
        if searcher.history[part][-1].status is not Status.PASS:
            return False
    return True


def same_line_again(searcher: Searcher, part: Part, attempts: int) -> str:
    """A note, if the model passes without the other calls of the culprit's own operators on its own lines."""
    count, rest = searcher.ask("same_lines", part).value or (0, ())
    if count > 1 and (not rest or passes(searcher, Part(nodes=rest), attempts)):
        return f"the other faults are this same line again: it runs {count} times, and the rest of the model passes"
    return ""


class Description:
    """Each finding is added as it comes, so that running out of time loses only the rest."""

    def __init__(self, searcher: Searcher, part: Part, complete: bool, repeats: int) -> None:
        assert searcher.whole is not None
        self._searcher = searcher
        self._whole = searcher.whole
        self._part = part
        self._repeats = repeats
        self._failure = searcher.failures(part)[0]
        self._culprit = Culprit(part.module, error=self._failure.message, complete=complete)
        if not complete:
            self._note("the time limit ended the search, so a smaller part may fail too; see --budget")
        elif part == Part():
            self._note("nothing smaller than the whole model fails in the same way", _untried(searcher))

    def find(self, job: Job, known: Container[object] | None) -> Culprit:
        """`job` is the whole case. `known` is given for a failure among many: one with a known cause is only named."""
        self._searcher.say("looking for a fix and for other faults, and writing the reproducer")
        with contextlib.suppress(OutOfTime):
            self._locate()
            if known is not None:
                self._rewrite(job)
            cause = cause_of(self._whole, self._culprit)
            if known and cause and cause in known:
                self._note("another failure with this cause has the reproducer")
                return self._with_blame()
            self._examine()
            if known is None:
                self._look_for_the_same_line()
                self._rewrite(job)
            if self._is_fixable and not self._culprit.fix:
                self._change_an_option()
        return self._with_blame()

    @property
    def _is_fixable(self) -> bool:
        return self._culprit.complete and "model" not in (self._culprit.blame, self._blamed.blame)

    def _note(self, *notes: str) -> None:
        self._culprit = replace(self._culprit, notes=(*self._culprit.notes, *filter(None, notes)))

    @property
    def _attempts(self) -> int:
        """Conversions that something must pass before it counts as sound."""
        return 2 * self._repeats if self._searcher.intermittent else 1

    def _locate(self) -> None:
        located = self._searcher.ask("locate", self._part, failure=replace(self._failure, culprit=self._culprit)).value
        if located:
            self._culprit = replace(
                self._culprit, module=located.module, ops=located.ops, source=located.source, blame=located.blame
            )
            self._note(*located.notes)

    def _rewrite(self, whole: Job) -> None:
        job = rewriting_job(whole)
        if job and self._is_fixable:
            clear(job.folder)
            task = self._searcher.submit(task_for(job, self._searcher.timeout))
            rewritten = finish(job, self._searcher.wait(task)).result
            self._culprit = with_rewrites(self._culprit, rewritten)
            if not rewritten:
                shutil.rmtree(job.folder)

    def _change_an_option(self) -> None:
        target = workaround(self._searcher, self._part, max(self._attempts, self._repeats))
        if target:
            self._culprit = replace(self._culprit, fix=f"convert with --target {target.label}")
            fixed = passes(self._searcher, Part(target=target), self._attempts)
            self._culprit = replace(self._culprit, fixes_model=fixed)

    def _examine(self) -> None:
        searcher = self._searcher
        part = self._part
        rests = self._rests() if self._culprit.complete else []
        for _ in range(max(self._repeats - len(searcher.history[part]), 1)):
            searcher.try_part(part, blame=True)
        for rest in rests:
            searcher.try_part(rest)
        searcher.settle([part])
        for _ in range(3 * self._repeats):  # only a conversion that fails can say who is at fault
            if searcher.intermittent and not any(result.culprit for result in searcher.failures(part)):
                searcher.try_part(part, blame=True)
                searcher.settle([part])
        if "model" not in (self._culprit.blame, self._blamed.blame):  # otherwise there is nothing to report upstream
            failure = replace(self._failure, culprit=replace(self._culprit, attempts=self._attempts))
            written = searcher.ask("write_reproducer", part, failure=failure)
            folder, note = written.value or (None, f"no reproducer could be written: {written.detail}")
            self._culprit = replace(self._culprit, reproducer=folder)
            self._note(note)
        searcher.settle(rests)
        if rests:
            remain, note = self._others(rests)
            self._culprit = replace(self._culprit, others_remain=remain)
            self._note(note)

    def _rests(self) -> list[Part]:
        """Parts that together hold everything but the culprit."""
        part = self._part
        rests = [Part(part.module, part.call, inverted=True)] if part.module else []
        if part.nodes:
            listed = self._searcher.operators(replace(part, nodes=()))
            rests.append(replace(part, nodes=tuple(name for name in listed if name not in part.nodes)))
        return rests

    def _others(self, rests: list[Part]) -> tuple[bool | None, str]:
        self._searcher.first_failing(rests, self._attempts)
        results = [one for rest in rests for one in self._searcher.history[rest] if one.status is not Status.BLIND]
        for result in results:
            if result.failed and result.stage is not Stage.BUILD:
                return True, f"without this part: {outcome(result)}: {result.message.partition(chr(10))[0]}"
        # A rest without outputs is empty: the part was all that the model does.
        unbuilt = [one for one in results if one.failed and not _is_empty(one)]
        if unbuilt:
            return None, f"the rest of the model could not be run alone: {unbuilt[0].message}"
        return False, ""

    def _look_for_the_same_line(self) -> None:
        note = same_line_again(self._searcher, self._part, self._attempts) if self._culprit.others_remain else ""
        if note:
            self._culprit = replace(self._culprit, same_line=True)
            self._note(note)

    @property
    def _blamed(self) -> Culprit:
        return next((result.culprit for result in self._searcher.failures(self._part) if result.culprit), Culprit(""))

    def _with_blame(self) -> Culprit:
        failures = self._searcher.failures(self._part)
        blamed = self._blamed
        if any(result.quantization and result.quantization.out_of_range for result in failures):
            note = "its values leave the range of float16, which no runtime can help"
            blamed = Culprit("", blame="model", notes=(note,))
        elif self._culprit.blame == "model":
            blamed = Culprit("", blame="model")
        elif self._whole.stage in (Stage.CONVERT, Stage.QUANTIZE, Stage.CHECK):
            blamed = replace(blamed, blame="converter")
        elif self._failure.quantization and not self._failure.quantization.float_failed:
            blamed = _of_reduced_precision(self._failure)
        self._note(*blamed.notes)
        attempts = len(self._searcher.history[self._part])
        source = blamed.source or self._culprit.source
        return replace(self._culprit, failures=len(failures), attempts=attempts, blame=blamed.blame, source=source)


def _untried(searcher: Searcher) -> str:
    """A note on the parts that could not be built, since the fault may lie in any of them."""
    unbuilt = [results[0] for results in searcher.history.values() if results and results[0].stage is Stage.BUILD]
    return f"{len(unbuilt)} of its parts could not be run alone: {unbuilt[0].message}" if unbuilt else ""


def _of_reduced_precision(failure: Result) -> Culprit:
    """The float file is right, so the findings tell who spoilt it."""
    codes = {finding.code for finding in failure.findings}
    if "weights-not-rounded" in codes:
        return Culprit("", blame="converter", notes=("the quantizer's weights are not the float file's, rounded",))
    if "bias-overflow" in codes:
        return Culprit("", blame="converter", notes=("the quantizer has overflowed a bias",))
    if "layer-arithmetic" in codes:
        return Culprit("", blame="runtime", notes=("a layer does not compute what its weights and scales say",))
    return Culprit("", blame="precision", notes=("the float file is right, and so is each layer's arithmetic",))


def _is_empty(result: Result) -> bool:
    return bool(result.fault and result.fault.kind == NoOutputs.__name__)
