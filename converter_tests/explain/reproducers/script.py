"""The text of a reproducer's script: the templates of a target's tools, filled in for one part."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...core.artifact import NHWC, TensorInfo
from ...core.errors import CaseError
from ...core.result import Stage
from ...core.text import render
from ...targets.toolchain import Toolchain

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
    body = textwrap.indent("\n".join([*start, head, *lines]), "    ")
    return "\n".join([*imports, "class Part(torch.nn.Module):", body, ""])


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
