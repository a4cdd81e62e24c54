"""What docs/measurements keeps of each run: how it went, its cases or its tables, and nothing that names a path."""

from __future__ import annotations

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from converter_tests.core import store
from converter_tests.core.errors import cause_of
from converter_tests.core.result import Result, Status

FOLDER = Path(__file__).resolve().parents[2] / "docs" / "measurements"


@dataclass(frozen=True)
class Case:
    model: str
    target: str
    status: Status
    seconds: float = 0
    peak_gb: float = 0
    hidden: int = 0  # layers
    excused: int = 0  # values
    snr_db: float | None = None
    causes: tuple[str, ...] = ()  # the operators that an error names, or else its gist, or the blacklist's reason
    trials: dict[str, int] = field(default_factory=dict)  # of a hunt, by outcome


@dataclass(frozen=True)
class Record:
    command: str
    status: int
    seconds: float
    cpu: str
    cores: int
    memory_gib: float
    python: str
    packages: dict[str, str]
    commit: str = ""
    tables: tuple[tuple[str, ...], ...] = ()  # those that a benchmark printed, as lines of Markdown
    cases: tuple[Case, ...] = ()


def _case(result: Result) -> Case:
    causes: tuple[str, ...] = ()
    if result.message.startswith("blacklisted: "):
        causes = (result.message.removeprefix("blacklisted: "),)
    elif result.failed and result.status not in (Status.MISMATCH, Status.BLIND) and not result.trials:
        causes = (result.fault and result.fault.operators) or (cause_of(result.message),)
    return Case(
        *result.key,
        result.status,
        round(result.seconds, 1),
        round((result.peak_memory or 0) / 1e9, 1),
        len(result.visibility.hidden) if result.visibility else 0,
        sum(output.excused for output in result.outputs),
        result.snr_db,
        causes,
        dict(Counter(trial.support.value for trial in result.trials)),
    )


def keep(run: Path) -> None:
    """Store the record of a folder that `measure.py` wrote, with one case a line."""
    facts = vars(store.decode(Record, store.read_json(run / "run.json")))
    if (run / "out" / store.NAME).exists():
        cases = map(_case, store.load(run / "out").with_missing().results)
        key, rows = "cases", [{name: value for name, value in vars(case).items() if value} for case in cases]
        lines = list(map(json.dumps, rows))
    else:
        tables = re.findall(r"(?:^\|.*\|\n)+", (run / "output.txt").read_text(), re.MULTILINE)
        key, lines = "tables", [json.dumps(table.splitlines(), indent=1) for table in tables]
    head = json.dumps({name: value for name, value in facts.items() if name not in ("tables", "cases")})
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{run.name}.json").write_text(f'{head[:-1]},\n"{key}": [\n' + ",\n".join(lines) + "\n]}\n")


def load() -> dict[str, Record]:
    return {file.stem: store.decode(Record, store.read_json(file)) for file in FOLDER.glob("*.json")}
