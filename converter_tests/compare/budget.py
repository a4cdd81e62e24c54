"""The rule for quantized files: noise within a budget, against the part of the output that depends on the input."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..core.artifact import Precision
from ..core.result import OutputResult
from . import metrics, rows
from .output import compare_output
from .tolerance import Rule
from .verdict import Origin, Outputs, Verdict, conclude, is_blind, wrong_count

MIN_SNR = {Precision.FP16: 35.0, Precision.INT8_DYNAMIC: 6.0, Precision.INT8: 4.0}
MIN_LAYER_SNR = {Precision.FP16: 60.0, Precision.INT8_DYNAMIC: 20.0, Precision.INT8: 20.0}
_FLIP_MARGIN = 6.0  # in units of the noise's RMS


def judge_quantized(
    names: Sequence[str],
    expected: Sequence[Outputs],
    actual: Sequence[Outputs],
    budgets: Mapping[str, float],
    rule: Rule | None = None,
    max_flips: int = 0,
) -> Verdict:
    """`budgets` holds the lowest acceptable SNR of every output, in dB. `rule` says only how rows are matched."""
    if verdict := wrong_count(names, actual):
        return verdict
    if rule:
        actual = [rows.align(names, *pair, rule) for pair in zip(expected, actual, strict=True)]
    outputs = [
        _judge_output(name, [one[i] for one in expected], [one[i] for one in actual], budgets[name], max_flips)
        for i, name in enumerate(names)
    ]
    # A budget is judged over all the inputs together, so the message names none of them.
    return conclude(outputs, [Origin("")] * len(expected))


def _judge_output(
    name: str, expected: Sequence[np.ndarray], actual: Sequence[np.ndarray], budget: float, max_flips: int
) -> OutputResult:
    strict = [compare_output(name, e, a, Rule(), plots=False) for e, a in zip(expected, actual, strict=True)]
    if malformed := [result for result in strict if result.problem and not result.mismatched]:
        return malformed[0]
    sample = max(range(len(strict)), key=lambda index: strict[index].max_error or 0.0)
    result = replace(strict[sample], sample=sample, problem="", mismatched=0, min_snr_db=budget)
    result = replace(result, rtol=None, atol=None, tolerance=None, in_tolerances=None)
    # The best constant scores 0 dB, so a budget of that or less cannot tell the file from one that ignores its input.
    result = replace(result, blind=budget <= 0 or is_blind(expected, Rule()))
    if metrics.kind(expected[0]) != "float":
        wrong, count = sum(one.mismatched for one in strict), sum(one.size for one in expected)
        allowed = 10 ** (-budget / 10)
        problem = f"differs in {wrong} of {count} values; a budget of {budget:g} dB allows {allowed:.2%}"
        return replace(result, problem=problem if wrong > allowed * count else "")
    snr = metrics.snr(expected, actual)
    if is_blind(expected, Rule()):  # no part depends on the input, so the noise is set against all of it
        noise = sum(float(np.square(metrics.errors(e, a)).sum()) for e, a in zip(expected, actual, strict=True))
        snr = metrics.decibels(sum(float(metrics.scale_of(e).max()) ** 2 * e.size for e in expected), noise)
    result, problem = replace(result, snr_db=round(snr, 2)), ""
    if expected[0].ndim == 2 and expected[0].shape[1] > 1 and len({one.shape[1] for one in expected}) == 1:
        top1, top5, flips = _ranking(metrics.wide(np.concatenate(expected)), metrics.wide(np.concatenate(actual)))
        result = replace(result, top1_agreement=top1, top5_agreement=top5)
        if flips > max_flips:
            problem = f"changes its top class on {flips} inputs by more than noise explains; --max-flips is {max_flips}"
    if snr < budget:
        problem = f"has an SNR of {snr:.1f} dB, under its budget of {budget:g} dB"
    if not problem:
        return result
    error = metrics.errors(expected[sample], actual[sample])
    allowed = math.sqrt(float(np.mean(np.square(np.minimum(error, 1e30))))) * 10 ** ((snr - budget) / 20)
    badness = np.minimum(error, 1e30) / max(allowed, 1e-30)
    scatter = metrics.scatter(expected[sample], actual[sample], badness)
    return replace(result, problem=problem, scatter=scatter, error_map=metrics.error_map(badness))


def _ranking(expected: np.ndarray, actual: np.ndarray) -> tuple[float, float, int]:
    """Top-1 agreement, the mean overlap of the top five, and the flips that noise cannot explain."""
    wanted, found = (np.argsort(-scores, axis=1, kind="stable")[:, :5] for scores in (expected, actual))
    overlap = np.mean([len(set(a) & set(b)) / len(a) for a, b in zip(wanted, found, strict=True)])
    each = np.arange(len(expected))
    margins = expected[each, wanted[:, 0]] - expected[each, found[:, 0]]
    noise = math.sqrt(float(np.mean(np.square(metrics.errors(expected, actual)))))
    # A tie in the file is no flip: where its outputs saturate, that is reported as saturation.
    decided = actual[each, found[:, 0]] > actual[each, wanted[:, 0]]
    flips = int((decided & (margins > _FLIP_MARGIN * noise)).sum())
    return round(float(np.mean(wanted[:, 0] == found[:, 0])), 4), round(float(overlap), 4), flips
