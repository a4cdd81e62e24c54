"""Counts false passes and false alarms, of the conventional check and of ours, on small labelled cases.

    .venv/bin/python scripts/benchmarks/benchmark_verdict.py [--quick] [GROUP...]

The cases are in tests/verdict_cases, one module a group. The conventional check converts the model as initialised,
feeds it ones, and uses allclose(rtol=1e-2, atol=1e-5). Ours is a plain `run`. With --quick, only the cases that need
neither litert-torch nor the dynamo exporter run.
"""

from __future__ import annotations

import argparse
import importlib
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarking import print_table

from converter_tests import sources, targets
from converter_tests.core.case import Job, ModelRef
from converter_tests.core.files import clear
from converter_tests.core.model_settings import Recipe, Weights
from converter_tests.core.result import Result, Stage, Status
from converter_tests.run.local import preload_for, task_for
from converter_tests.run.pool import Pool
from converter_tests.run.selection import make_job
from converter_tests.run.settings import Settings

CASES = Path(__file__).absolute().parents[2] / "tests" / "verdict_cases"
GROUPS = sorted(path.stem for path in CASES.glob("*.py") if path.stem != "labels")
MOST_FALSE_ALARMS = 0.02  # of the right files


@dataclass(frozen=True)
class Trial:
    group: str
    is_right: bool
    conventional_passes: bool
    result: Result

    @property
    def compared(self) -> bool:
        """A case that fails before its file runs says nothing about a verdict."""
        return self.result.stage in (Stage.RUN, Stage.COMPARE)


def try_case(job: Job) -> tuple[bool, Result]:
    from converter_tests.case.pipeline import answer_job

    result = answer_job(job)[0]
    clear(job.folder)
    return _conventional(job), result


def _conventional(job: Job) -> bool:
    import numpy as np
    import torch

    from converter_tests.case.converted import Converted
    from converter_tests.case.origin import toolchain_for
    from converter_tests.core.sample import Sample, SampleKind
    from converter_tests.inputs.preparing import prepare
    from converter_tests.model.state import Snapshot
    from converter_tests.model.subject import Subject
    from converter_tests.targets.interface import Workspace
    from converter_tests.targets.wiring import connect

    prepared = prepare(replace(job.case, recipe=Recipe(Weights.UNTOUCHED)))
    feed, tools = prepared.feed, toolchain_for(job.case)
    ones = tuple(map(torch.ones_like, feed.given[0] if feed.given else feed.draw(0)))
    feed.flat.initial = Snapshot(feed.flat.model)
    try:
        wanted = feed.flat.evaluate(ones)
        sample = Sample("ones", SampleKind.GIVEN, "on ones", ones, wanted)
        subject = Subject.of(feed.flat, lambda: feed.flat, [sample], prepared.rule)
        subject = replace(subject, dynamic_axes=Converted(job, tools).dynamic_axes(subject.inputs))
        artifact = tools.exporter.convert(subject.to_convert(), tools.options, Workspace(job.folder))
        with tools.open(artifact) as file:
            got = connect(file, artifact).run([tensor.numpy() for tensor in ones])
        return all(np.allclose(b, a, rtol=1e-2, atol=1e-5) for a, b in zip(wanted, got, strict=True))
    except Exception:
        return False


def _labelled(group: str, out: Path, quick: bool) -> Iterator[tuple[Job, bool]]:
    sys.path.insert(0, str(CASES))
    module = importlib.import_module(group)
    for name, kind in vars(module).items():
        for target, is_right in vars(kind).get("labels", {}).items() if isinstance(kind, type) else ():
            spec = targets.resolve(target)
            if not quick or spec.file or ("exporter", "torchscript") in spec.options:
                model = ModelRef(f"{group}:{name}", sources.FILE, name, str(module.__file__))
                yield make_job(Settings(out=out), model, spec), is_right


def run(groups: Sequence[str], quick: bool) -> list[Trial]:
    trials = []
    with tempfile.TemporaryDirectory() as scratch:
        labels = {job: is_right for group in groups for job, is_right in _labelled(group, Path(scratch), quick)}
        with Pool(preload_for(list(labels)), reuse=lambda outcome: not outcome.failure) as pool:
            for job in labels:
                clear(job.folder)
                pool.submit(task_for(job, 900, "benchmark_verdict:try_case"))
            for outcome in pool:
                job = outcome.task.argument
                if outcome.failure:
                    sys.exit(f"{job.case.model.name} on {job.case.target.label}: {outcome.detail}")
                trials.append(Trial(job.case.model.name.partition(":")[0], labels[job], *outcome.value))
    return trials


def _row(name: str, trials: Sequence[Trial]) -> tuple[object, ...]:
    wrong, right = [t for t in trials if not t.is_right], [t for t in trials if t.is_right]
    false_passes = sum(t.conventional_passes for t in wrong), sum(not t.result.failed for t in wrong)
    false_alarms = sum(not t.conventional_passes for t in right), sum(t.result.failed for t in right)
    return name, len(wrong), *false_passes, len(right), *false_alarms


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--verbose", action="store_true", help="also print why each wrong file failed")
    options = parser.parse_args(arguments)
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"{min(unknown)} is not one of {', '.join(GROUPS)}")
    trials = run(options.groups or GROUPS, options.quick)
    counted = [trial for trial in trials if trial.compared]
    rows = [_row(group, [t for t in counted if t.group == group]) for group in options.groups or GROUPS]
    head = "cases, wrong files, conventional false passes, ours, right files, conventional false alarms, ours"
    print_table(head.split(", "), [*rows, _row("all", counted)])
    false_passes = [t for t in counted if not t.is_right and not t.result.failed]
    false_alarms = [t for t in counted if t.is_right and t.result.failed]
    listed = {
        "false pass": false_passes,
        "false alarm": false_alarms,
        "not compared": [t for t in trials if not t.compared],
        "stopped only as blind": [t for t in counted if not t.is_right and t.result.status is Status.BLIND],
        "caught": [t for t in counted if not t.is_right and t.result.failed and options.verbose],
    }
    for kind, chosen in listed.items():
        for result in (trial.result for trial in chosen):
            print(f"{kind}: {result.model} on {result.target}: {result.message or '; '.join(result.notes)}")
    unexplained = [t for t in false_alarms if all(one.code != "near-miss" for one in t.result.findings)]
    too_many = len(false_alarms) > MOST_FALSE_ALARMS * sum(trial.is_right for trial in counted)
    return int(bool(false_passes or unexplained or too_many or listed["not compared"]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
