"""Has `explain` repair each failing int8 file of the small trained networks, and measures what the fix truly loses.

    .venv/bin/python scripts/benchmarks/benchmark_repairs.py [--folder FOLDER]

FOLDER is that of benchmark_tasks.py. Each network is calibrated on its own pictures, on dim ones and on loud ones.
"""

import argparse
import itertools
import sys
from pathlib import Path

import numpy as np
import task_studies
import torch
from benchmark_tasks import true_loss
from benchmarking import print_table

from converter_tests.core.result import Stage
from converter_tests.explain.search import explain_case
from converter_tests.run.catalogue import Catalogue
from converter_tests.run.selection import resolve_targets, select
from converter_tests.run.settings import load_settings

CALIBRATIONS = {"good": 1.0, "dim": 0.5, "loud": 6.0}
NEAR, MOSTLY = 0.02, 0.7


def _calibration(study: task_studies.Study, folder: Path, factor: float) -> str:
    folder.mkdir(exist_ok=True)
    for number, inputs in enumerate(study.calibration):
        np.save(folder / f"{number}.npy", (inputs["image"] * factor).numpy())
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("trained"))
    root = parser.parse_args().folder.absolute()
    rows = []
    repaired = 0
    confirmed = 0
    for name in task_studies.NETS:
        study = task_studies.study(name, root / name)
        with torch.no_grad():
            own = study.metric(list(map(study.call, study.held_out)))
        for (words, factor), target in itertools.product(CALIBRATIONS.items(), ("litert", "onnx")):
            flags = {"checkpoint": str(study.flags["checkpoint"]), "input": list(map(str, study.flags["input"]))}
            calibration = [_calibration(study, root / name / words, factor)]
            settings = load_settings({**flags, "calibration": calibration, "out": str(root / "out"), "repeats": "1"})
            specs = resolve_targets([f"{target}:precision=int8"])
            (job,) = select(settings, Catalogue(settings), [study.name], specs, blacklist=[])
            result = explain_case(job, settings, lambda line: None)
            repair = result.culprit and result.culprit.repair
            if not result.failed:
                continue
            cells = ["", "", "", "no search"]
            if repair:
                runs = result.stage is Stage.COMPARE
                before = f"{true_loss(study, own, result, Path(str(result.artifact))):.1%}" if runs else ""
                after = true_loss(study, own, result, Path(repair.file))
                reduced = repair.files[-1].reduced
                is_near = after <= NEAR and reduced >= MOSTLY
                repaired += is_near
                confirmed += is_near and repair.passes
                says = "fixed" if repair.passes else "in doubt" if repair.is_in_doubt else "no fix"
                cells = [before, f"{after:.1%}", f"{reduced:.1%}", says]
            rows.append((name, target, words, result.status, *cells, f"{result.seconds:.0f}"))
            print(*rows[-1], repair and repair.options, file=sys.stderr, flush=True)
    head = (
        "model",
        "target",
        "calibration",
        "verdict",
        "true loss",
        "after",
        "still int8",
        "`explain` says",
        "seconds",
    )
    print_table(("failing files", "repaired", "of those, confirmed by `explain`"), [(len(rows), repaired, confirmed)])
    print_table(head, rows)


if __name__ == "__main__":
    main()
