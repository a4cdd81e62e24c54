"""Writes the tables of docs/results.md from the records in docs/measurements.

    .venv/bin/python scripts/benchmarks/write_tables.py [FOLDER]

With a FOLDER that `measure.py` filled, it first replaces the records of the runs in it. On the page, a table follows
its marker: `<!-- zoo -->` for one of those below, `<!-- passes of hub -->` for one that takes a run, and
`<!-- speed 2 -->` for the second that a benchmark printed.
"""

from __future__ import annotations

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import records
import torchvision
from benchmarking import table_lines
from measure import RUNS, TOO_SLOW_TO_REWRITE, ZOO_TARGETS
from records import Case, Record

from converter_tests.core.errors import some
from converter_tests.core.result import Status, Support

PAGE = records.FOLDER.with_name("results.md")
_TASKS = {
    "classifiers": torchvision.models,
    "quantizable classifiers": torchvision.models.quantization,
    "segmentation": torchvision.models.segmentation,
    "video": torchvision.models.video,
    "optical flow": torchvision.models.optical_flow,
    "detection": torchvision.models.detection,
}
Records = Mapping[str, Record]
Table = Sequence[Sequence[object]]  # its head, and then its rows


def _minutes(record: Record) -> str:
    return f"{record.seconds / 60:.{int(record.seconds < 570)}f}"


def _passes(cases: Iterable[Case]) -> list[Case]:
    return [case for case in cases if case.status is Status.PASS]


def _caveats(passed: Sequence[Sequence[Case]]) -> dict[str, list[int]]:
    """For each column of passes, how many prove less than the others."""
    return {
        "with a hidden layer": [sum(case.hidden > 0 for case in cases) for cases in passed],
        "with values excused as rounding": [sum(case.excused > 0 for case in cases) for cases in passed],
    }


def _zoos(found: Records) -> dict[str, Record]:
    return {target: found[f"zoo-{target}"] for target in ZOO_TARGETS if f"zoo-{target}" in found}


def runs(found: Records) -> Table:
    rows = [(name, f"`{run.command}`", _minutes(run), run.status) for name, run in found.items()]
    return [("run", "command", "minutes", "exit status"), *rows]


def machines(found: Records) -> Table:
    commits, hardware, software = defaultdict(list), defaultdict(list), defaultdict(list)
    for name, run in found.items():
        versions = ", ".join(f"{package} {version}" for package, version in run.packages.items())
        commits[f"commit {run.commit}"].append(name)
        hardware[f"{run.cpu}, {run.cores} cores, {run.memory_gib:g} GiB"].append(name)
        software[f"Python {run.python}, {versions}"].append(name)
    groups = {**commits, **hardware, **software}
    rows = [("all" if len(names) == len(found) else ", ".join(names), used) for used, names in groups.items()]
    return [("runs", "made with"), *rows]


def _groups(found: Records) -> dict[str, set[str]]:
    groups = {
        task: {f"torchvision/{name}" for name in torchvision.models.list_models(module)}
        for task, module in _TASKS.items()
    }
    models = (case.model for run in _zoos(found).values() for case in run.cases)
    return groups | {"custom": {model for model in models if model.startswith("custom/")}}


def rewrites(found: Records) -> Table:
    groups = _groups(found)
    groups["all"] = set().union(*groups.values())

    def cell(names: set[str], target: str) -> str:
        failing = names - {case.model for case in _passes(found[f"zoo-{target}"].cases)}
        cases = [case for case in found[f"rewrites-{target}"].cases if case.model in failing]
        left_out = f", with {len(failing) - len(cases)} not run" if len(cases) < len(failing) else ""
        return f"{len(_passes(cases))} of {len(failing)}{left_out}" if failing else ""

    rows = [(task, *(cell(names, target) for target in TOO_SLOW_TO_REWRITE)) for task, names in groups.items()]
    head = ("failing cases that pass with rewrites", *(f"`{target}`" for target in TOO_SLOW_TO_REWRITE))
    return [head, *(row for row in rows if any(row[1:]))]


def zoo(found: Records) -> Table:
    zoos = _zoos(found)
    passed = [_passes(run.cases) for run in zoos.values()]
    groups = _groups(found)
    largest = [max(cases, key=lambda case: case.peak_gb) for cases in passed]
    return [
        ("cases that pass", "of", *(f"`{target}`" for target in zoos)),
        *(
            (task, len(names), *(len(names & {c.model for c in one}) for one in passed))
            for task, names in groups.items()
        ),
        *((caveat, "", *counts) for caveat, counts in _caveats(passed).items()),
        ("the most memory", "", *(f"{case.peak_gb} GB, {case.model.partition('/')[2]}" for case in largest)),
    ]


def families(found: Records) -> Table:
    def row(name: str, run: Record) -> tuple[object, ...]:
        ran = sum(case.status is not Status.SKIPPED for case in run.cases)
        return name, len(run.cases), ran, _minutes(run), f"{found['zoo-litert'].seconds / run.seconds:.1f}"

    return [
        ("on `litert`", "cases", "not blacklisted", "minutes", "speed"),
        row("the whole zoo", found["zoo-litert"]),
        row("the families and the custom models", found["families"]),
    ]


def distinct_failures(found: Records) -> Table:
    chosen, rows = {case.model for case in found["families"].cases}, []
    for target, run in _zoos(found).items():
        reasons = {case.model: case.causes for case in run.cases if case.status is Status.SKIPPED}
        shown_by = defaultdict(list)
        for case in (*run.cases, *(one for one in found[f"audit-{target}"].cases if one.model in reasons)):
            if case.status not in (Status.PASS, Status.SKIPPED):
                for cause in case.causes or reasons.get(case.model, (case.model,)):
                    shown_by[cause].append(case.model)
        missed = {cause: models for cause, models in shown_by.items() if chosen.isdisjoint(models)}
        words = [f"{some(models)}: {reasons.get(models[0], (cause,))[0]}" for cause, models in missed.items()]
        rows.append((f"`{target}`", len(shown_by), len(shown_by) - len(missed), "; ".join(words) or "none"))
    return [("target", "distinct failures in the zoo", "in the families and custom models", "missed"), *rows]


def passes(run: Record) -> Table:
    """A row for each catalogue, and for each published model."""
    cells: dict[str, dict[str, list[Case]]] = defaultdict(lambda: defaultdict(list))
    for case in run.cases:
        catalogue = re.match(r"(torchvision|custom|hf/families|timm(?=/[^.]*$))/", case.model)
        cells[catalogue[1] if catalogue else case.model][case.target].append(case)

    def cell(cases: Sequence[Case]) -> str:
        ratios = [case.snr_db for case in _passes(cases) if case.snr_db is not None]
        return f"{len(_passes(cases))} of {len(cases)}" + (f", at {min(ratios):.0f} dB or more" if ratios else "")

    targets = list(dict.fromkeys(case.target for case in run.cases))
    caveats = _caveats([_passes(case for case in run.cases if case.target == target) for target in targets])
    rows = [
        *((f"`{name}`", *(cell(row[target]) for target in targets)) for name, row in cells.items()),
        *((caveat, *counts) for caveat, counts in caveats.items() if any(counts)),
    ]
    return [("cases that pass", *(f"`{target}`" for target in targets)), *rows]


def trials(run: Record) -> Table:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for case in run.cases:
        counts[case.target].update(case.trials)
    outcomes = [support.value for support in Support]
    rows = [(f"`{target}`", *(f"{row[one]:,}" for one in outcomes)) for target, row in counts.items()]
    return [("target", *outcomes), *rows]


TABLES = {
    table.__name__.replace("_", " "): table for table in (runs, machines, zoo, rewrites, families, distinct_failures)
}
TABLES_OF_A_RUN = {"passes": passes, "trials": trials}


def render(page: str, found: Records) -> str:
    found = {name: found[name] for name in RUNS if name in found}  # in the order of the runs

    def table(match: re.Match[str]) -> str:
        name, number = match[1], match[2]
        if number:
            lines = list(found[name].tables[int(number) - 1])
        else:
            kind, _, run = name.partition(" of ")
            head, *rows = TABLES_OF_A_RUN[kind](found[run]) if run else TABLES[kind](found)
            lines = table_lines(head, rows)
        return "\n".join([match[0].partition("\n")[0], *lines, ""])

    return re.sub(r"^<!-- ([a-z -]+?)(?: (\d+))? -->\n(?:\|.*\n)*", table, page, flags=re.MULTILINE)


if __name__ == "__main__":
    for facts in Path(sys.argv[1]).glob("*/run.json") if sys.argv[1:] else ():
        records.keep(facts.parent)
    PAGE.write_text(render(PAGE.read_text(), records.load()))
