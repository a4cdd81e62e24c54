"""Sets the verdict on trained models' files, without labels and on 100 inputs, against what each file truly loses.

    .venv/bin/python scripts/benchmarks/benchmark_tasks.py [MODEL...] [--folder FOLDER]

The weights, the files and their true losses stay in FOLDER, and a later run takes them from there.
"""

import argparse
import json
import multiprocessing
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarking import print_table

from converter_tests.core.artifact import TensorInfo
from converter_tests.core.case import Job
from converter_tests.core.files import clear
from converter_tests.core.resources import cores
from converter_tests.core.result import Result, Status
from converter_tests.run.catalogue import Catalogue
from converter_tests.run.local import preload_for, result_of, task_for
from converter_tests.run.pool import Pool
from converter_tests.run.selection import describe_file, resolve_targets, select, verifying_job
from converter_tests.run.session import Session
from converter_tests.run.settings import load_settings

SOUND, RUINED = 0.01, 0.1
GROUPS = ("under 1%", "1% to 10%", "10% or more")
STATUSES = (Status.PASS, Status.BLIND, Status.MISMATCH)
Entry = dict[str, Any]  # a file with its true loss, and what `verify` needs for it


def _float_file(name: str, flags: dict[str, Any], target: str, out: Path) -> Result:
    settings = load_settings({**flags, "out": str(out), "keep": "true", "probes": "false", "jobs": "1"})
    with Session(settings) as session:
        (result,) = session.run(select(settings, Catalogue(settings), [name], resolve_targets([target]), blacklist=[]))
    if not result:
        raise RuntimeError(f"{name} on {target}: {result.message}")
    return result


def measure_files(name: str, folder: Path) -> list[Entry]:
    record = folder / name / "files.json"
    if not record.exists():
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(list(_measured(name, record.parent)), indent=1))
    return list(json.loads(record.read_text()))


def _measured(name: str, folder: Path) -> Iterator[Entry]:
    import task_files
    import task_studies
    import torch

    torch.set_num_threads(1)
    study = task_studies.study(name, folder)
    flags = json.loads(json.dumps(study.flags, default=str))
    with torch.no_grad():
        own = study.metric(list(map(study.call, study.held_out)))
    for target, make in (("litert", task_files.tflite_files), ("onnx", task_files.onnx_files)):
        source = _float_file(study.name, flags, target, folder / target)
        for path in make(Path(str(source.artifact)), feeds(source, study.calibration)):
            try:
                loss = true_loss(study, own, source, path)
            except RuntimeError as error:
                print(f"{name} {path.name} is left out, since it does not run: {error}", file=sys.stderr)
                continue
            print(f"{name} {path.name}: loses {loss:.1%} of {own:.4g}", file=sys.stderr, flush=True)
            yield {"model": name, "name": study.name, "flags": flags, "file": str(path), "own": own, "loss": loss}


def true_loss(study: Any, own: float, result: Result, path: Path) -> float:
    """`own` is PyTorch's metric, and `result` tells the file's inputs and outputs."""
    import task_files
    import torch

    output = result.file_outputs[0]
    outputs = [
        torch.from_numpy(one) for one in map(task_files.runner(path, output.name), feeds(result, study.held_out))
    ]
    metric = study.metric([one.permute(0, 3, 1, 2) for one in outputs] if output.layout == "nhwc" else outputs)
    return float((metric - own) / own if study.lower_is_better else (own - metric) / own)


def feeds(result: Result, data: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    ports = [port for port in result.file_inputs if port.model_name]
    return [{port.name: _as_held(one[port.model_name], port) for port in ports} for one in data]


def _as_held(tensor: Any, port: TensorInfo) -> Any:
    return (tensor.permute(0, 2, 3, 1) if port.layout == "nhwc" else tensor).contiguous().numpy().astype(port.dtype)


def _job(entry: Entry) -> Job:
    settings = load_settings(entry["flags"])
    (model,) = (
        job.case.model
        for job in select(settings, Catalogue(settings), [entry["name"]], resolve_targets(["onnx"]), blacklist=[])
    )
    job = verifying_job(settings, model, *describe_file(entry["file"], "", "", "", "", ""))
    return replace(job, folder=Path(f"{entry['file']}-verified"))


def verdicts(entries: Sequence[Entry]) -> list[Result]:
    jobs = list(map(_job, entries))
    results = {}
    with Pool(preload_for(jobs)) as pool:
        for job in jobs:
            clear(job.folder)
            pool.submit(task_for(job, 1800))
        for outcome in pool:
            job = outcome.task.argument
            result = results[job.folder] = result_of(job, outcome) if outcome.failure else outcome.value[0]
            entry = entries[jobs.index(job)]
            losses = " ".join(f"{one.task} {one.loss:.1%} ({one.least_loss:.1%})" for one in result.tasks)
            codes = {one.code for one in result.findings if one.severity in ("fault", "blind")}
            facts = f"truly {entry['loss']:.1%}, {result.status}, {losses} {sorted(codes)}"
            print(f"{entry['model']} {Path(entry['file']).name}: {facts}", file=sys.stderr, flush=True)
    return [results[job.folder] for job in jobs]


def main() -> int:
    from task_studies import NAMES

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(NAMES))
    parser.add_argument("--folder", type=Path, default=Path("trained"))
    arguments = parser.parse_args()
    names = arguments.models or NAMES
    with multiprocessing.get_context("spawn").Pool(cores(), maxtasksperchild=1) as workers:
        measured = workers.starmap(measure_files, [(name, arguments.folder.absolute()) for name in names], chunksize=1)
    entries = [entry for each in measured for entry in each]
    counts: Counter[tuple[str, str, Status]] = Counter()
    tasks = {}
    for entry, result in zip(entries, verdicts(entries), strict=True):
        group = GROUPS[(entry["loss"] >= SOUND) + (entry["loss"] >= RUINED)]
        counts.update([(entry["model"], group, result.status), ("all", group, result.status)])
        if result.tasks:
            tasks[entry["model"]] = result.tasks[0].task.value, f"{entry['own']:.3g}"
    rows = [
        (
            name,
            *tasks.get(name, ("", "")),
            *(" / ".join(str(counts[name, group, one]) for one in STATUSES) for group in GROUPS),
        )
        for name in (*names, "all")
    ]
    print_table(("model", "task taken", "PyTorch's metric", *(f"truly loses {group}" for group in GROUPS)), rows)
    judged = sum(counts["all", group, status] for group in GROUPS for status in STATUSES)
    wrong = counts["all", GROUPS[0], Status.MISMATCH] + counts["all", GROUPS[2], Status.PASS] + len(entries) - judged
    print(f"wrong verdicts and errors: {wrong} of {len(entries)}")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
