"""The text of a reproducer's script: the templates of a target's tools, filled in for one part."""

import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...case.converted import compiled
from ...core.artifact import NCHW, NHWC, Artifact, TensorInfo, held_as
from ...core.errors import PACKAGE, CaseError
from ...core.files import write_text
from ...core.result import Stage
from ...core.text import render
from ...model.subject import Subject
from ...targets.converters.user import Target
from ...targets.interface import Model, Workspace
from ...targets.registry import BY_SUFFIX
from ...targets.rules import uses_tensorflow
from ...targets.toolchain import Toolchain
from ...targets.wiring import connect
from ..part import PartRequest

TEMPLATES = Path(__file__).with_name("templates")
_ATTEMPTS = 20  # for a fault that shows on some conversions only. The script stops at its first failure
_IMPORT = re.compile(r"^ *((?:import|from \S+ import) .*)\n", re.MULTILINE)


def script(tools: Toolchain, runtime: str, stage: Stage, part: str, facts: Mapping[str, Any]) -> str:
    """Return a script that goes as far as the stage. A runtime's template has its load, then @@run, then one call."""

    def filled(name: str) -> str:
        template = TEMPLATES / f"{name}.jinja"
        if not template.is_file():
            raise CaseError(f"there is no template {template.name}")
        return render(template, **facts)

    def reaches(other: Stage) -> bool:
        return list(Stage).index(stage) >= list(Stage).index(other)

    quantizer = tools.flow.quantizer
    quantizes = quantizer and tools.quantizes and reaches(Stage.QUANTIZE)
    load, _, run = filled(f"{runtime}.run").partition("@@run\n") if reaches(Stage.LOAD) else ("", "", "")
    steps = render(
        TEMPLATES / "steps.jinja",
        **facts,
        stage=stage.value,
        convert="".join(filled(converter.module) for converter in tools.flow.converters),
        quantize=filled(f"{quantizer.module}.quantize") if quantizer and quantizes else "",
        load=load,
        run=run.rstrip() if reaches(Stage.RUN) else "",
        compares=reaches(Stage.COMPARE),
    )
    imports = {*_IMPORT.findall(steps), *_IMPORT.findall(part)}
    once, loop, repeated = _IMPORT.sub("", steps).partition("@@loop\n")
    if loop:
        once += f"for attempt in range({_ATTEMPTS}):  # it fails on some conversions only\n"
    return render(
        TEMPLATES / "reproduce.py.jinja",
        headline=facts["headline"],
        imports="\n".join(sorted(imports, key=lambda line: (line.startswith("from"), line))),
        part=_IMPORT.sub("", part).strip(),
        body=(once + textwrap.indent(repeated, "    ")).rstrip(),
    )


def part_class(code: str, parameters: Sequence[str], buffers: Sequence[str], copies_inputs: bool) -> str:
    """Return a module's source, with its imports, from the code of a graph's `forward`."""
    head, *lines = re.sub(r";  \w+( = \w+)* = None$", "", code.strip(), flags=re.MULTILINE).splitlines()
    if copies_inputs:  # it writes to them
        lines[:0] = [f"    {name} = {name}.clone()" for name in re.findall(r", (\w+)", head)]
    weights = [f"    self.{name} = torch.nn.Parameter(data[{name!r}])" for name in parameters]
    weights += [f"    self.register_buffer({name!r}, data[{name!r}])" for name in buffers]
    start = ["def __init__(self):", "    super().__init__()", *weights, ""] if weights else []
    uses = {r"\boperator\.": "import operator", r"\b(inf|nan)\b": "from math import inf, nan"}
    uses[r"\bdevice\("] = "from torch import device"
    imports = [line for pattern, line in uses.items() if re.search(pattern, code)]
    imports += library_imports(re.findall(r"torch\.ops\.(\w+)", code))
    body = textwrap.indent("\n".join([*start, head, *lines]), "    ")
    return "\n".join([*imports, "class Part(torch.nn.Module):", body, ""])


def library_imports(namespaces: Iterable[str]) -> list[str]:
    """Return the imports that register the operators of these namespaces, as `import torchvision` does its own."""
    return [f"import {name}" for name in sorted(set(namespaces)) if name in sys.modules]


def to_file(value: str, tensor: TensorInfo) -> str:
    """Return the Python that makes one of PyTorch's arrays what the file takes."""
    if tensor.layout == NHWC:
        value = f"np.moveaxis({value}, 1, -1)"
    if tensor.scale is not None and "float" in tensor.model_dtype:
        low = -128 if tensor.dtype == "int8" else 0
        value = f"(np.rint({value} / {tensor.scale!r}) + {tensor.zero_point}).clip({low}, {low + 255})"
    return f"{value}.astype({tensor.dtype!r})" if tensor.model_dtype else value


def from_file(value: str, tensor: TensorInfo) -> str:
    if tensor.scale is not None and "float" in tensor.model_dtype:
        value = f"({value}.astype('float32') - {tensor.zero_point}) * {tensor.scale!r}"
    return f"np.moveaxis({value}, -1, 1)" if tensor.layout == NHWC else value


# What the templates must know of a target's converters and its runtime.

_STAND_IN = '''class Target:
    """The base class that converter.py imports."""

    layout = "nchw"
'''


def add_tools(facts: dict[str, Any], request: PartRequest, tools: Toolchain, subject: Subject, folder: Path) -> str:
    """Add what the templates of the converters and the runtime must know, and return the runtime's name."""
    assert request.failure is not None
    stage = request.failure.stage
    spec = request.job.case.target
    model = subject.to_convert()
    target = tools.options.get("target")
    layout = target.layout if target else tools.options.get("layout", NCHW)
    inputs, outputs = (held_as(side, layout, "args") for side in (model.inputs, model.outputs))
    suffix = Path(request.failure.artifact or "").suffix
    runtime = tools.flow.runtime.module
    options = dict(tools.options)
    if target:
        shutil.copy(spec.file, folder / "converter.py")
        write_text(folder / f"{PACKAGE.name}.py", _STAND_IN)
        if type(target).load is Target.load and suffix in BY_SUFFIX:
            runtime = BY_SUFFIX[suffix].runtime.module
            options = BY_SUFFIX[suffix].with_defaults({**options, "runtime": "litert"})
    feed = (
        f"{port.name_in_file!r}: {to_file(f'inputs[{i}]', TensorInfo('', layout=port.layout))}"
        for i, port in enumerate(inputs)
    )
    stem = "quantized" if tools.quantizes and tools.flow.name == "litert" else "model"
    facts |= {
        "options": options,
        "file": "str(path)" if target else f'"{stem}{suffix}"',
        "suffix": suffix,
        "users_class": spec.name.rpartition(":")[2] if target else "",
        "input_names": [port.name for port in inputs],
        "output_count": len(outputs),
        "dynamic_axes": {inputs[index].name: dict(axes) for index, axes in model.dynamic_axes.items()},
        "last_inputs": [place for place, port in enumerate(inputs) if port.layout == NHWC],
        "last_outputs": [place for place, port in enumerate(outputs) if port.layout == NHWC],
        "calibrates": bool(model.calibration),
        "calibration_feed": f"{{{', '.join(feed)}}}",
        "tinynn_arguments": lambda quantized: _tinynn_arguments(model, tools, quantized),
        "uses_tensorflow": lambda: uses_tensorflow(options),
        "providers": lambda: _providers(options),
    }
    if runtime == "tflite" and stage is not Stage.CONVERT:
        facts |= _tflite_calls(tools, model, request.folder / "trial", folder, stage in (Stage.RUN, Stage.COMPARE))
    return runtime


def _tinynn_arguments(model: Model, tools: Toolchain, quantized: bool) -> str:
    from ...targets.converters.tinynn import arguments

    return ", ".join(f"{key}={value!r}" for key, value in arguments(model, tools.options, quantized).items())


def _providers(options: dict[str, Any]) -> list[str]:
    from ...targets.runtimes.onnx_runtime import full_names

    return full_names(options["providers"])


def _tflite_calls(tools: Toolchain, model: Model, scratch: Path, folder: Path, runs: bool) -> dict[str, Any]:
    """Only a converted file tells the order, the layout and the type of its tensors."""
    from ...targets.runtimes.tflite import RESOLVERS

    facts: dict[str, Any] = {"resolvers": RESOLVERS, "held_inputs": "inputs", "held_outputs": "results"}
    scratch.mkdir(exist_ok=True)
    workspace = Workspace(scratch, writes_recipe=True)
    if not (runs or tools.quantizes):
        return facts
    artifact = compiled(tools.exporter.convert(model, tools.options, workspace), tools, workspace)
    try:
        if tools.quantizes:
            artifact = tools.quantizer.quantize(artifact.set_aside(), model, tools.options, workspace)
    except Exception:
        if runs:  # otherwise it is the fault that the script is to show
            raise
    if (scratch / "recipe.json").exists():
        shutil.copy(scratch / "recipe.json", folder)
    return facts | _by_index(tools, artifact) if runs else facts


def _by_index(tools: Toolchain, artifact: Artifact) -> dict[str, str]:
    from ...targets.formats.tflite import read_flatbuffer

    graph = read_flatbuffer(artifact.path)
    with tools.on_cpu.open(artifact) as file:
        runner = connect(file, artifact)
    names = [port.name for port in artifact.inputs]
    inputs = sorted(runner.inputs, key=lambda tensor: graph.place_of("inputs", tensor.name))
    given = (to_file(f"inputs[{names.index(tensor.model_name)}]", tensor) for tensor in inputs)
    made = (from_file(f"results[{graph.place_of('outputs', one.name)}]", one) for one in runner.outputs)
    return {"held_inputs": f"[{', '.join(given)}]", "held_outputs": f"[{', '.join(made)}]"}
