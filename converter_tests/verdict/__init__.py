"""Every check of a converted file, in the order in which they run. To add one, write its function and list it here.

A check reads the `Evidence`, and yields its findings and its figures. It sets no status: `core.status` makes that from
all the findings.
"""

import traceback
from collections.abc import Callable
from dataclasses import replace

from ..core.errors import UsageError, describe, fault_of
from ..core.finding import FindingKind, Raised, Severity
from ..core.result import Stage
from ..targets.wiring import TooManyRows
from .blindness import check_blind_outputs, check_conditioned_copy, check_hidden_layers, note_hidden_layers
from .budget import check_budget, check_budget_on_cpu
from .evidence import Evidence, Figures, Observations
from .feedback import check_drift
from .fixed_sizes import TOO_MANY_ROWS, check_fixed_sizes, too_many_rows
from .float16 import check_float16_noise, check_float16_range
from .hints import find_hints, note_quantizing_noise
from .layers import check_layers
from .probes import check_probes
from .quantization import (
    check_flattened_layers,
    check_layer_noise,
    check_preparation,
    explain_biases,
    explain_ranges,
    measure_cost,
)
from .runtime import check_gpu_share, note_layouts, note_unheld_probes, note_untried_sizes
from .saturation import check_saturation
from .strict import check_gpu_against_cpu, check_lacking_inputs, check_outputs
from .task_loss import check_near_miss, check_real_inputs, check_recognition, check_tasks
from .weights import check_rounded_weights, check_weights

# In the comments, "it" is the file.
CHECKS: tuple[Callable[[Evidence], Observations], ...] = (
    check_fixed_sizes,  # where it pads its outputs, every input has room. If not, there is nothing to compare
    # The strict rule, for a float file and for the float file behind a quantized one.
    check_outputs,  # its outputs are PyTorch's on every input and probe, up to rounding
    check_gpu_against_cpu,  # where they are not on a GPU, whether they are on the CPU
    check_lacking_inputs,  # it lacks only inputs that PyTorch does not read
    # `judges_reduced` is true only from here on, once it is known that the float file has not failed.
    measure_cost,  # size, latency, saturated tensors and operators left in float
    # A trained model's job, in reduced precision or with labels. No result here excuses a later check.
    check_tasks,  # it loses little of each output's metric, and no class
    check_near_miss,  # what a slight failure of the strict rule does to that metric
    check_recognition,  # it makes no more errors on labelled inputs than it may
    check_real_inputs,  # the inputs were not made up
    # Reduced precision, in the file or in the arithmetic.
    check_budget,  # each output's noise is within its budget, and is only noise
    check_budget_on_cpu,  # the same on the CPU in float32, where it ran elsewhere
    check_probes,  # without a float file, it follows the probes that it can take
    check_flattened_layers,  # no mask takes the whole range of a layer
    check_rounded_weights,  # its weights are the float file's, rounded
    check_weights,  # without a float file, they are PyTorch's
    check_float16_noise,  # a file that only stores float16 is no noisier than that explains
    check_layer_noise,  # each layer computes what its float twin does
    explain_biases,  # whether a failure comes from a bias that has overflowed
    check_float16_range,  # no layer overflows or underflows, and float16 was really used
    check_saturation,  # what it would lose on a processor whose int8 products saturate
    check_preparation,  # a calibrated file had pictures like those of training
    explain_ranges,  # whether a failure comes from ranges that were not calibrated for such inputs
    # Any precision.
    check_gpu_share,  # how much of it the GPU ran
    check_drift,  # on its own state, it does not drift away
    note_layouts,  # which tensors an app must lay out in an unusual way
    note_untried_sizes,  # which dynamic inputs had only their largest size
    note_unheld_probes,  # which probes its input types cannot hold
    find_hints,  # what would explain a mismatch
    # Whether a pass means anything. A fault that is found here names its own cause, and gets no hint.
    check_conditioned_copy,  # weights that may hide a fault are tested again, conditioned
    check_blind_outputs,  # the outputs tell the inputs apart
    check_hidden_layers,  # a fault would show in most layers
    check_layers,  # without a float file, and for `explain MODEL FILE`: each layer computes what PyTorch's does
    # What no check has answered.
    note_hidden_layers,  # in which layers a fault would have passed
    note_quantizing_noise,  # a float file is off by about as much as a quantized one would be
)

CHECK_FAILED = FindingKind(
    "check-failed",
    Severity.FAULT,
    "converter-tests itself failed in its check `{subject}`, so the file is not known to be right: {error}",
)


def run_checks(evidence: Evidence) -> None:
    """Add what each check yields to the evidence, where later ones see it. A check that raises is an error of ours."""
    for check in CHECKS:
        try:
            for observed in check(evidence):
                if isinstance(observed, Figures):
                    evidence.figures = replace(evidence.figures, **observed.measured)
                else:
                    evidence.findings.append(observed)
        except UsageError:
            raise
        except TooManyRows as error:
            evidence.findings.append(too_many_rows(error.needed, ["on a further input"]))
        except Exception as error:
            traceback.print_exc()
            raised = Raised(Stage.COMPARE, fault_of(error))
            evidence.findings.append(CHECK_FAILED(check.__name__, raised=raised, error=describe(error)))
        if evidence.has(TOO_MANY_ROWS):
            return
