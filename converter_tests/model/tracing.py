"""What tracing a model freezes, and TorchScript in a form that a converter takes."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tag, nn

from ..core.finding import Finding, FindingKind, Severity
from ..core.recording import CodeLine, Operation, dense_tensors, is_model_code, record, running_line, source_line
from ..sources.programs import allow_eval
from ..targets.flow import Takes
from ..targets.interface import Model
from .flat import Flat, Tensors

# What a tracer says that it froze, with the line of the model's code.

TracedLine = tuple[str, int, str]  # a file, a line of it, and the warning
_SHOWN = 5
# The functions that take a tensor's values out of the graph.
_READING = {"__bool__", "__int__", "__float__", "__complex__", "__index__", "__array__", "__contains__", "item"}
_READING |= {"tolist", "numpy", "is_nonzero", "equal", "allclose", "tensor", "as_tensor", "new_tensor"}

FROZEN = FindingKind(
    "frozen-by-tracing", Severity.UNCHECKED, "what tracing froze at {subject} (TracerWarning: {warning})"
)
MORE_FROZEN = FindingKind(
    "more-frozen", Severity.UNCHECKED, "what tracing froze at {count} more lines, which are in the log"
)


@contextlib.contextmanager
def traced_lines() -> Iterator[list[TracedLine]]:
    """Collects each line that torch.jit's tracer warns about, even if the model's code has silenced warnings."""
    from torch.jit import TracerWarning

    lines: list[TracedLine] = []
    with warnings.catch_warnings():
        show = warnings.showwarning

        def note(message: Warning | str, category: type[Warning], filename: str, lineno: int, *more: Any) -> None:
            is_new = all(line[:2] != (filename, lineno) for line in lines)
            if issubclass(category, TracerWarning) and is_model_code(filename) and is_new:
                lines.append((filename, lineno, str(message)))
            show(message, category, filename, lineno, *more)

        warnings.simplefilter("always", TracerWarning)
        warnings.showwarning = note  # type: ignore[assignment]
        yield lines


@dataclass
class PythonReads:
    """What one call takes out of tensors and into Python, by the line of the model's code that takes it."""

    values: dict[CodeLine | None, list[Any]] = field(default_factory=dict)
    lengths: dict[CodeLine | None, list[int]] = field(default_factory=dict)
    sizes_vary: bool = False  # some tensor's shape depends on values

    def at(self, line: CodeLine) -> list[str]:
        """Return all that a line takes, in a form that can be compared with another call's."""
        return list(map(repr, (*self.values.get(line, ()), *self.lengths.get(line, ()))))


def python_reads(flat: Flat, inputs: Tensors) -> PythonReads:
    reads = PythonReads()

    def on_function(operation: Operation, result: Any) -> None:
        name = operation.name
        if name == "__len__":
            reads.lengths.setdefault(running_line(Flat.nested), []).append(result)
        elif name in _READING and dense_tensors((operation.args[name == "new_tensor" :], operation.kwargs)):
            reads.values.setdefault(running_line(Flat.nested), []).append(result)

    def on_operator(operation: Operation, result: Any) -> None:
        func = operation.func
        if Tag.data_dependent_output in func.tags:  # as when a tensor is a slice's end
            reads.values.setdefault(running_line(Flat.nested), []).append(result)
        reads.sizes_vary |= Tag.dynamic_output_shape in func.tags or func.namespace != "aten"

    @contextlib.contextmanager
    def recording() -> Iterator[None]:
        with record(on_function, functions=True), record(on_operator):
            yield

    flat.evaluate(inputs, mode=recording)
    return reads


def that_matter(lines: Sequence[TracedLine], flat: Flat, inputs: Tensors) -> list[TracedLine]:
    """For a file of fixed sizes, return the lines that froze more than a size. The tracer warns of both alike."""
    if not lines:
        return []
    try:
        reads = python_reads(flat, inputs)
    except Exception:  # the converter may have changed the model
        return list(lines)
    return [line for line in lines if reads.sizes_vary or line[:2] in reads.values]


def findings_of(lines: Sequence[TracedLine]) -> Iterator[Finding]:
    for filename, line, text in lines[:_SHOWN]:
        yield FROZEN(source_line(filename, line), warning=text.partition(". ")[0])
    if len(lines) > _SHOWN:
        yield MORE_FROZEN(count=len(lines) - _SHOWN)


# TorchScript in a form that a converter takes. The file is still compared with the original.


def in_form(model: Model, takes: Takes) -> Model:
    scripts = [module for module in model.module.modules() if isinstance(module, torch.jit.ScriptModule)]
    # torch.export sees through a script that was compiled in this process, but refuses the weights of a loaded one.
    loaded = any(not isinstance(weight, nn.Parameter) for script in scripts for weight in script.parameters())
    if not scripts or takes is Takes.ANY or (takes is Takes.EXPORTABLE and not loaded):
        return model
    with torch.no_grad():
        traced = torch.jit.trace(model.module, model.example, check_trace=False)  # it keeps the script's branches
    if takes is Takes.TRACEABLE:
        return replace(model, module=traced)
    from torch._export.converter import TS2EPConverter

    module = TS2EPConverter(traced, model.example).convert().module(check_guards=False)
    allow_eval(module)
    return replace(model, module=Flat(module.eval(), (model.example, {})))
