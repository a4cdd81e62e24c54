"""Sets the verdict on published models' files, with labels and without, against what each file truly loses.

    .venv/bin/python scripts/benchmarks/benchmark_tasks.py LIST.yaml [MODEL...] [--folder FOLDER]

LIST.yaml has an entry for each model. `half` says whether constants were set on it, and only the others are reported.

    Detector: {model: "nets.py:detector", decode: "nets.py:boxes", task: boxes, data: coco, half: reported}

The folder `data` holds `calibration`, `given` and `held-out`, with an input in each 0.npy or 0.npz, and `given-labels`
and `held-out-labels`, with an array or YOLO's text for each. `verify` gets only what is given, and infers the task.
The files, their true metrics and the verdicts stay in FOLDER, and a later run takes them from there.
It needs scikit-learn, scikit-image, pycocotools and torchmetrics.
"""

import argparse
import json
import multiprocessing
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from benchmarking import print_table
from task_published import Study, read_studies, true_losses

from converter_tests.case.origin import Origin
from converter_tests.case.pipeline import JobAnswer, build_case, measured, run_case
from converter_tests.case.stages import Stages
from converter_tests.core.case import Job
from converter_tests.core.files import clear
from converter_tests.core.result import Result, Status
from converter_tests.core.status import verdict
from converter_tests.model.subject import Subject
from converter_tests.run.catalogue import Catalogue
from converter_tests.run.local import preload_for, result_of, task_for
from converter_tests.run.pool import Pool
from converter_tests.run.selection import describe_file, resolve_targets, select, verifying_job
from converter_tests.run.settings import load_settings

SOUND, HARMED = 0.01, 0.05  # true losses
POINTS, SHARE = 0.03, 0.5  # a printed loss is near enough if it is within either of the true one


@dataclass(frozen=True)
class Verdict:
    status: str
    task: str
    loss: float | None
    least: float
    most: float
    codes: list[str]

    @classmethod
    def of(cls, result: Result, labelled: bool) -> "Verdict":
        findings = [one for one in result.findings if one.data.get("labelled", labelled) == labelled]
        codes = sorted({one.code for one in findings if one.severity in ("fault", "blind")})
        task = next((one for one in result.tasks if one.labelled == labelled), None)
        if task is None:
            return cls(result.status, "", None, 0, 0, codes)
        return cls(verdict(findings), task.task, task.loss, task.least_loss, task.most_loss, codes)

    def __str__(self) -> str:
        return self.status if self.loss is None else f"{self.loss:.1%}, {self.status}"


@dataclass(frozen=True)
class Row:
    study: Study
    file: Path
    true: float
    without: Verdict
    labelled: Verdict

    def is_near(self, found: Verdict) -> bool:
        return found.loss is not None and abs(found.loss - self.true) <= max(POINTS, SHARE * self.true)


def verify_twice(job: Job) -> JobAnswer:
    """The worker's entry. It is `verify`, with each task also measured without labels, so the file runs once."""

    def build(job: Job, stages: Stages) -> tuple[Origin, Subject]:
        origin, subject = build_case(job, stages)
        assert subject.evaluation is not None
        tasks = subject.evaluation.tasks
        both = [*tasks, *(replace(task, labels=None) for task in tasks if task.labels)]
        return origin, replace(subject, evaluation=replace(subject.evaluation, tasks=both))

    return measured(lambda: run_case(job, build))


def _job(study: Study, file: Path) -> Job:
    flags = {"input": [str(study.data / "given")], "labels": str(study.data / "given-labels")}
    settings = load_settings(flags | ({"decode": study.decode} if study.decode else {}))
    (listed,) = select(settings, Catalogue(settings), [study.model], resolve_targets(["onnx"]), blacklist=[])
    job = verifying_job(settings, listed.case.model, *describe_file(str(file), "", "", "", "", ""))
    return replace(job, folder=file.with_name(f"{file.stem}-verified"))


def _verdicts(pool: Pool, job: Job) -> list[Verdict]:
    record = job.folder.with_suffix(".json")
    if not record.exists():
        clear(job.folder)
        pool.submit(task_for(job, 1800, "benchmark_tasks:verify_twice"))
        (outcome,) = pool
        result = result_of(job, outcome) if outcome.failure else outcome.value[0]
        record.write_text(json.dumps([asdict(Verdict.of(result, labelled)) for labelled in (False, True)]))
        print(f"{job.folder}: {result.status} after {result.seconds:.0f} s. {result.message}", file=sys.stderr)
    return [Verdict(**one) for one in json.loads(record.read_text())]


def _rows(study: Study, losses: dict[Path, float]) -> list[Row]:
    jobs = {file: _job(study, file) for file in losses}
    with Pool(preload_for(list(jobs.values())), jobs=1) as pool:
        return [Row(study, file, losses[file], *_verdicts(pool, job)) for file, job in jobs.items()]


def _report(rows: Sequence[Row]) -> bool:
    """Print the tables, and return whether no verdict is wrong."""
    sound = [row for row in rows if row.true < SOUND]
    harmed = [row for row in rows if row.true >= HARMED]

    def counts(among: Sequence[Row], status: Status | None) -> list[str]:
        """With None, it counts the printed losses that are near enough."""
        sides = ([(row, row.without) for row in among], [(row, row.labelled) for row in among])
        right = (sum(one.status == status if status else row.is_near(one) for row, one in side) for side in sides)
        return [f"{count} of {len(among)}" for count in right]

    opposed = sum({row.without.status, row.labelled.status} == {Status.PASS, Status.MISMATCH} for row in rows)
    print_table(
        ("files", "without labels", "with labels"),
        [
            ("whose printed loss is within 3 points of the true one, or within half of it", *counts(rows, None)),
            ("that truly lose under 1%, and pass", *counts(sound, Status.PASS)),
            ("that truly lose 5% or more, and pass", *counts(harmed, Status.PASS)),
            ("that truly lose 5% or more, and are a mismatch", *counts(harmed, Status.MISMATCH)),
            ("that pass on one side and are a mismatch on the other", f"{opposed} of {len(rows)}", ""),
        ],
    )
    print_table(
        ("model", "task taken", "file", "true loss", "without labels", "with labels"),
        [
            (one.study.name, one.without.task, one.file.stem, f"{one.true:.1%}", one.without, one.labelled)
            for one in rows
        ],
    )
    return not opposed and all(Status.PASS not in (row.without.status, row.labelled.status) for row in harmed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("list", type=Path, metavar="LIST.yaml")
    parser.add_argument("models", nargs="*", metavar="MODEL", help="default: those of the reported half")
    parser.add_argument("--folder", type=Path, default=Path("published"))
    arguments = parser.parse_args()
    named = arguments.models
    studies = [one for one in read_studies(arguments.list) if (one.name in named if named else one.half == "reported")]
    rows = []
    for study in studies:
        # In a process of its own, since the modules of two models may have the same names.
        with multiprocessing.get_context("fork").Pool(1) as worker:
            _, losses = worker.apply(true_losses, (study, arguments.folder.absolute() / study.name))
        rows += _rows(study, losses)
    return int(not _report(rows))


if __name__ == "__main__":
    sys.exit(main())
