"""Writes a folder to attach to a bug report. It is kept only if its script fails as the part did."""

import ast
import importlib.util
import itertools
import re
import shutil
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2
import torch

from ... import targets
from ...checks.reduced.budget_rule import judge_quantized
from ...compare.budget import default_budget
from ...compare.tolerance import RTOL, tolerance, usual
from ...core.environment import describe_machine
from ...core.errors import PACKAGE, CaseError, describe
from ...core.files import write_text
from ...core.result import Result, Stage, Status
from ...core.sample import Sample, by_output
from ...core.text import escape
from ...model.subject import Subject
from ...reports.messages import machine, outcome
from ...targets.registry import BY_SUFFIX
from ...targets.toolchain import Toolchain, module_name
from ...worker import process
from ...worker.toolchain import toolchain_for
from ..part import Request
from .rehearsal import require_same_failure
from .subjects import subject_of

_ATTEMPTS = 20  # the script stops at its first failure
_SCRIPT = Path(__file__).with_name("reproduce.py")
_COPIES = "adapters"  # the package's name in the folder
_CASE = """\
\"\"\"The module to convert, and how.\"\"\"

import operator
from math import inf, nan

import torch
from torch import device

"""


def write_reproducer(request: Request) -> tuple[str | None, str]:
    """The folder, or else a note on why there is none."""
    failure = request.failure
    folder = request.job.folder / "reproducer"
    assert failure is not None
    problems = []
    # Plain operators read best. A trace keeps what export does not show, such as PyTorch's fused attention.
    # A plain SNR is tried first, since the whole rule of budgets makes a reproducer several times as long.
    tools = toolchain_for(request.job.case)
    min_snr = _budget(request, tools, failure)
    if tools.is_reduced and min_snr is None:
        tools = tools.baseline
    for as_code, whole_rule in itertools.product((True, False), (False,) if min_snr is None else (False, True)):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            subject = subject_of(request.job, request.part, as_graph=as_code)
            chosen = _choose_samples(subject, failure, min_snr is not None)
            code, weights = _as_code(subject) if as_code else _as_trace(subject, folder)
            _write_data(folder, subject, chosen, weights)
            quantized = tools.quantizes or "quantize" in code
            settings = _copy_tools(folder, request, tools, min_snr is not None, quantized)
            settings |= _rule(subject, chosen, min_snr)
            settings["BUDGET_RULE"] = _copy(judge_quantized.__module__, folder) if whole_rule else None
            lines = "".join(f"{name} = {value!r}\n" for name, value in settings.items())
            write_text(folder / "case.py", f"{_CASE}{lines}{code}")
            require_same_failure(folder, request.folder, failure, subject, chosen, tools)
        except Exception as error:
            problems.append(describe(error).partition("\n")[0])
        else:
            _write_summary(folder, failure, tools)
            return str(folder), ""
    shutil.rmtree(folder)
    return None, f"no script without the model's own code shows the fault, so there is no reproducer: {problems[0]}"


def _budget(request: Request, tools: Toolchain, failure: Result) -> float | None:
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


def _as_code(subject: Subject) -> tuple[str, dict[str, Any]]:
    piece: Any = subject.model.get().model
    code = re.sub(r";  \w+( = \w+)* = None$", "", piece.code.strip(), flags=re.MULTILINE)
    weights = {
        "parameters": {name: tensor.detach() for name, tensor in piece.named_parameters(remove_duplicate=False)},
        "buffers": {name: tensor.detach() for name, tensor in piece.named_buffers(remove_duplicate=False)},
    }
    return f"\n\nclass Part(torch.nn.Module):\n{textwrap.indent(code, '    ')}\n", weights


@torch.no_grad()
def _as_trace(subject: Subject, folder: Path) -> tuple[str, dict[str, Any]]:
    with subject.model.get().called():
        traced = torch.jit.trace(subject.model.get(), subject.to_convert().example, check_trace=False)
    torch.jit.save(traced, folder / "traced.pt")
    return "", {}


def _write_data(folder: Path, subject: Subject, chosen: list[int], weights: dict[str, Any]) -> None:
    def copies(samples: Iterable[Sample]) -> list[list[torch.Tensor]]:
        return [[tensor.clone() for tensor in sample.inputs] for sample in samples]

    inputs = copies(subject.samples[number] for number in chosen)
    calibration = copies(subject.calibration)
    example = inputs[0] if chosen[0] == 0 else copies(subject.samples[:1])[0]
    torch.save({"example": example, "inputs": inputs, "calibration": calibration, **weights}, folder / "data.pt")


def _rule(subject: Subject, chosen: list[int], min_snr: float | None) -> dict[str, Any]:
    """What the script must know of the model, and of what counts as a difference."""
    model = subject.to_convert()
    rule = subject.rule
    last = chosen[-1]
    usually = [usual(values) for values in by_output(subject.ordinary)]
    atols = [
        float(tolerance(array, rule, one, subject.samples[last].is_probe).atol.min()) if one else 0.0
        for array, one in zip(subject.samples[last].expected, usually, strict=True)
    ]
    return {
        "INPUTS": [(port.name, port.shape, port.layout) for port in model.inputs],
        "OUTPUTS": [(port.name, port.shape, port.layout) for port in model.outputs],
        "DYNAMIC_AXES": model.dynamic_axes,
        "WRITES_TO_INPUTS": subject.model.get().copies_inputs,
        "KEEPS_STATE": bool(subject.state),
        "FIRST_COMPARED": len(chosen) - 1 if min_snr is None else 0,
        "UNORDERED": rule.unordered,
        "RTOL": RTOL if rule.rtol is None else rule.rtol,
        "ATOLS": [float(f"{atol:.3g}") for atol in atols],
        "MIN_SNR": min_snr,
        "THREADS": process.threads(),
        "ATTEMPTS": _ATTEMPTS,
    }


def _copy_tools(folder: Path, request: Request, tools: Toolchain, reduced: bool, quantized: bool) -> dict[str, Any]:
    """Copy the very modules that the pipeline called, so that the two cannot drift apart. Returns their names."""
    assert request.failure is not None
    target = request.job.case.target
    unusual = tools.on_cpu != tools or tools.options.get("io") == "uint8" or bool(tools.options.get("keep_float"))
    converters = [_copy(module_name("converters", converter.module), folder) for converter in tools.flow.converters]
    checkers = tools.checkers if request.failure.stage is Stage.CHECK else []
    script = _SCRIPT.read_text()
    for name in re.findall(rf"^from ({PACKAGE.name}\S+) import", script, flags=re.MULTILINE):
        script = script.replace(name, _copy(name, folder))
    write_text(folder / _SCRIPT.name, script)
    (folder / _COPIES / "__init__.py").touch()
    if target.file:
        shutil.copy(target.file, folder / "converter.py")
        write_text(folder / f"{PACKAGE.name}.py", f"from {converters[0]} import Target  # converter.py needs it\n")
        usual_flow = BY_SUFFIX.get(Path(request.failure.artifact or "").suffix)
        if usual_flow:  # its runtime opens the file, unless the target does
            _copy(module_name("runtimes", usual_flow.runtime.module), folder, quantized)
    return {
        "CONVERTERS": converters,
        "CHECKERS": [_copy(checker.check.__module__, folder, unusual=reduced) for checker in checkers],
        "QUANTIZER": _copy(tools.quantizer.quantize.__module__, folder, unusual)
        if reduced and tools.quantizes
        else None,
        "RUNTIME": _copy(
            tools.runtime.open_file.__module__, folder, unusual or (quantized and targets.runs_onnx(target))
        ),
        "USERS_CLASS": target.name.rpartition(":")[2] if target.file else None,
        "OPTIONS": {key: value for key, value in tools.options.items() if key != "target"},
    }


def _copy(name: str, folder: Path, unusual: bool = False) -> str:
    """Copy one of this package's modules, with those that it imports. Returns the copy's name.

    An import in the first branch of an `if` serves types or an `unusual` option, such as a GPU.
    It is followed only for such an option.
    """
    parts = name.split(".")[1:]
    source, copy = (root.joinpath(*parts).with_suffix(".py") for root in (PACKAGE, folder / _COPIES))
    if source.is_file() and not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
        nodes = list(ast.walk(ast.parse(source.read_bytes())))
        outer = (one for scope in nodes if isinstance(scope, ast.Module | ast.FunctionDef) for one in scope.body)
        optional = [one for branch in outer if isinstance(branch, ast.If) and not unusual for one in branch.body]
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.level and node not in optional:
                home = importlib.util.resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                for imported in (home, *(f"{home}.{alias.name}" for alias in node.names)):
                    _copy(imported, folder, unusual)
    return ".".join([_COPIES, *parts])


def _write_summary(folder: Path, failure: Result, tools: Toolchain) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["text"] = escape
    text = environment.get_template("README.md.jinja").render(
        culprit=failure.culprit,
        failure=failure,
        outcome=outcome(failure),
        files=sorted(path.name for path in folder.iterdir()),
        machine=machine(describe_machine(tools.flow.packages or targets.PACKAGES)),
    )
    write_text(folder / "README.md", text)
