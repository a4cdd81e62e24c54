"""What changed between two runs."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ..core.result import Result, Status, Support
from ..core.store import Report
from .messages import indented, outcome, printable

# Below this, an error is rounding, and its ratio to another means nothing.
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Changes:
    new_failures: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)  # samples and graphs that were right
    grown: list[str] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)
    fixes: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    vanished: list[str] = field(default_factory=list)
    added: list[str] = field(default_factory=list)
    packages: list[str] = field(default_factory=list)

    @property
    def regressed(self) -> bool:
        return bool(self.new_failures or self.lost or self.grown or self.unfinished)

    def text(self) -> str:
        titles = {
            "New failures": self.new_failures,
            "Lost support": self.lost,
            "Errors that grew": self.grown,
            "Without a result in the new run": self.unfinished,
            "Fixes": self.fixes,
            "Failing in another way": self.changed,
            "Vanished or newly skipped": self.vanished,
            "New passes": self.added,
            "Packages": self.packages,
        }
        blocks = [indented(f"{title} ({len(lines)}):", lines) for title, lines in titles.items() if lines]
        return printable("\n\n".join(blocks)) or "No changes."


def compare_runs(old: Report, new: Report, factor: float, snr_drop: float) -> Changes:
    before, after = ({r.key: r for r in run.results if r.status is not Status.SKIPPED} for run in (old, new))
    missing = {one.key for one in new.missing}
    changes = Changes(unfinished=[" on ".join(filter(None, key)) for key in sorted(missing)])
    for key in sorted((before.keys() - missing) | after.keys()):
        was, now, name = before.get(key), after.get(key), " on ".join(key)
        if now is None:
            changes.vanished.append(f"{name}: was {outcome(before[key])}")
        elif now.failed and not (was and was.failed):
            changes.new_failures.append(f"{name}: {outcome(now)}: {now.message.partition(chr(10))[0]}")
        elif was is None:
            changes.added.append(name)
        elif was.failed and not now.failed:
            changes.fixes.append(f"{name}: was {outcome(was)}")
        elif (was.status, was.stage) != (now.status, now.stage):
            changes.changed.append(f"{name}: {outcome(was)} -> {outcome(now)}")
        else:
            changes.grown.extend(f"{name}: {line}" for line in _growth(was, now, factor, snr_drop))
    changes.lost.extend(_lost_support(old, new))
    then, today = old.environment.get("packages"), new.environment.get("packages")
    if isinstance(then, dict) and isinstance(today, dict):
        differing = sorted(name for name in then.keys() | today.keys() if then.get(name) != today.get(name))
        changes.packages.extend(f"{name}: {then.get(name, 'none')} -> {today.get(name, 'none')}" for name in differing)
    return changes


def _lost_support(old: Report, new: Report) -> Iterator[str]:
    """A refusal fails no test, so without this a converter could drop an operator unnoticed."""
    right = {(r.key, one.number, one.call) for r in old.results for one in r.trials if one.support is Support.RIGHT}
    for result in new.results:
        for trial in result.trials:
            if trial.support is not Support.RIGHT and (result.key, trial.number, trial.call) in right:
                yield f"{' on '.join(result.key)}: {trial.call} is now {trial.support}: {trial.message}"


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
