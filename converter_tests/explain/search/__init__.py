"""`explain`: from a failing case to the smallest part of the model that fails in the same way."""

import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace

from ...core.case import Case, Count, Job
from ...core.errors import OutOfTime
from ...core.files import clear
from ...core.finding import FindingKind, Severity
from ...core.model_settings import Weights
from ...core.ownership import make_room, record_case
from ...core.result import Result, Stage, Status
from ...core.status import with_findings
from ...reports.messages import outcome
from ...reports.pictures import without_pictures
from ...run.cache import write_record
from ...run.keeping import folder_clear_of, named_files, with_lasting_answer
from ...run.ledger import Ledger
from ...run.local import finish, preload_for, task_for
from ...run.next_step import failing_sample
from ...run.pool import Outcome, Pool, WorkerTask
from ...run.settings import Settings
from ..part import WORKER, CallTree, Part
from .description import Description, cause_of
from .narrowing import candidates, narrow
from .repairing import is_repairable, repaired
from .searcher import Searcher

_QUIET = 10  # seconds
_WRAP_UP = 120  # seconds past the budget, to describe the best answer so far

NOTHING_TO_EXPLAIN = FindingKind(
    "nothing-to-explain", Severity.NOTE, "nothing to explain: it passed {count} conversions"
)
NO_LAYER = FindingKind("no-layer", Severity.NOTE, "there is no layer to find: the converter is not what failed")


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


def explain_case(
    job: Job, settings: Settings, say: Callable[[str], None], known: Container[object] | None = None
) -> Result:
    """It works in a folder of its own, so that the files of the failure that led here stay.

    `known` is given for a failure among many: a culprit with one of those causes is only named.
    """
    began = time.monotonic()
    own = replace(job, folder=folder_clear_of(job.folder / "explain", named_files([job.case])))
    make_room(own.folder, settings.out)

    def say_when(line: str) -> None:
        say(f"[{time.monotonic() - began:4.0f} s] {line}")

    try:
        preload = [*preload_for([own]), WORKER]
        with Pool(preload, settings.workers, settings.memory, _is_sound, _Ticker(say_when)) as pool:
            searcher = Searcher(own, pool, settings.timeout, say_when)
            result = _explain(searcher, settings, began + settings.budget, known)
        result = without_pictures(with_lasting_answer(job, result, settings.out), own.folder)
    finally:
        shutil.rmtree(own.folder / "search", ignore_errors=True)
        # What a stopped search has found stays the user's, so the next run sets it aside.
        record_case(own.folder, but=[*own.folder.glob("best-so-far.*"), *(own.folder / "fixed").glob("*")])
    result = replace(result, seconds=round(time.monotonic() - began, 2))
    if result.failed and not result.wrong_call:
        write_record(job, result, key="")  # so that no earlier pass is resumed
    return result


class _Ticker:
    """Says now and then how far a worker's long pass has come."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._last = time.monotonic()

    def __call__(self, running: Sequence[tuple[WorkerTask, object, Count]]) -> None:
        counts = [count for *_, count in running if count]
        if counts and time.monotonic() - self._last > _QUIET:
            self._say("  {} of {}".format(*counts[0]))
            self._last = time.monotonic()


def _is_sound(outcome: Outcome) -> bool:
    """A worker in which something failed may be damaged, and would make the next part look guilty."""
    answer = outcome.value[0] if isinstance(outcome.value, tuple) and outcome.value else outcome.value
    return not (isinstance(answer, Result) and answer.failed)


def _explain(searcher: Searcher, settings: Settings, deadline: float, known: Container[object] | None) -> Result:
    job = searcher.job
    searcher.say(f"converting {job.case.model.name} on {job.case.target.label}")
    running = searcher.submit(task_for(job, settings.timeout))
    tree = searcher.ask("call_tree", Part()).value or CallTree(Part())
    ahead = [one.part for one in candidates(tree)[0]]
    while True:
        whole = finish(replace(job, keep=True), searcher.wait(running, meanwhile=ahead)).result
        searcher.history[Part()].append(whole)
        searcher.say(f"the whole model: {outcome(whole)}")
        attempts = len(searcher.history[Part()])
        if whole.failed or attempts >= settings.repeats or time.monotonic() > deadline:
            break
        running = searcher.submit(task_for(job, settings.timeout))
        ahead = []
    if not whole.failed:
        searcher.abandon()
        clear(job.folder, (job.log.name,))
        return with_findings(replace(whole, artifact=None), [NOTHING_TO_EXPLAIN(count=attempts)])
    if is_repairable(job.case, whole):
        searcher.abandon()
        culprit = repaired(searcher, whole, deadline - time.monotonic(), settings.out)
        if culprit:
            return replace(whole, culprit=culprit)
    if job.case.target.rewrites:  # it has named every operator that stands in its way
        return whole
    if whole.status is Status.BLIND or whole.stage is Stage.BUILD or whole.wrong_call:
        return with_findings(whole, [NO_LAYER()])

    searcher.whole = whole
    searcher.deadline = deadline
    replay = _replaying(job.case, whole)
    if replay != job.case:
        searcher.abandon()
        searcher.job = replace(job, case=replay)
        searcher.history = defaultdict(list, {Part(): searcher.history[Part()]})
    best = Part()
    complete = True
    try:
        for best in narrow(tree, searcher.test_with(settings.repeats), searcher.operators):
            searcher.say(f"narrowed to {best}")
    except OutOfTime:
        searcher.abandon()
        complete = False
    searcher.deadline = max(deadline, time.monotonic()) + _WRAP_UP
    return replace(whole, culprit=Description(searcher, best, complete, settings.repeats).find(job, known))


def _replaying(case: Case, failure: Result) -> Case:
    """The case with the weights and the input on which it failed, so that no part is tried on any other."""
    if failure.conditioned_copy not in (None, Status.PASS, Status.BLIND):
        case = replace(case, recipe=replace(case.recipe, weights=Weights.CONDITIONED))
    if failure.failing_input and failure.failing_input.probe:
        case = replace(case, only_probe=failure.failing_input.id)
    elif failure.failing_input:
        case = replace(case, also_held=failure.failing_input.id)
    return case


# `explain` for a selection: its failures are shrunk one after another, within one budget.

_LEAST = 90  # seconds that one failure may take, however many there are


def explain_failures(
    jobs: Sequence[Job], results: Sequence[Result], settings: Settings, ledger: Ledger, say: Callable[[str], None]
) -> list[Result]:
    """The failures, each with its culprit if there was time. Only the first with each cause gets a reproducer."""
    by_key = {job.case.key: job for job in jobs}
    deadline = time.monotonic() + settings.budget
    failures = [one for one in results if one.failed and not one.wrong_call and one.stage is not Stage.BUILD]
    known: set[object] = set()
    for place, failure in enumerate(failures):
        left = deadline - time.monotonic()
        if left <= 0:
            break
        job = by_key[failure.key]
        share = min(left, max(_LEAST, 2 * left / (len(failures) - place)))
        say(f"failure {place + 1} of {len(failures)}")
        job = replace(job, case=failing_sample(job.case, failure))
        answer = explain_case(job, replace(settings, budget=share), say, known)
        if answer.culprit and answer.culprit.reproducer:
            known.add(cause_of(answer, answer.culprit))
        failures[place] = ledger.add(replace(failure, culprit=answer.culprit))
        ledger.save()
    return failures
