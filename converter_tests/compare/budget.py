"""The rule for reduced precision: noise within a budget, against the part of the output that depends on the input."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..core.arithmetic import Arithmetic
from ..core.artifact import Precision
from ..core.errors import some, some_inputs
from ..core.result import OutputResult
from . import class_scores, metrics, rows
from .noise import Noise
from .output import compare_output
from .tolerance import Rule
from .verdict import Origin, Outputs, Verdict, conclude, is_blind, wrong_count

MIN_SNR = {Precision.FP16: 35.0, Precision.INT8_DYNAMIC: 6.0, Precision.INT8: 4.0}
MIN_ARITHMETIC_SNR = {Arithmetic.FLOAT16_RESULTS: 30.0, Arithmetic.FLOAT16: 20.0}
MIN_LAYER_SNR = {Precision.FP16: 60.0, Precision.INT8_DYNAMIC: 20.0, Precision.INT8: 20.0}
_OF_A_CONSTANT = 0.5  # an integer output may have this share of the errors that the best constant has
_MANY = 32  # integers. With more distinct ones they may be measurements, and so many of one are no accident
_MEASURED = 20.0  # dB. Integers that come this close as numbers are not labels


def default_budget(precision: Precision, arithmetic: Arithmetic) -> float:
    """In dB. Where both the file and the arithmetic lose precision, it is the lower of their budgets."""
    return min(MIN_SNR.get(precision, math.inf), MIN_ARITHMETIC_SNR.get(arithmetic, math.inf))


def judge_quantized(
    names: Sequence[str],
    expected: Sequence[Outputs],
    actual: Sequence[Outputs],
    budgets: Mapping[str, float],
    rule: Rule | None = None,
    max_flips: int = 0,
    origins: Sequence[Origin] = (),
    labelled: bool = False,
) -> Verdict:
    """`budgets` holds the lowest acceptable SNR of every output, in dB. `rule` says only how rows are matched.

    With `labelled`, the first output is known to hold class scores.
    """
    if verdict := wrong_count(names, actual):
        return verdict
    if rule:
        actual = [rows.align(names, *pair, rule) for pair in zip(expected, actual, strict=True)]
    words = [origin.words for origin in origins] or [f"on input {number + 1}" for number in range(len(expected))]
    outputs = []
    for index, name in enumerate(names):
        wanted, found = ([one[index] for one in side] for side in (expected, actual))
        output = _Output(name, wanted, found, budgets[name], words)
        outputs.append(output.judge(max_flips, labelled and not index))
    # A budget is judged over all the inputs together. A problem that lies with some of them names them itself.
    verdict = conclude(outputs, [Origin("")] * len(expected))
    coarse = (f"the small values of {output.name}: {output.coarse}" for output in outputs if output.coarse)
    return replace(verdict, unchecked=(*verdict.unchecked, *coarse))


class _Output:
    """One output on all the inputs."""

    def __init__(
        self, name: str, expected: list[np.ndarray], actual: list[np.ndarray], budget: float, words: Sequence[str]
    ) -> None:
        self.name, self.expected, self.actual, self.budget, self.words = name, expected, actual, budget, words
        self.constant = is_blind(expected, Rule())  # no part of it depends on the input

    def judge(self, max_flips: int, labelled: bool) -> OutputResult:
        pairs = zip(self.expected, self.actual, strict=True)
        strict = [compare_output(self.name, e, a, Rule(), plots=False) for e, a in pairs]
        if malformed := [result for result in strict if result.problem and not result.mismatched]:
            return malformed[0]
        sample = max(range(len(strict)), key=lambda index: strict[index].max_error or 0.0)
        result = replace(strict[sample], sample=sample, input=self.words[sample], problem="", mismatched=0)
        result = replace(result, rtol=None, atol=None, tolerance=None, in_tolerances=None, min_snr_db=self.budget)
        # The best constant scores 0 dB, so a budget of that or less passes a file that ignores its input.
        result = replace(result, blind=self.budget <= 0 or self.constant)
        if not any(one.size for one in self.expected):
            return result
        if not metrics.is_float(self.expected[0]):
            equal = np.concatenate([np.ravel(e == a) for e, a in zip(self.expected, self.actual, strict=True)])
            return replace(result, problem=self._integers(), agreement=round(float(equal.mean()), 6))
        result = self._floats(result, max_flips, labelled)
        return self._with_plots(result) if result.problem else result

    def _floats(self, result: OutputResult, max_flips: int, labelled: bool) -> OutputResult:
        expected, actual = ([_real(one) for one in side] for side in (self.expected, self.actual))
        actual = [np.where(metrics.still_masked(e, a), e, a) for e, a in zip(expected, actual, strict=True)]
        noise, budget = Noise(expected, actual, self.words), self.budget
        # Where no part depends on the input, the noise is set against all of it.
        scales = (float(metrics.scale_of(one).max()) ** 2 * one.size for one in expected)
        signal = sum(scales) if self.constant else metrics.power(noise.signal)
        snr = metrics.decibels(signal, metrics.power(noise.errors))
        snr = round(snr, 2)
        cosine = round(min(map(metrics.cosine, expected, actual)), 6) if expected[0].size > 1 else None
        result = replace(result, snr_db=snr, cosine=cosine)
        if odd := [sample for sample, error in enumerate(noise.errors) if np.isinf(error).any()]:
            at = np.unravel_index(np.argmax(noise.errors[odd[0]]), expected[odd[0]].shape)
            where = f"{actual[odd[0]][at]!s} where {expected[odd[0]][at]!s} is expected"
            return replace(result, problem=f"has {where}, for {len(odd)} of {len(actual)} inputs: {noise.on(odd)}")
        problems = [f"has an SNR of {snr:.1f} dB, under its budget of {budget:g} dB"] if snr < budget else []
        if self.constant or not signal or budget <= 0:
            return replace(result, problem="".join(problems))
        in_parts = sorted(noise.in_parts())
        result = replace(result, snr_db=round(min([snr, *(ratio for ratio, _ in in_parts)]), 2))
        # The first that applies says most about the cause.
        reasons = (
            *(text for ratio, text in in_parts if ratio < budget),
            "" if problems else noise.wrong_inputs(budget),
            noise.gain_and_offset(meets_budget=not problems),
            "" if problems else noise.wrong_channels(budget) or noise.small_boxes(),
        )
        problems += list(filter(None, reasons))[:1]
        named = labelled and class_scores.are_rows(expected)
        if named or (not in_parts and class_scores.look_like_class_scores(self.name, expected)):
            ranking = class_scores.rank(expected, actual, budget)
            result = replace(result, top1_agreement=ranking.top1, top5_agreement=ranking.top5)
            result = replace(result, top1_changed=tuple(dict.fromkeys(self.words[one] for one in ranking.changed)))
            if snr >= budget:
                problems += filter(None, [self._flips(ranking, max_flips, noise)])
        return replace(result, problem="; it ".join(problems), coarse="" if problems else noise.under_a_step())

    def _flips(self, ranking: class_scores.Ranking, max_flips: int, noise: Noise) -> str:
        count = sum(map(len, self.expected))
        if len(ranking.flipped) > max_flips:
            return (
                f"loses a clear top class in {len(ranking.flipped)} of {count} rows, and --max-flips is {max_flips}: "
                f"{noise.on(sorted(set(ranking.flipped)))}"
            )
        if len(ranking.clipped) > max(max_flips, count / 4):
            return (
                f"is clipped, so that the top class is lost in a tie in {len(ranking.clipped)} of {count} rows; "
                f"calibrate on a wider range: {noise.on(sorted(set(ranking.clipped)))}"
            )
        return ""

    def _integers(self) -> str:
        wrong = [np.asarray(e != a) for e, a in zip(self.expected, self.actual, strict=True)]
        errors, count = sum(int(one.sum()) for one in wrong), sum(one.size for one in wrong)
        pooled = np.concatenate([one.ravel() for one in self.expected])
        values, counts = np.unique(pooled, return_counts=True)
        numbers = len(values) > _MANY and metrics.kind(pooled) == "int"
        if not errors or (numbers and metrics.snr(self.expected, self.actual) >= max(self.budget, _MEASURED)):
            return ""
        # Faint noise flips the values that lie near a step, and their share goes with its amplitude, not its power.
        allowed = max(10 ** (-self.budget / 10), 10 ** (-self.budget / 20) / 3)
        start = f"differs in {errors} of {count} values"
        if errors > allowed * count:
            return f"{start}; a budget of {self.budget:g} dB allows {allowed:.2%}"
        if self.constant or self.budget <= 0:
            return ""
        ignoring = min(count - int(counts.max()), _errors_of_the_commonest(self.expected) or count)
        if errors > _OF_A_CONSTANT * ignoring:
            return f"{start}, and a file that ignores its input would differ in only {ignoring}"
        kept = np.searchsorted(values, pooled[~np.concatenate([one.ravel() for one in wrong])])
        if len(lost := values[(counts >= _MANY) & (np.bincount(kept, minlength=len(values)) < counts / 10)]):
            return f"has lost the value {some(lost.tolist())} nearly everywhere that PyTorch has it"
        usual = values[np.argmax(counts)]
        unusual = [int((one != usual).sum()) for one in self.expected]
        if blank := [self.words[i] for i, one in enumerate(wrong) if unusual[i] >= _MANY and one.sum() >= unusual[i]]:
            return f"is no better than a constant for {len(blank)} of {len(wrong)} inputs: {some_inputs(blank)}"
        return ""

    def _with_plots(self, result: OutputResult) -> OutputResult:
        expected, actual = self.expected[result.sample], self.actual[result.sample]
        if not expected.size:
            return result
        # In units of the error that the budget allows, at each part's own scale.
        scale = metrics.scale_of(expected)
        signal = metrics.power(metrics.centred([metrics.unmasked(one) for one in self.expected]))
        level = math.sqrt(signal / sum(one.size for one in self.expected)) or float(scale.max())
        allowed = level * 10 ** (-self.budget / 20) * scale / scale.max()
        badness = np.minimum(metrics.errors(expected, actual), 1e30) / np.maximum(allowed, 1e-30)
        return replace(result, scatter=metrics.scatter(expected, actual, badness), error_map=metrics.error_map(badness))


def _real(array: np.ndarray) -> np.ndarray:
    """Complex numbers as pairs along one more axis."""
    return np.stack([array.real, array.imag], -1) if metrics.kind(array) == "complex" else array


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
