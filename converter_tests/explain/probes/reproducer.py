"""Writes a folder to attach to a bug report, and runs its script to see that it shows the fault."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import torch

from ... import targets
from ...compare.budget import MIN_LAYER_SNR, MIN_SNR
from ...compare.tolerance import RTOL, tolerance, usual
from ...core.case import Precision
from ...core.environment import describe_machine
from ...core.errors import CaseError, describe
from ...core.files import write_text
from ...core.result import Result, Stage, Status
from ...reports.markdown import escape
from ...reports.messages import machine, outcome
from ...worker.heap import plug_holes
from ...worker.subject import Subject
from ..part import Request, fails_alike
from .probe import case_of, subject_of

_HANG_SECONDS = 60  # how long a script must hang to reproduce a timeout
_ATTEMPTS = 20  # the script stops at its first failure


def write(request: Request) -> tuple[str | None, str]:
    """The folder, and a note if there is something to add."""
    failure = request.failure
    assert failure is not None
    folder = request.case.folder / "reproducer"
    problems = []
    # Plain operators read best. A trace keeps what export does not show, such as PyTorch's fused attention.
    for form in (_as_code, _as_trace):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            _write_script(request, folder, *form(request, folder))
            _run_script(folder, failure)
        except Exception as error:
            problems.append(describe(error).partition("\n")[0])
        else:
            _write_summary(request, folder)
            return str(folder), ""
    shutil.rmtree(folder)
    return None, f"no script without the model's own code shows the fault, so there is no reproducer: {problems[0]}"


def _as_code(request: Request, folder: Path) -> tuple[Subject, dict[str, Any]]:
    subject = subject_of(request.case, request.part, as_graph=True)
    piece: Any = subject.model.model
    code = re.sub(r";  \w+( = \w+)* = None$", "", piece.code.strip(), flags=re.MULTILINE)
    weights = {
        "parameters": {name: tensor.detach() for name, tensor in piece.named_parameters(remove_duplicate=False)},
        "buffers": {name: tensor.detach() for name, tensor in piece.named_buffers(remove_duplicate=False)},
    }
    torch.save(weights, folder / "weights.pt")
    return subject, {"code": textwrap.indent(code, "    ")}


def _as_trace(request: Request, folder: Path) -> tuple[Subject, dict[str, Any]]:
    target = request.case.target
    if target.name != "tinynn" and ("exporter", "torchscript") not in target.options:
        raise CaseError("the converter does not take a trace")
    subject = subject_of(request.case, request.part)
    with torch.no_grad():
        torch.jit.save(torch.jit.trace(subject.model, subject.example()), folder / "traced.pt")
    return subject, {"code": ""}


def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(
        loader=loader,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(literal=repr, text=escape)
    return environment


def _write_script(request: Request, folder: Path, subject: Subject, form: dict[str, Any]) -> None:
    case, failure = case_of(request, subject), request.failure
    backend = targets.create(case)
    script = backend.script()
    if script is None or failure is None:
        raise CaseError("the target has no standalone form")
    if case.target.file:
        shutil.copy(case.target.file, folder / "converter.py")
    for recipe in backend.option_files(dict(case.target.options)):
        shutil.copy(recipe, folder / "recipe.json")
    rule, budget = subject.rule, None
    # Where the float file is already wrong, quantizing it would only blur the fault.
    if (
        backend.precision is not Precision.FP32
        and failure.stage is not Stage.CONVERT
        and not failure.message.startswith("before quantization")
    ):
        criteria = case.criteria
        by_layer = criteria.min_layer_snr or MIN_LAYER_SNR[backend.precision]
        budget = (
            by_layer
            if "--min-layer-snr" in failure.message
            else dict(criteria.min_snr).get("", MIN_SNR[backend.precision])
        )
    # The script knows nothing of rounding, so it gets no probe but the one that failed.
    count = subject.ordinary
    chosen = [n for n, origin in enumerate(subject.origins) if not origin.probe or origin.words == case.only_probe]
    data = {"inputs": [subject.samples[number] for number in chosen], "calibration": subject.calibration}
    torch.save(
        {key: [[t.clone() for t in sample] for sample in samples] for key, samples in data.items()},
        folder / "inputs.pt",
    )
    usually = [usual(values[:count]) for values in zip(*subject.expected, strict=True)]
    atols = [
        [
            float(tolerance(array, rule, one, number >= count).atol.min()) if one else 0.0
            for array, one in zip(subject.expected[number], usually, strict=True)
        ]
        for number in chosen
    ]
    axes = backend.dynamic_axes(subject.model, subject.samples[0])
    text = (
        _templates()
        .get_template(f"{script.template}.py.jinja")
        .render(
            **form,
            options=script.values,
            strided=bool(plug_holes(subject.model)),
            copies_inputs=subject.model.copies_inputs,
            dynamic=tuple(axes.get(index, {}) for index in range(len(subject.samples[0]))) if axes else None,
            rtol=RTOL if rule.rtol is None else rule.rtol,
            atols=[[float(f"{atol:.3g}") for atol in row] for row in atols],
            budget=budget,
            attempts=_ATTEMPTS,
        )
    )
    write_text(folder / "reproduce.py", text)


def _run_script(folder: Path, failure: Result) -> None:
    search_path = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    hangs = failure.status is Status.TIMEOUT
    try:
        run = subprocess.run(
            [sys.executable, "-B", "reproduce.py"],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(search_path)},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_HANG_SECONDS if hangs else None,
        )
    except subprocess.TimeoutExpired:
        return
    print(run.stdout, run.stderr)
    said = re.search(r"^FAILED at (\w+): (.*)", run.stdout, flags=re.MULTILINE)
    if failure.status is Status.CRASH:
        shown = not said and "PASSED" not in run.stdout and "converting" in run.stdout
    elif said and failure.status is Status.ERROR:
        # The suite words some errors itself, and the script has only the converter's raw ones.
        raw = failure.message.partition(":")[0].endswith(("Error", "Exception"))
        shown = said[1] == failure.stage and (not raw or fails_alike(failure, replace(failure, message=said[2])))
    else:
        shown = bool(said and said[1] == failure.stage == Stage.COMPARE)
    if not shown:
        last = said[0] if said else (run.stdout.strip() or run.stderr.strip()).rpartition("\n")[2]
        raise CaseError(f"the script ended with: {last[:300]}")


def _write_summary(request: Request, folder: Path) -> None:
    failure = request.failure
    assert failure is not None
    text = (
        _templates()
        .get_template("README.md.jinja")
        .render(
            culprit=failure.culprit,
            failure=failure,
            outcome=outcome(failure),
            files=sorted(path.name for path in folder.iterdir()),
            machine=machine(describe_machine()),
        )
    )
    write_text(folder / "README.md", text)
