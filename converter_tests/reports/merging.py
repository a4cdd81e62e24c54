"""One report from several: shards, or runs of the same cases at different times."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ..core.errors import some
from ..core.result import Key
from ..core.store import Report


def _started(report: Report) -> str:
    return str(report.environment.get("started", ""))


def _shards(reports: Sequence[Report]) -> tuple[set[str], list[str], bool]:
    """Those that are there, those that are not, and whether they come from several selections."""
    seen: dict[tuple[int, str], set[int]] = defaultdict(set)
    for report in reports:
        shard = report.environment.get("shard")
        if isinstance(shard, dict) and all(type(shard.get(key)) is int for key in ("index", "count")):
            seen[min(shard["count"], 9999), str(shard.get("selection"))].add(shard["index"])
    present = {f"{index}/{count}" for (count, _), indices in seen.items() for index in indices}
    absent = [f"{i}/{count}" for (count, _), indices in seen.items() for i in range(1, count + 1) if i not in indices]
    return present, absent, len(seen) > 1


def _shard_key(name: str) -> Key:
    return f"shard {name}", ""


def _combine(reports: Sequence[Report], present: set[Key], absent: Sequence[Key]) -> Report:
    dated = [replace(r, finished=r.finished or _started(report)) for report in reports for r in report.results]
    results = {r.key: r for r in sorted(dated, key=lambda r: (r.finished, r.failed))}
    unfinished = set(absent)
    for report in reports:
        later = {r.key for r in dated if r.finished > _started(report)}
        later -= {r.key for r in report.results}  # its own result for one suite is none for another
        if not (report.results and report.checked_nothing):  # whether only skips are left is asked of the whole
            unfinished |= {one.key for one in report.missing} - present - later
    machines = [f"{r.environment.get('cpu', 'unknown')} at {_started(r) or '?'}" for r in reports]
    facts = {"merged_from": machines, "started": max(map(_started, reports)), "unfinished": len(unfinished)}
    environment = {**reports[0].environment, **facts, "seconds": None, "shard": None, "xdist_worker": None}
    return Report(environment, tuple(results[key] for key in sorted(results)), tuple(sorted(unfinished)))


def merge(reports: Sequence[Report]) -> tuple[Report, list[str]]:
    """Each case's newest result, or its failure where two are as new; and what is missing, in words."""
    present, absent, mixed = _shards(reports)
    gaps = []
    if absent and mixed:
        gaps.append("the shards come from different selections: give each the same models, targets and blacklist")
    elif absent:
        gaps.append(f"missing shards: {some(absent)}")
    merged = reports[0]
    absent_keys = list(map(_shard_key, absent))
    if len(reports) > 1:
        merged = _combine(reports, set(map(_shard_key, present)), absent_keys)
    elif absent:
        keys = [*(one.key for one in merged.missing), *absent_keys]
        merged = replace(merged, unfinished=tuple(dict.fromkeys(keys)))
    missing = merged.missing
    if merged.checked_nothing or (missing and "refused" in merged.environment):
        gaps.append(missing[0].message)
    elif missing:
        gaps.append(f"there is no result for {some(' on '.join(filter(None, one.key)) for one in missing)}")
    return merged, gaps
