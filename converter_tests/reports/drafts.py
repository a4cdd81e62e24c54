"""Drafts entries of ``blacklist.yaml`` from the failures of a run."""

import re
from collections.abc import Iterable

import yaml

from ..core.errors import cause_of
from ..core.result import Result, Stage, Status
from ..core.text import printable

_REASON = 200  # characters


def can_be_blacklisted(result: Result) -> bool:
    """Whether a target's converter or runtime failed, rather than the call, the model or a file from elsewhere."""
    is_handed = result.target.partition(":")[0].endswith("-file")
    return result.failed and result.stage not in (None, Stage.BUILD) and not (result.wrong_call or is_handed)


def draft_entries(failures: Iterable[Result]) -> str:
    """Return an entry for each cause. Two wrong files may look alike for different reasons, so each gets its own."""
    groups: dict[tuple[str, str, str, str], list[str]] = {}
    for result in failures:
        ran = result.status in (Status.MISMATCH, Status.BLIND)
        reason = result.message.partition("\n")[0] if ran else cause_of(result.message)
        reason = printable(f"DRAFT, {result.status}: {reason}")[:_REASON]
        groups.setdefault((result.target, str(result.stage), reason, result.model * ran), []).append(result.model)
    entries = [
        {"pattern": "|".join(map(re.escape, sorted(models))), "targets": [target], "stage": stage, "reason": reason}
        for (target, stage, reason, _), models in sorted(groups.items())
    ]
    return "".join(
        f"\n{yaml.safe_dump([entry], sort_keys=False, width=120, default_flow_style=None)}" for entry in entries
    )
