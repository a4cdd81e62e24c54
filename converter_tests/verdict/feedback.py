"""A file whose outputs are its next call's inputs does not drift away from PyTorch, with each on its own state."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..compare import metrics
from ..compare.output import compare_output
from ..core.errors import describe, fault_of
from ..core.finding import Finding, FindingKind, Raised, Severity
from ..core.result import OutputResult, Stage, Status
from ..core.sample import Outputs
from ..core.status import verdict
from ..inputs.sequences import drift_of
from ..model.flat import to_numpy
from ..model.subject import Steps
from .budget import SNR_UNDER_BUDGET
from .differences import finding_of
from .evidence import Evidence, Figures, Observations

_MARGIN = 10  # times PyTorch's own drift under rounding, up to which the file's is rounding too

FAILS_ON_OWN_STATE = FindingKind(
    "fails-on-own-state", Severity.FAULT, "the file fails on step {step}, on its own state: {error}"
)
DRIFTS = FindingKind(
    "drifts", Severity.FAULT, "each call matches by itself, but on its own state the file drifts away by step {step}"
)
DRIFT_UNSTABLE = FindingKind(
    "drift-unstable",
    Severity.UNCHECKED,
    "the drift from step {step} on, where rounding moves PyTorch itself about as far",
)
FEW_STEPS = FindingKind("few-steps", Severity.UNCHECKED, "steps past {count}, where PyTorch fails: {error}")


def check_drift(evidence: Evidence) -> Observations:
    steps = evidence.subject.steps
    if steps is None or verdict(evidence.findings) is not Status.PASS:
        return
    actual: list[list[np.ndarray]] = []
    for call in steps.inputs:
        arrays = list(map(to_numpy, call))
        for place, source in steps.sources.items() if actual else ():
            arrays[place] = actual[-1][source].astype(arrays[place].dtype)
        try:
            actual.append([np.array(output) for output in evidence.runner.run(arrays)])
        except Exception as error:
            raised = Raised(Stage.RUN, fault_of(error))
            yield FAILS_ON_OWN_STATE(raised=raised, step=len(actual) + 1, error=describe(error))
            return
    yield Figures(drift=tuple(float(f"{drift_of(*pair):.3g}") for pair in zip(steps.expected, actual, strict=True)))
    if steps.stopped:
        yield FEW_STEPS(count=len(actual), error=steps.stopped)
    if evidence.file.tools.is_reduced:
        yield from _over_budget(evidence.figures.outputs, steps, actual)
    else:
        yield from _past_tolerance(evidence, steps, actual)


def _past_tolerance(evidence: Evidence, steps: Steps, actual: Sequence[Outputs]) -> Iterator[Finding]:
    subject = evidence.subject
    for step, outputs in enumerate(actual):
        for name, expected, output in zip(subject.names, steps.expected[step], outputs, strict=True):
            fault = finding_of(compare_output(name, expected, output, subject.rule), f"on step {step + 1}")
            if fault is None:
                continue
            if evidence.figures.drift[step] <= _MARGIN * steps.own_drift[step]:
                yield DRIFT_UNSTABLE(step=step + 1)
            else:
                yield from (DRIFTS(step=step + 1), fault)
            return


def _over_budget(outputs: Sequence[OutputResult], steps: Steps, actual: Sequence[Outputs]) -> Iterator[Finding]:
    """In reduced precision, the later half of the steps must meet the budget that single calls met."""
    start = len(actual) // 2
    for index, output in enumerate(outputs):
        snr = metrics.snr([one[index] for one in steps.expected[start:]], [one[index] for one in actual[start:]])
        if output.min_snr_db is not None and snr < output.min_snr_db:
            yield from (DRIFTS(step=len(actual)), SNR_UNDER_BUDGET(output.name, snr=snr, budget=output.min_snr_db))
            return
