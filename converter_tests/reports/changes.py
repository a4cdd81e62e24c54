"""What changed between two runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

from ..core.result import Result, Status, Support
from ..core.store import SELECTION, Report
from ..core.text import printable
from .messages import indented, outcome

# Below this, an error is rounding, and its ratio to another means nothing.
_ROUNDING = 1e-6
_METRIC_DROP = 0.005  # of a task's metric. On the same inputs, less is a few near-ties that fell the other way


class Kind(Enum):
    """The headings of a diff, in the order in which they are printed."""

    NOT_COMPARABLE = "Not comparable"
    NEW_FAILURE = "New failures"
    NOW_WRONG = "Wrong results where there was another failure"
    NOW_SKIPPED = "Passes that are newly skipped"
    LOST_SUPPORT = "Lost support"
    TASK_DROPPED = "Metrics that dropped"
    GROWN = "Errors that grew"
    UNFINISHED = "Without a result in the new run"
    FIXED = "Fixes"
    CHANGED = "Failing in another way"
    STILL_FAILING = "Still failing"
    VANISHED = "Vanished, or failures that are newly skipped"
    ADDED = "New passes"
    PACKAGE = "Packages"


_HARMLESS = (Kind.FIXED, Kind.CHANGED, Kind.STILL_FAILING, Kind.VANISHED, Kind.ADDED, Kind.PACKAGE)


@dataclass(frozen=True)
class Change:
    kind: Kind
    text: str

    @property
    def is_regression(self) -> bool:
        return self.kind not in _HARMLESS


def render(changes: Sequence[Change]) -> str:
    blocks = []
    for kind in Kind:
        lines = [change.text for change in changes if change.kind is kind]
        if lines:
            blocks.append(indented(f"{kind.value} ({len(lines)}):", lines))
    return printable("\n\n".join(blocks)) or "No changes."


def compare_runs(old: Report, new: Report, factor: float, snr_drop: float) -> list[Change]:
    before = {result.key: result for result in old.results if result.status is not Status.SKIPPED}
    after = {result.key: result for result in new.results}
    missing = {result.key for result in new.missing}
    changes = [Change(Kind.UNFINISHED, _unfinished(one)) for one in sorted(new.missing, key=lambda one: one.key)]
    if not any(result.key in before for result in new.results if result.status is not Status.SKIPPED):
        changes.append(Change(Kind.NOT_COMPARABLE, "no case ran in both"))
    if _shard(new) not in ("", _shard(old)):
        text = f"the new run is only shard {_shard(new)}; merge the shards with `converter-tests report` first"
        changes.append(Change(Kind.NOT_COMPARABLE, text))
    for key in sorted((before.keys() - missing) | after.keys()):
        for kind, text in _changes_of_case(before.get(key), after.get(key), factor, snr_drop):
            changes.append(Change(kind, f"{' on '.join(key)}: {text}"))
    return [*changes, *_lost_support(old, new), *_packages(old, new)]


def _unfinished(result: Result) -> str:
    return result.message if result.key == SELECTION else " on ".join(filter(None, result.key))


def _shard(report: Report) -> str:
    """Return words such as "2/8", or nothing for a whole run."""
    shard = report.environment.get("shard")
    if not isinstance(shard, dict) or shard.get("count") == 1:
        return ""
    return f"{shard.get('index')}/{shard.get('count')}"


def _changes_of_case(
    was: Result | None, now: Result | None, factor: float, snr_drop: float
) -> Iterator[tuple[Kind, str]]:
    """`was` is None for a case that did not run before, and `now` for one that is no longer selected."""
    if now is None or now.status is Status.SKIPPED:
        if was is not None and now is not None and not was.failed:
            yield Kind.NOW_SKIPPED, now.message
        elif was is not None:
            yield Kind.VANISHED, f"was {outcome(was)}"
    elif now.failed and (was is None or not was.failed):
        first_line = now.message.partition("\n")[0]
        yield Kind.NEW_FAILURE, f"{outcome(now)}: {first_line}"
    elif was is None:
        yield Kind.ADDED, outcome(now)
    elif was.failed and not now.failed:
        yield Kind.FIXED, f"was {outcome(was)}"
    elif (was.status, was.stage) != (now.status, now.stage):
        # A refusal tells its user. A wrong file does not, so it is worse.
        is_worse = now.status is Status.MISMATCH and was.status is not Status.MISMATCH
        yield Kind.NOW_WRONG if is_worse else Kind.CHANGED, f"{outcome(was)} -> {outcome(now)}"
    else:
        if now.failed:
            yield Kind.STILL_FAILING, outcome(now)
        for line in _drops(was, now):
            yield Kind.TASK_DROPPED, line
        for line in _growth(was, now, factor, snr_drop):
            yield Kind.GROWN, line


def _lost_support(old: Report, new: Report) -> Iterator[Change]:
    """A refusal fails no test, so without this a converter could drop an operator unnoticed."""
    earlier = {(result.key, one.number, one.call): one.support for result in old.results for one in result.trials}
    for result in new.results:
        for trial in result.trials:
            was = earlier.get((result.key, trial.number, trial.call), trial.support)
            if was is not trial.support and (was is Support.RIGHT or trial.support is Support.WRONG):
                text = f"{' on '.join(result.key)}: {trial.call} is now {trial.support}: {trial.message}"
                yield Change(Kind.LOST_SUPPORT, text)


def _packages(old: Report, new: Report) -> Iterator[Change]:
    then = old.environment.get("packages")
    today = new.environment.get("packages")
    if isinstance(then, dict) and isinstance(today, dict):
        for name in sorted(then.keys() | today.keys()):
            if then.get(name) != today.get(name):
                yield Change(Kind.PACKAGE, f"{name}: {then.get(name, 'none')} -> {today.get(name, 'none')}")


def _drops(was: Result, now: Result) -> Iterator[str]:
    earlier = {(task.output, task.metric): task for task in was.tasks}
    for task in now.tasks:
        old = earlier.get((task.output, task.metric))
        if old is None:
            continue
        worse_by = (task.converted - old.converted) * (1 if task.lower_is_better else -1)
        # With labels, other weights may lower both sides alike.
        if task.loss - old.loss > _METRIC_DROP or (task.labelled and worse_by > _METRIC_DROP * old.converted):
            inputs = "" if task.inputs == old.inputs else f", on {old.inputs} and then {task.inputs} inputs"
            yield f"{task.output} {task.metric} {old.converted:.4g} -> {task.converted:.4g}{inputs}"


def _growth(was: Result, now: Result, factor: float, snr_drop: float) -> Iterator[str]:
    earlier = {output.name: output for output in was.outputs}
    for output in now.outputs:
        old = earlier.get(output.name)
        if old and old.snr_db is not None and output.snr_db is not None:
            if old.snr_db - output.snr_db > snr_drop:
                yield f"{output.name} SNR {old.snr_db:.1f} -> {output.snr_db:.1f} dB"
        elif (
            old
            and old.relative_error is not None
            and (output.relative_error or 0) > factor * max(old.relative_error, _ROUNDING)
        ):
            yield f"{output.name} error {old.relative_error:.1e} -> {output.relative_error:.1e}"
