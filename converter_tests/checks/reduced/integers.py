"""The budget of an output of integers or truth values, such as labels or a mask."""

import itertools
from collections.abc import Sequence

import numpy as np

from ...compare import metrics
from ...core.finding import Finding, FindingKind, Severity

_OF_A_CONSTANT = 0.5  # an integer output may have this share of the errors that the best constant has
_MANY = 32  # integers. With more distinct ones they may be measurements, and so many of one are no accident
_MEASURED = 20.0  # dB. Integers that come this close as numbers are not labels

_DIFFERS = "output '{subject}' differs in {count} of {size} values"
TOO_MANY_DIFFER = FindingKind(
    "integers-differ", Severity.FAULT, _DIFFERS + "; a budget of {budget:g} dB allows {share:.2%}"
)
NEAR_A_CONSTANT = FindingKind(
    "near-a-constant", Severity.FAULT, _DIFFERS + ", and a file that ignores its input would differ in only {ignoring}"
)
VALUE_LOST = FindingKind(
    "value-lost", Severity.FAULT, "output '{subject}' has lost the value {values} nearly everywhere that PyTorch has it"
)
INPUTS_BLANK = FindingKind(
    "inputs-blank",
    Severity.FAULT,
    "output '{subject}' is no better than a constant for {count} of {total} inputs: {inputs:;}",
)


def integer_fault(
    name: str,
    expected: Sequence[np.ndarray],
    actual: Sequence[np.ndarray],
    budget: float,
    words: Sequence[str],
    constant: bool,
) -> Finding | None:
    """The arrays are one output's, on each input. With `constant`, PyTorch's do not depend on the input."""
    wrong = [np.asarray(wanted != found) for wanted, found in zip(expected, actual, strict=True)]
    errors = sum(int(one.sum()) for one in wrong)
    pooled = np.concatenate([one.ravel() for one in expected])
    values, counts = np.unique(pooled, return_counts=True)
    are_numbers = len(values) > _MANY and metrics.kind(pooled) == "int"
    if not errors or (are_numbers and metrics.snr(expected, actual) >= max(budget, _MEASURED)):
        return None
    # Faint noise flips the values that lie near a step, and their share goes with its amplitude, not its power.
    share = max(10 ** (-budget / 10), 10 ** (-budget / 20) / 3)
    if errors > share * pooled.size:
        return TOO_MANY_DIFFER(name, count=errors, size=pooled.size, budget=budget, share=share)
    if constant or budget <= 0:
        return None
    ignoring = min(pooled.size - int(counts.max()), _errors_of_the_commonest(expected) or pooled.size)
    if errors > _OF_A_CONSTANT * ignoring:
        return NEAR_A_CONSTANT(name, count=errors, size=pooled.size, ignoring=ignoring)
    kept = np.searchsorted(values, pooled[~np.concatenate([one.ravel() for one in wrong])])
    lost = values[(counts >= _MANY) & (np.bincount(kept, minlength=len(values)) < counts / 10)]
    if len(lost):
        return VALUE_LOST(name, values=lost.tolist())
    commonest = values[np.argmax(counts)]
    unusual = [int((one != commonest).sum()) for one in expected]
    blank = [words[place] for place, one in enumerate(wrong) if _MANY <= unusual[place] <= one.sum()]
    return INPUTS_BLANK(name, count=len(blank), total=len(wrong), inputs=blank) if blank else None


def _errors_of_the_commonest(expected: Sequence[np.ndarray]) -> int | None:
    """Of an output that has, in each place, the value that is commonest there. None if the shapes differ."""
    if len({one.shape for one in expected}) > 1:
        return None
    ordered = np.sort(np.stack(expected), axis=0)
    run = longest = np.ones(ordered.shape[1:], int)
    for before, now in itertools.pairwise(ordered):
        run = np.where(before == now, run + 1, 1)
        longest = np.maximum(longest, run)
    return ordered.size - int(longest.sum())
