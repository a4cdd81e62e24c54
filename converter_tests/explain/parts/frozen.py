"""Tells a decision that tracing froze, which is the model's matter, from a converter's fault."""

from typing import Any

import torch

from ...checks.file_run import FileRun
from ...compare.strict import agree
from ...core.recording import source_line
from ...model.flat import Flat, Tensors, to_numpy
from ...model.subject import Subject
from ...model.tracing import python_reads, traced_lines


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
    traced_reads, failing_reads = (python_reads(flat, subject.samples[place].inputs) for place in (0, failing))
    lines = [(filename, number) for filename, number, _ in warned]
    changed = [line for line in lines if traced_reads.at(line) != failing_reads.at(line)]
    # A size is a plain number outside a trace, so a line that takes one has no record.
    unrecorded = [line for line in lines if not traced_reads.at(line)]
    return source_line(*(changed or unrecorded or lines)[0])
