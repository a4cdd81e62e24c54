"""Writes a folder to attach to a bug report. It is kept only if its script fails as the part did."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ... import targets
from ...case.origin import toolchain_for
from ...compare import metrics
from ...compare.budget import default_budget
from ...compare.metrics import MAX_DB
from ...compare.tolerance import RTOL, tolerance, usual
from ...core import store
from ...core.arrays import read_npz
from ...core.artifact import Artifact, Precision
from ...core.environment import describe_machine
from ...core.errors import PACKAGE, CaseError, Fault, describe
from ...core.files import write_text
from ...core.result import Result, Stage, Status
from ...core.sample import by_output
from ...core.text import render
from ...model.flat import Tensors
from ...model.subject import Subject
from ...reports.messages import machine, outcome
from ...targets import onnx2tf_program
from ...targets.toolchain import Toolchain
from ...verdict.budget import Standard, judge_quantized
from ...verdict.evidence import FileRun
from ...verdict.strict import judge_file
from ..part import PartRequest, same_difference, same_fault
from ..parts.subjects import subject_of
from . import script
from .script import add_tools

# Runs a reproducer's script, to see that it fails in the same way as the part that it was written for.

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


_INLINE = 16  # lines of a part's class. A longer one gets a file of its own
_PART = """import os
import torch

data = torch.load(os.path.join(os.path.dirname(__file__), "data.pt"))
"""
_SMALL = 65536  # bytes


def write_reproducer(request: PartRequest) -> tuple[str | None, str]:
    """The folder, or else a note on why there is none."""
    failure = request.failure
    folder = request.job.folder / "reproducer"
    assert failure is not None
    problems = []
    tools = toolchain_for(request.job.case)
    min_snr = _budget(request, tools, failure)
    if tools.is_reduced and min_snr is None:
        tools = replace(tools.baseline, precision=Precision.FP32)
    # Plain operators read best. A trace keeps what export does not show, such as PyTorch's fused attention.
    for as_code in (True, False):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            subject = subject_of(request.job, request.part, as_graph=as_code)
            chosen = _choose_samples(subject, failure, min_snr is not None)
            part, facts = _as_code(subject, folder) if as_code else _as_trace(subject, folder)
            _write_data(folder, subject, chosen, facts.pop("weights"))
            facts |= _rule(subject, chosen[-1], min_snr)
            facts["loops"] = bool(facts["strided"] or (failure.culprit and failure.culprit.attempts > 1))
            facts["headline"] = f"A part of a model that ends in {outcome(failure)} on {tools.flow.name}"
            runtime = add_tools(facts, request, tools, subject, folder)
            write_text(
                folder / "reproduce.py", script.script(tools, runtime, failure.stage or Stage.COMPARE, part, facts)
            )
            require_same_failure(folder, request.folder, failure, subject, chosen, tools)
        except Exception as error:
            problems.append(describe(error).partition("\n")[0])
        else:
            _write_summary(folder, failure, tools)
            return str(folder), ""
    shutil.rmtree(folder)
    return None, f"no script without the model's own code shows the fault, so there is no reproducer: {problems[0]}"


def _budget(request: PartRequest, tools: Toolchain, failure: Result) -> float | None:
    """The SNR that the script asks in reduced precision. None if it fails in float32, where that would only blur."""
    figures = failure.quantization
    if not tools.is_reduced or failure.stage is Stage.CONVERT or (figures and figures.float_failed):
        return None
    by_layer = figures and figures.min_layer_snr_db
    if figures and by_layer and any(layer.arithmetic_snr_db < by_layer for layer in figures.layers):
        return by_layer
    return dict(request.job.case.criteria.min_snr).get("", default_budget(tools.precision, tools.arithmetic))


def _choose_samples(subject: Subject, failure: Result, quantized: bool) -> list[int]:
    """The script knows nothing of rounding, so it gets no input but the one that failed, and the calls before it."""
    if failure.failing_input is None:
        died_running = failure.stage is Stage.RUN and failure.status is not Status.ERROR and not quantized
        return list(range(len(subject.samples) if died_running else len(subject.ordinary)))
    for place, sample in enumerate(subject.samples):
        if sample.id == failure.failing_input.id:
            return list(range(place + 1)) if subject.state else [place]
    raise CaseError("the input that fails has another shape than the one that was exported")


def _as_code(subject: Subject, folder: Path) -> tuple[str, dict[str, Any]]:
    """Return the part's source for the script, and what the templates must know of it."""
    flat = subject.model.get()
    piece: Any = flat.model
    parameters = {name: tensor.detach() for name, tensor in piece.named_parameters(remove_duplicate=False)}
    buffers = {name: tensor.detach() for name, tensor in piece.named_buffers(remove_duplicate=False)}
    weights = parameters | buffers
    source = script.part_class(piece.code, list(parameters), list(buffers), flat.copies_inputs)
    if source.count("\n") > _INLINE:
        write_text(folder / "part.py", _PART + source)
        source = "from part import Part\n"
    strided = sorted({x.nbytes for x in weights.values() if not x.is_contiguous() and x.nbytes < _SMALL})
    return source, {"make": "Part().eval()", "weights": weights, "strided": strided}


@torch.no_grad()
def _as_trace(subject: Subject, folder: Path) -> tuple[str, dict[str, Any]]:
    with subject.model.get().called():
        traced = torch.jit.trace(subject.model.get(), subject.to_convert().example, check_trace=False)
    torch.jit.save(traced, folder / "traced.pt")
    imports = script.library_imports(re.findall(r"(\w+)::", str(traced.inlined_graph)))
    facts = {"make": 'torch.jit.load("traced.pt").eval()', "weights": {}, "strided": []}
    return "".join(f"{line}\n" for line in imports), facts


def _write_data(folder: Path, subject: Subject, chosen: list[int], weights: dict[str, Any]) -> None:
    def copies(calls: Iterable[Tensors]) -> list[Tensors]:
        return [tuple(tensor.clone() for tensor in call) for call in calls]

    example = subject.to_convert().example
    calls = copies(subject.samples[number].inputs for number in chosen)
    data = {**weights, "example": example, "calls": calls, "calibration": copies(subject.calibration_calls)}
    torch.save(data, folder / "data.pt")


def _rule(subject: Subject, place: int, min_snr: float | None) -> dict[str, Any]:
    """What counts as a difference on the sample that is compared."""
    rule = subject.rule
    sample = subject.samples[place]
    rtol = RTOL if rule.rtol is None else rule.rtol
    tolerances = [
        (rtol, float(f"{tolerance(array, rule, one, sample.is_probe).atol.min():.3g}")) if one else (0, 0)
        for array, one in zip(sample.expected, map(usual, by_output(subject.ordinary)), strict=True)
    ]
    has_complex = any(metrics.kind(array) == "complex" for array in sample.expected)
    return {"tolerances": tolerances, "min_snr": min_snr, "unordered": rule.unordered, "has_complex": has_complex}


def _write_summary(folder: Path, failure: Result, tools: Toolchain) -> None:
    text = render(
        script.TEMPLATES / "README.md.jinja",
        culprit=failure.culprit,
        failure=failure,
        outcome=outcome(failure),
        files=sorted(path.name for path in folder.iterdir()),
        machine=machine(describe_machine(tools.flow.packages or targets.PACKAGES)),
    )
    write_text(folder / "README.md", text)
