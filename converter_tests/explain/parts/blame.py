"""Whether the converter or the runtime is at fault: a float file is run again in the plainest way that there is."""

import contextlib

from ...checks.file_run import open_and_run, run_file
from ...checks.strict.outputs import judge_file
from ...core.artifact import Artifact, Precision
from ...core.errors import describe
from ...core.result import Culprit
from ...model.subject import Subject
from ...targets.protocols import Simulator
from ...targets.toolchain import Toolchain
from ...targets.wiring import connect
from .frozen import frozen_line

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
