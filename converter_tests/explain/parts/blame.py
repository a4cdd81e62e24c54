"""Whether the model, the converter or the runtime is at fault. A float file is run again in the plainest way."""

import contextlib
from typing import Any

import torch

from ...compare.strict import agree
from ...core.artifact import Artifact, Precision
from ...core.errors import describe
from ...core.recording import source_line
from ...core.result import Culprit
from ...model.flat import Flat, Tensors, to_numpy
from ...model.subject import Subject
from ...model.tracing import python_reads, traced_lines
from ...targets.protocols import Simulator
from ...targets.toolchain import Toolchain
from ...targets.wiring import connect
from ...verdict.evidence import FileRun, open_and_run, run_file
from ...verdict.strict import judge_file

# Tells a decision that tracing froze, which is the model's matter, from a converter's fault.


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


# Whether the converter or the runtime is at fault: a float file is run again in the plainest way that there is.

UNFREEZE = "Keep it in tensors: torch.where for an `if`, and no int(), float(), len() or .item()"


def blame(tools: Toolchain, subject: Subject, artifact: Artifact) -> Culprit | None:
    """For a quantized file, the answer is about the float file that it was made from."""
    artifact = artifact.unquantized or artifact
    plain = tools.without_optimisations(artifact)
    how = plain.flow.runtime.plain_words if plain else "when PyTorch runs the converter's last graph"
    try:
        if plain and artifact.precision is Precision.FP32:
            file = open_and_run(plain, artifact, subject)
        elif isinstance(tools.exporter, Simulator):
            file = run_file(tools, artifact, connect(tools.exporter.simulate(subject.to_convert()), artifact), subject)
        else:
            return None
    except Exception as error:
        return Culprit("", blame="converter", notes=(f"the same file also fails {how}: {describe(error)}",))
    judgement = judge_file(subject, file)
    with contextlib.suppress(Exception):  # not every model can be traced
        line = frozen_line(subject, file, judgement.failing) if judgement.failing else ""
        if line:
            note = f"tracing froze a Python decision on that line, in PyTorch's own trace too. {UNFREEZE}"
            return Culprit("", source=line, blame="model", notes=(note,))
    if judgement.has_fault:
        return Culprit("", blame="converter", notes=(f"the same file is also wrong {how}",))
    return Culprit("", blame="runtime", notes=(f"the same file is right {how}",))
