"""Every check of a converted file, in the order in which they run. To add one, write its module and list it here.

A check reads the `Evidence` and yields findings. It sets no status: `core.verdict` makes that from all the findings.
"""

import traceback
from collections.abc import Iterable
from typing import Protocol

from ..core.errors import UsageError, describe, fault_of
from ..core.finding import Finding, FindingKind, Raised, Severity
from ..core.result import Stage
from . import (
    blind_outputs,
    bounded_sizes,
    conditioned_copy,
    feedback,
    gpu,
    hidden_layers,
    hints,
    layers,
    layouts,
    unheld_probes,
)
from .evidence import Evidence
from .reduced import (
    budget,
    cost,
    flattened_layers,
    float16,
    float16_noise,
    layer_noise,
    on_cpu,
    preparation,
    probes,
    ranges,
    saturation,
    weights_of_float_file,
    weights_of_model,
)
from .strict import cpu_answer, lacking_inputs, outputs
from .tasks import losses, real_inputs, recognition


class Check(Protocol):
    """A module with these two functions."""

    def applies(self, evidence: Evidence) -> bool:
        """Whether there is anything for it to do, given the case and what the checks before it have found."""

    def run(self, evidence: Evidence) -> Iterable[Finding]:
        """Yield what it finds. Numbers for the result go into ``evidence.figures``."""


CHECKS: tuple[Check, ...] = (
    # The strict rule, for a float file and for the float file behind a quantized one.
    outputs,  # its outputs are PyTorch's on every input and probe, up to rounding
    cpu_answer,  # where they are not on a GPU, whether they are on the CPU
    lacking_inputs,  # it lacks only inputs that PyTorch does not read
    cost,  # in reduced precision: size, latency, saturated tensors and operators left in float
    # A trained model's job, in reduced precision or with labels. It only adds to what the file must meet.
    losses,  # it loses little of each output's metric, and no class
    recognition,  # it makes no more errors on labelled images than it may
    real_inputs,  # the inputs were not made up
    # Reduced precision, in the file or in the arithmetic.
    budget,  # each output's noise is within its budget, and is only noise
    on_cpu,  # the same on the CPU in float32, where it ran elsewhere
    probes,  # without a float file, it follows the probes that it can take
    flattened_layers,  # no mask takes the whole range of a layer
    weights_of_float_file,  # its weights are the float file's, rounded
    weights_of_model,  # without a float file, they are PyTorch's
    float16_noise,  # a file that only stores float16 is no noisier than that explains
    layer_noise,  # each layer computes what its float twin does
    float16,  # no layer overflows or underflows, and float16 was really used
    saturation,  # what it would lose on a processor whose int8 products saturate
    preparation,  # a calibrated file had pictures like those of training
    ranges,  # whether a failure comes from ranges that were not calibrated for such inputs
    # Any precision.
    gpu,  # how much of it the GPU ran
    feedback,  # on its own state, it does not drift away
    layouts,  # which tensors an app must lay out in an unusual way
    bounded_sizes,  # which dynamic inputs had only their largest size
    unheld_probes,  # which probes its input types cannot hold
    hints,  # what would explain a mismatch
    # Whether a pass means anything.
    conditioned_copy,  # weights that may hide a fault are tested again, conditioned
    blind_outputs,  # the outputs tell the inputs apart
    hidden_layers,  # a fault would show in most layers
    layers,  # without a float file, each layer computes what PyTorch's does
)

CHECK_FAILED = FindingKind(
    "check-failed",
    Severity.FAULT,
    "converter-tests itself failed in its check `{subject}`, so the file is not known to be right: {error}",
)


def run_checks(evidence: Evidence) -> None:
    """Add the findings of each check that applies to the evidence. A check that raises is an error of ours."""
    for check in CHECKS:
        try:
            if check.applies(evidence):
                for finding in check.run(evidence):
                    evidence.findings.append(finding)
        except UsageError:
            raise
        except Exception as error:
            traceback.print_exc()
            name = getattr(check, "__name__", "").removeprefix(f"{__name__}.")
            raised = Raised(Stage.COMPARE, fault_of(error))
            evidence.findings.append(CHECK_FAILED(name, raised=raised, error=describe(error)))
