"""`explain` for a selection: its failures are shrunk one after another, within one budget."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from ...config.settings import Settings
from ...core.job import Job
from ...core.result import Result, Stage
from ...run.ledger import Ledger
from ...run.next_step import failing_sample
from . import explain_case
from .causes import cause_of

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
