"""Tells a decision that tracing froze, which is the model's matter, from a converter's fault."""

import inspect
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...checks.file_run import FileRun
from ...compare.strict import agree
from ...model.flat import Flat, Tensors, to_numpy
from ...model.source_lines import is_model_code, source_line
from ...model.subject import Subject
from ...model.tracing import traced_lines

_TO_PYTHON = {"__bool__", "__int__", "__float__", "__index__", "__len__", "item", "tolist", "numpy"}
Line = tuple[str, int]


class _Decisions(TorchFunctionMode):
    """Records each value that leaves PyTorch for Python, by the line of the model that takes it."""

    def __init__(self) -> None:
        super().__init__()
        self.taken: dict[Line, list[str]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in _TO_PYTHON:
            frame = inspect.currentframe()
            while frame and not is_model_code(frame.f_code.co_filename):
                frame = frame.f_back
            if frame:
                self.taken.setdefault((frame.f_code.co_filename, frame.f_lineno), []).append(repr(result))
        return result


def _trace(flat: Flat, sample: Tensors) -> Any:
    with flat.called():
        return torch.jit.trace(flat, tuple(tensor.clone() for tensor in sample), check_trace=False)


@torch.no_grad()
def frozen_line(subject: Subject, file: FileRun, failing: int) -> str:
    """Return the line, if the file does on the failing input just what PyTorch's own trace does."""
    flat = subject.model.get()
    with traced_lines() as warned:
        traced = _trace(flat, subject.samples[0].inputs)
    if not warned or subject.state:
        return ""
    try:
        outputs = [to_numpy(y) for y in traced(*(tensor.clone() for tensor in subject.samples[failing].inputs))]
    except RuntimeError:
        outputs = None
    actual = file.outputs[failing]
    if outputs is None or actual is None:
        alike = outputs is None and actual is None
    else:
        alike = agree(subject.names, outputs, actual, subject.rule)
        alike = alike and not agree(subject.names, subject.samples[failing].expected, outputs, subject.rule)
    if not alike:
        return ""
    taken = []
    for sample in (0, failing):
        with _Decisions() as decisions:
            flat.evaluate(subject.samples[sample].inputs)
        taken.append(decisions.taken)
    lines = [(filename, number) for filename, number, _ in warned]
    # A size is a plain number outside a trace, so a line that takes one has no record.
    changed = [line for line in lines if taken[0].get(line) != taken[1].get(line)]
    return source_line(*(changed or [line for line in lines if line not in taken[0]] or lines)[0])
