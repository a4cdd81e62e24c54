"""`explain`: from a failing case to the smallest part of the model that fails in the same way."""

import contextlib
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace

from ...config.settings import Settings
from ...core.case import Case, Weights
from ...core.errors import NoOutputs
from ...core.files import clear
from ...core.job import Job
from ...core.result import Culprit, Result, Stage, Status
from ...reports.messages import outcome
from ...run.cache import write_record
from ...run.ledger import Ledger
from ...run.local import finish, preload_for, task_for
from ...run.pool import Outcome, Pool
from ..part import CallTree, Part
from .causes import cause_of
from .narrowing import candidates, narrow
from .prober import OutOfTime, Prober

_WORKER = "converter_tests.explain.probes"
_WRAP_UP = 120  # seconds past the budget, to describe the best answer so far


def explain_all(
    jobs: Sequence[Job], settings: Settings, ledger: Ledger, say: Callable[[str], None]
) -> Iterator[Result]:
    """Each answer joins the results that the ledger holds. A known failure stays one, however its search ends."""
    earlier = {job.case.key: ledger.of_others(job.case.key) for job in jobs}
    waiting = {key for key, results in earlier.items() if not any(result.failed for result in results)}
    ledger.expect(waiting)
    ledger.save()
    ledger.refresh(now=True)
    for job in jobs:
        result = explain_case(job, settings, say)
        if not (result.wrong_call and earlier[result.key]):
            ledger.add(result)
        waiting.discard(result.key)
        ledger.expect(waiting)
        ledger.save()
        yield result


def explain_case(job: Job, settings: Settings, say: Callable[[str], None], known: Container[object] = ()) -> Result:
    """It works in a folder of its own, so that the files of the failure that led here stay.

    A culprit whose cause is `known` is only named.
    """
    began, own = time.monotonic(), replace(job, folder=job.folder / "explain")
    clear(own.folder)
    try:
        with Pool([*preload_for([own]), f"{_WORKER}.probe"], settings.workers, settings.memory, _is_sound) as pool:
            prober = Prober(
                own, pool, settings.timeout, lambda line: say(f"[{time.monotonic() - began:4.0f} s] {line}")
            )
            result = _explain(prober, settings, began + settings.budget, known)
    finally:
        shutil.rmtree(own.folder / "search", ignore_errors=True)
    result = replace(result, seconds=round(time.monotonic() - began, 2))
    if result.failed and not result.wrong_call:
        write_record(job, result, key="")  # so that no earlier pass is resumed
    return result


def _is_sound(outcome: Outcome) -> bool:
    """A worker in which something failed may be damaged, and would make the next part look guilty."""
    answer = outcome.value[0] if isinstance(outcome.value, tuple) and outcome.value else outcome.value
    return not (isinstance(answer, Result) and answer.failed)


def _explain(prober: Prober, settings: Settings, deadline: float, known: Container[object]) -> Result:
    job = prober.job
    prober.say(f"converting {job.case.model.name} on {job.case.target.label}")
    running = prober.submit(task_for(job, settings.timeout))
    surveyed = prober.wait(prober.start(f"{_WORKER}.probe:survey", Part()))
    tree: CallTree = surveyed.value or CallTree(Part())
    ahead = [one.part for one in candidates(tree)[0]]
    while True:
        whole = finish(replace(job, keep=True), prober.wait(running, meanwhile=ahead)).result
        prober.history[Part()].append(whole)
        prober.say(f"the whole model: {outcome(whole)}")
        attempts = len(prober.history[Part()])
        if whole.failed or attempts >= settings.repeats or time.monotonic() > deadline:
            break
        running, ahead = prober.submit(task_for(job, settings.timeout)), []
    if not whole.failed:
        prober.abandon()
        clear(job.folder, (job.log.name,))
        return replace(
            whole, artifact=None, notes=(*whole.notes, f"nothing to explain: it passed {attempts} conversions")
        )
    if whole.status is Status.BLIND or whole.stage is Stage.BUILD or whole.wrong_call:
        return replace(whole, notes=(*whole.notes, "there is no layer to find: the converter is not what failed"))

    prober.whole, prober.deadline = whole, deadline
    if (replay := _replaying(job.case, whole)) != job.case:
        prober.abandon()
        prober.job = replace(job, case=replay)
        prober.history = defaultdict(list, {Part(): prober.history[Part()]})
    best, complete = Part(), True
    try:
        for best in narrow(prober, tree, settings.repeats):
            prober.say(f"narrowed to {best}")
    except OutOfTime:
        prober.abandon()
        complete = False
    prober.deadline = max(deadline, time.monotonic()) + _WRAP_UP
    return replace(whole, culprit=_describe(prober, best, complete, settings.repeats, known))


def _replaying(case: Case, failure: Result) -> Case:
    """The case with the weights and the probe on which it failed, so that no part is tried on any other."""
    if failure.conditioned_copy not in (None, Status.PASS):
        case = replace(case, recipe=replace(case.recipe, weights=Weights.CONDITIONED))
    if failure.failing_input and failure.failing_input.probe:
        case = replace(case, only_probe=failure.failing_input.words)
    return case


def _describe(prober: Prober, part: Part, complete: bool, repeats: int, known: Container[object]) -> Culprit:
    """Each finding is added as it comes, so that running out of time loses only the rest."""
    whole = prober.whole
    assert whole is not None
    notes = [] if complete else ["the time budget ended the search, so a smaller part may fail too; see --budget"]
    if complete and part == Part():
        notes.append("nothing smaller than the whole model fails in the same way")
    failure = prober.failures(part)[0]
    culprit = Culprit(part.module, error=failure.message, complete=complete)
    prober.say("writing and running the reproducer, and looking for other faults")
    with contextlib.suppress(OutOfTime):
        located = prober.wait(prober.start(f"{_WORKER}.probe:locate", part)).value or culprit
        culprit = replace(culprit, module=located.module, ops=located.ops, source=located.source)
        notes += located.notes
        if (cause := cause_of(whole, culprit)) and cause in known:
            culprit = replace(culprit, failures=len(prober.failures(part)), attempts=len(prober.history[part]))
            return replace(culprit, notes=(*notes, "another failure with these operators has the reproducer"))
        writing = prober.start(f"{_WORKER}.reproducer:write", part, failure=replace(failure, culprit=culprit))
        rests = _rests(prober, part) if complete else []
        for rest in rests:
            prober.probe(rest)
        for _ in range(max(repeats - len(prober.history[part]), 1)):
            prober.probe(part, blame=True)
        written = prober.wait(writing)
        folder, note = written.value or (None, f"no reproducer could be written: {written.detail}")
        culprit = replace(culprit, reproducer=folder)
        notes += filter(None, [note])
        prober.settle([part, *rests])
        for _ in range(3 * repeats):  # only a conversion that fails can say who is at fault
            if prober.intermittent and not any(result.culprit for result in prober.failures(part)):
                prober.probe(part, blame=True)
                prober.settle([part])
        if complete:
            remain, note = _others(prober, rests, 2 * repeats if prober.intermittent else 1)
            culprit = replace(culprit, others_remain=remain)
            notes += filter(None, [note])
    failures = prober.failures(part)
    blamed = next((result.culprit for result in failures if result.culprit), Culprit(""))
    blame = "converter" if whole.stage in (Stage.CONVERT, Stage.QUANTIZE, Stage.CHECK) else blamed.blame
    if any(result.quantization and result.quantization.out_of_range for result in failures):
        blamed = Culprit("", notes=("its values leave the range of float16, which no runtime can help",))
        blame = "model"
    notes += blamed.notes
    return replace(culprit, failures=len(failures), attempts=len(prober.history[part]), blame=blame, notes=tuple(notes))


def _rests(prober: Prober, part: Part) -> list[Part]:
    """Parts that together hold everything but `part`."""
    rests = [Part(part.module, part.call, inverted=True)] if part.module else []
    if part.nodes:
        listed = prober.wait(prober.start(f"{_WORKER}.probe:operators", replace(part, nodes=())))
        rests.append(replace(part, nodes=tuple(name for name in listed.value or () if name not in part.nodes)))
    return rests


def _others(prober: Prober, rests: list[Part], attempts: int) -> tuple[bool | None, str]:
    prober.first_failing(rests, attempts)
    results = [result for rest in rests for result in prober.history[rest] if result.status is not Status.BLIND]
    for result in results:
        if result.failed and result.stage is not Stage.BUILD:
            return True, f"without this part: {outcome(result)}: {result.message.partition(chr(10))[0]}"
    # A rest without outputs is empty: the part was all that the model does.
    if unbuilt := [one for one in results if one.failed and not (one.fault and one.fault.kind == NoOutputs.__name__)]:
        return None, f"the rest of the model could not be run alone: {unbuilt[0].message}"
    return False, ""
