"""Runs ONNX's own test cases through `onnx-data` and through ONNX's backend runner, and lists where they differ.

.venv/bin/python scripts/benchmarks/compare_onnx_runner.py
"""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import tempfile
import unittest
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.backend.test
import onnxruntime.backend
from benchmarking import print_table
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests


def _message(value: Any, info: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return value
    writers: dict[str, Any] = {"sequence_type": numpy_helper.from_list, "optional_type": numpy_helper.from_optional}
    writer = writers.get(info.type.WhichOneof("value"))
    return writer(value, info.name) if writer else numpy_helper.from_array(np.asarray(value), info.name)


def write_cases(root: Path) -> None:
    """The operator cases exist only in memory; the `simple` ones are folders already."""
    shutil.copytree(Path(onnx.__file__).parent / "backend/test/data/simple", root)
    for case in load_model_tests(kind="node"):
        assert case.model is not None and case.data_sets is not None
        for number, sides in enumerate(case.data_sets):
            folder = root / case.name / f"test_data_set_{number}"
            folder.mkdir(parents=True)
            for side, values in zip(("input", "output"), sides, strict=True):
                for index, (value, info) in enumerate(zip(values, getattr(case.model.graph, side), strict=False)):
                    (folder / f"{side}_{index}.pb").write_bytes(_message(value, info).SerializeToString())
        onnx.save(case.model, root / case.name / "model.onnx")
        (root / case.name / "data.json").write_text(json.dumps({"rtol": case.rtol, "atol": case.atol}))


def their_verdicts(names: set[str]) -> dict[str, tuple[str, str]]:
    verdicts = {}
    backend: Any = onnxruntime.backend
    for kind in onnx.backend.test.BackendTest(backend).test_cases.values():
        for method in unittest.TestLoader().getTestCaseNames(kind):
            if (name := method.removesuffix("_cpu")) in names:
                result = unittest.TestResult()
                kind(method).run(result)
                reasons = [text for _, text in (*result.failures, *result.errors, *result.skipped)]
                verdict = "skip" if result.skipped else "fail" if reasons else "pass"
                verdicts[name] = verdict, " ".join("".join(reasons).split())[-160:]
    return verdicts


def main() -> None:
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    with tempfile.TemporaryDirectory() as scratch:
        write_cases(Path(scratch, "cases"))
        subprocess.run(
            [sys.executable, "-m", "converter_tests", "onnx-data", "cases"], cwd=scratch, capture_output=True
        )
        results = {
            Path(r["model"]).name: r for r in json.loads(Path(scratch, "out/results.json").read_text())["results"]
        }
    by_runner = their_verdicts(set(results))
    pairs = {name: ("pass" if r["status"] == "pass" else "fail", by_runner[name][0]) for name, r in results.items()}
    print_table(
        ("onnx-data", "ONNX's runner", "cases"), [(*pair, n) for pair, n in sorted(Counter(pairs.values()).items())]
    )
    for name, (here, there) in pairs.items():
        if here != there:
            print(f"{name}: onnx-data {here} {results[name]['message'][:160]!r}; ONNX {there} {by_runner[name][1]!r}")


if __name__ == "__main__":
    main()
