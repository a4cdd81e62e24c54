"""What is printed when a run ends."""

import sys

from ..core.result import Status
from ..core.store import Report
from . import messages
from .messages import details, pass_summary, result_text, tally

_FULL_TABLE = 40  # past this many results, the table holds the failures alone
_FULL_DETAILS = 50


def print_summary(report: Report, plain: bool = False) -> None:
    results = report.results
    failures = [result for result in results if result.failed]
    few = len(results) <= _FULL_TABLE
    listed = results if few else failures[:_FULL_DETAILS]
    if len(listed) > 1 and not plain and sys.stdout.isatty():
        from .terminal import print_table  # Rich takes a while to import, and only a terminal needs it

        print_table(listed)
    for result in listed:
        if len(results) == 1 or details(result, for_terminal=True):
            print(f"\n{result_text(result)}")
    if len(failures) > _FULL_DETAILS:
        print(f"\n{len(failures) - _FULL_DETAILS} more failures are in the reports")
    lines = pass_summary(results)
    if lines and not few:
        print("\n" + "\n".join(lines))
    partly = sum(result.status is Status.PASS and bool(result.unchecked) for result in results)
    ending = f"; {partly} passed with something not checked" if partly else ""
    samples = messages.sample_counts(results)
    if samples:
        print(f"\nsamples and graphs: {samples}", end="")
    print(f"\n{tally(report.with_missing().results)}{ending}")
