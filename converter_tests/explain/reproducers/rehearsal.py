"""Runs a reproducer's script, to see that it fails in the same way as the part that it was written for."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from ...checks.file_run import FileRun
from ...checks.reduced.budget_rule import Standard, judge_quantized
from ...checks.strict.outputs import judge_file
from ...compare.metrics import MAX_DB
from ...core import store
from ...core.arrays import read_npz
from ...core.artifact import Artifact
from ...core.errors import PACKAGE, CaseError, Fault
from ...core.result import Result, Status
from ...model.subject import Subject
from ...targets import onnx2tf_program
from ...targets.toolchain import Toolchain
from ..part import same_difference, same_fault

_HANG_SECONDS = 60  # how long a script must hang to reproduce a timeout


def require_same_failure(
    folder: Path, scratch: Path, failure: Result, subject: Subject, chosen: list[int], tools: Toolchain
) -> None:
    """Raises unless it does. `chosen` are the samples that the script holds."""
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        record = Path(name)
        (record / "outcome.json").write_text('{"stage": "build"}')
        exit_code, last_line = _run(folder, record, _HANG_SECONDS if failure.status is Status.TIMEOUT else None)
        outcome = json.loads((record / "outcome.json").read_text())
        if outcome["stage"] != failure.stage:
            alike = False
        elif "fault" in outcome:
            is_in_our_words = failure.fault is not None and failure.fault.kind == CaseError.__name__
            alike = is_in_our_words or same_fault(failure.fault, store.decode(Fault, outcome["fault"]))
        elif "differs" in outcome:
            actual = [list(read_npz(record / f"{index}.npz").values()) for index in range(len(chosen))]
            alike = _differs_alike(failure, subject, tools, dict(zip(chosen, actual, strict=True)))
        elif exit_code is None:
            alike = failure.status is Status.TIMEOUT
        else:
            alike = failure.fault == Fault(str(exit_code))
    if not alike:
        raise CaseError(f"the script does not fail in the same way; it ended with: {last_line[:300]}")


def _run(folder: Path, record: Path, timeout: float | None) -> tuple[int | None, str]:
    """The exit code, or None for a hang, and what the script had to say."""
    search_path = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    if "site-packages" not in PACKAGE.parts:  # it may not be installed
        search_path.append(str(PACKAGE.parent))
    onnx2tf = onnx2tf_program.program()
    programs = [os.environ.get("PATH", ""), *([str(onnx2tf.parent)] if onnx2tf else [])]
    try:
        run = subprocess.run(
            [sys.executable, "-B", "-P", "-m", f"{__package__}.watcher", record],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(search_path), "PATH": os.pathsep.join(programs)},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        return None, "a hang"
    print(run.stdout, run.stderr)
    return run.returncode, " ".join((run.stdout.strip() or run.stderr.strip()).splitlines()[-2:])


def _differs_alike(failure: Result, subject: Subject, tools: Toolchain, actual: dict[int, list[np.ndarray]]) -> bool:
    """By the suite's own verdict on the script's outputs, since the script's knows nothing of rounding."""
    if failure.status is not Status.MISMATCH:
        return False
    expected = [list(sample.expected) for sample in subject.ordinary]
    if failure.quantization and not failure.quantization.float_failed:
        standards = dict.fromkeys(subject.names, Standard(MAX_DB))
        judgement = judge_quantized(standards, expected, list(actual.values()), subject.rule)
    else:
        # Ordinary inputs that the script does not hold count as right.
        known = {**dict(enumerate(expected)), **actual}
        outputs = [known.get(place) for place in range(len(subject.samples))]
        judgement = judge_file(subject, FileRun(tools, Artifact(Path()), outputs))
    return judgement.has_fault and same_difference(failure.outputs, judgement.outputs)
