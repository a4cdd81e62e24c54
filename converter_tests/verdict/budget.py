"""The standard of each output in reduced precision: noise within a budget, whatever its task measures."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..compare import class_scores, metrics, rows
from ..compare.budget import default_budget
from ..compare.output import Defect, compare_output, with_plots
from ..compare.strict import is_blind
from ..compare.tolerance import Rule
from ..core.artifact import Arithmetic
from ..core.finding import Finding, FindingKind, Severity
from ..core.lazy import Lazy
from ..core.model_settings import Criteria
from ..core.result import OutputResult
from ..core.sample import Outputs
from ..model.subject import Subject
from ..targets.toolchain import Toolchain
from .differences import Judgement, figures_of, finding_of, wrong_count
from .evidence import Evidence, Figures, FileRun, Observations
from .noise import CHANNELS_NOISY, INPUTS_NOISY, Noise, integer_fault

# The rule for reduced precision: noise within a budget, against the part of the output that depends on the input.

SNR_UNDER_BUDGET = FindingKind(
    "snr-under-budget",
    Severity.FAULT,
    "output '{subject}' has an SNR of {snr:.1f} dB, under its noise limit of {budget:g} dB",
)
NOT_FINITE = FindingKind(
    "not-finite",
    Severity.FAULT,
    "output '{subject}' has {found} where {wanted} is expected, for {count} of {total} inputs: {inputs:;}",
)
TOP_CLASS_LOST = FindingKind(
    "top-class-lost",
    Severity.FAULT,
    "output '{subject}' loses a clear top class in {count} of {total} rows, and --max-flips is {allowed}: {inputs:;}",
)
TOP_CLASS_CLIPPED = FindingKind(
    "top-class-clipped",
    Severity.FAULT,
    "output '{subject}' is clipped, so that the top class is lost in a tie in {count} of {total} rows; "
    "calibrate on a wider range: {inputs:;}",
)


NOISE_IN_DOUBT = FindingKind(
    "noise-in-doubt",
    Severity.BLIND,
    "{noise}. Its task's metric may not feel that, but an app that reads the values would. "
    "If yours does not, accept the noise with --min-snr",
)
_ONLY_NOISE = (SNR_UNDER_BUDGET.code, CHANNELS_NOISY.code, INPUTS_NOISY.code)
_RUINED = 3.0  # dB. With under twice as much signal as noise, no metric can speak for an output


@dataclass(frozen=True)
class Standard:
    """What one output must meet in reduced precision. It is chosen once, from the settings and the output's task."""

    min_snr: float  # in dB
    max_flips: int | None = 0  # clear top classes that may change. With None, the task counts them
    max_noisy: float = 0.0  # the share of the inputs that may be far noisier than the rest
    has_metric: bool = False  # then plain noise past the budget does not pass, but is not surely a fault
    is_unordered: bool = False  # it holds chosen boxes, which their task pairs. Its noise means nothing


def judge_quantized(
    standards: Mapping[str, Standard],
    expected: Sequence[Outputs],
    actual: Sequence[Outputs],
    rule: Rule | None = None,
    words: Sequence[str] = (),
) -> Judgement:
    """`standards` has every output, in order. `rule` says only how rows are matched, and `words` names each input."""
    names = list(standards)
    count = wrong_count(names, actual)
    if count:
        return Judgement([count])
    if rule:
        actual = [rows.align(names, *pair, rule) for pair in zip(expected, actual, strict=True)]
    words = words or [f"on input {number + 1}" for number in range(len(expected))]
    findings: list[Finding] = []
    outputs = []
    for index, name in enumerate(names):
        wanted = [one[index] for one in expected]
        found = [one[index] for one in actual]
        output = _Output(name, wanted, found, standards[name], words)
        findings += output.judge()
        outputs.append(output.figures)
    return Judgement(findings, tuple(outputs))


class _Output:
    """One output on all the inputs."""

    def __init__(
        self, name: str, expected: list[np.ndarray], actual: list[np.ndarray], standard: Standard, words: Sequence[str]
    ) -> None:
        self.name = name
        self.expected = expected
        self.actual = actual
        self.standard = standard
        self.budget = standard.min_snr
        self.words = words
        self.constant = is_blind(expected, Rule())  # no part of it depends on the input
        self.figures = OutputResult(name)

    def _record(self, **fields: Any) -> None:
        self.figures = replace(self.figures, **fields)

    def judge(self) -> list[Finding]:
        """Return its findings, and leave its numbers in `figures`."""
        candidates = []
        for sample, pair in enumerate(zip(self.expected, self.actual, strict=True)):
            difference = compare_output(self.name, *pair, Rule())
            if difference.defect is Defect.SHAPE and self.standard.is_unordered:
                self.figures = figures_of(difference, None)
                return []
            if difference.defect in (Defect.SHAPE, Defect.DTYPE):
                malformed = finding_of(difference)
                self.figures = figures_of(difference, malformed)
                return list(filter(None, [malformed]))
            candidates.append(replace(difference.figures, sample=sample, input=self.words[sample]))
        self.figures = max(candidates, key=lambda figures: figures.max_error or 0.0)
        self._record(mismatched=0, rtol=None, atol=None, tolerance=None, in_tolerances=None, min_snr_db=self.budget)
        # The best constant scores 0 dB, so a budget of that or less passes a file that ignores its input.
        self._record(blind=self.budget <= 0 or self.constant)
        if not any(one.size for one in self.expected):
            return []
        is_float = metrics.is_float(self.expected[0])
        findings = list(self._floats() if is_float else self._integers())
        if self.standard.is_unordered:
            findings = [one for one in findings if one.code == NOT_FINITE.code]
            self._record(min_snr_db=None)
        faults = [finding.message for finding in findings if finding.severity is Severity.FAULT]
        self._record(problem="; ".join(faults))
        if faults and is_float:
            self._plot()
        if self.standard.has_metric and (self.figures.snr_db or 0) >= _RUINED:
            return [
                NOISE_IN_DOUBT(self.name, noise=one.message) if one.code in _ONLY_NOISE else one for one in findings
            ]
        return findings

    def _integers(self) -> Iterator[Finding]:
        equal = np.concatenate([np.ravel(e == a) for e, a in zip(self.expected, self.actual, strict=True)])
        self._record(agreement=round(float(equal.mean()), 6))
        fault = integer_fault(self.name, self.expected, self.actual, self.budget, self.words, self.constant)
        if fault:
            yield fault

    def _floats(self) -> Iterator[Finding]:
        expected = list(map(_real, self.expected))
        actual = list(map(_real, self.actual))
        actual = list(map(_with_own_masks, expected, actual))
        noise = Noise(self.name, expected, actual, self.words)
        # Where no part depends on the input, the noise is set against all of it.
        scales = (float(metrics.scale_of(one).max()) ** 2 * one.size for one in expected)
        signal = sum(scales) if self.constant else sum(noise.signal_powers)
        snr = round(metrics.decibels(signal, sum(noise.noise_powers)), 2)
        cosine = round(min(map(metrics.cosine, expected, actual)), 6) if expected[0].size > 1 else None
        self._record(snr_db=snr, cosine=cosine)
        lost = not_finite(self.name, expected, actual, self.words, noise.errors)
        if lost:
            yield lost
            return
        meets_budget = snr >= self.budget
        if not meets_budget:
            yield SNR_UNDER_BUDGET(self.name, snr=snr, budget=self.budget)
        if self.constant or not signal or self.budget <= 0:
            return
        parts = sorted(noise.in_parts(), key=lambda part: part.snr)
        self._record(snr_db=round(min([snr, *(part.snr for part in parts)]), 2))
        # The first that applies says most about the cause.
        fault = (
            next((part.lost for part in parts if part.snr < self.budget or part.is_coarse), None)
            or (noise.wrong_inputs(self.budget, self.standard.max_noisy) if meets_budget else None)
            or noise.gain_or_offset(meets_budget)
            or (noise.wrong_channels(self.budget) if meets_budget else None)
        )
        faults = [fault] if fault else []
        if not parts and class_scores.look_like_class_scores(self.name, expected):
            ranking = class_scores.rank(expected, actual, self.budget)
            changed = tuple(dict.fromkeys(noise.on(ranking.changed)))
            self._record(top1_agreement=ranking.top1, top5_agreement=ranking.top5, top1_changed=changed)
            if meets_budget and self.standard.max_flips is not None:
                faults += self._flips(ranking, self.standard.max_flips, noise)
        yield from faults
        coarse = noise.under_a_step() if meets_budget and not faults else None
        if coarse:
            self._record(coarse=coarse.message)
            yield coarse

    def _flips(self, ranking: class_scores.TopClasses, max_flips: int, noise: Noise) -> Iterator[Finding]:
        total = sum(map(len, self.expected))
        if len(ranking.flipped) > max_flips:
            inputs = noise.on(sorted(set(ranking.flipped)))
            yield TOP_CLASS_LOST(self.name, count=len(ranking.flipped), total=total, allowed=max_flips, inputs=inputs)
        elif len(ranking.clipped) > max(max_flips, total / 4):
            inputs = noise.on(sorted(set(ranking.clipped)))
            yield TOP_CLASS_CLIPPED(self.name, count=len(ranking.clipped), total=total, inputs=inputs)

    def _plot(self) -> None:
        expected = self.expected[self.figures.sample]
        actual = self.actual[self.figures.sample]
        if not expected.size:
            return
        # In units of the error that the budget allows, at each part's own scale.
        scale = metrics.scale_of(expected)
        signal = metrics.power(metrics.centred(Lazy(metrics.unmasked, self.expected)))
        level = math.sqrt(signal / sum(one.size for one in self.expected)) or float(scale.max())
        allowed = level * 10 ** (-self.budget / 20) * scale / scale.max()
        badness = np.minimum(metrics.errors(expected, actual), 1e30) / np.maximum(allowed, 1e-30)
        self.figures = with_plots(self.figures, expected, actual, badness)


def not_finite(
    name: str, expected: Sequence[np.ndarray], actual: Sequence[np.ndarray], words: Sequence[str], errors: Outputs
) -> Finding | None:
    """An error is infinite where only one side has a number."""
    odd = [sample for sample, error in enumerate(errors) if np.isinf(error).any()]
    if not odd:
        return None
    at = np.unravel_index(np.argmax(errors[odd[0]]), expected[odd[0]].shape)
    found, wanted = str(actual[odd[0]][at]), str(expected[odd[0]][at])
    inputs = [words[sample] for sample in odd]
    return NOT_FINITE(name, found=found, wanted=wanted, count=len(odd), total=len(actual), inputs=inputs)


def _with_own_masks(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    is_masked = metrics.still_masked(expected, actual)
    return np.where(is_masked, expected, actual) if is_masked.any() else actual


def _real(array: np.ndarray) -> np.ndarray:
    """Return complex numbers as pairs along one more axis."""
    return np.stack([array.real, array.imag], -1) if metrics.kind(array) == "complex" else array


PADDING_LEFT_OUT = FindingKind(
    "padding-left-out", Severity.UNCHECKED, "the noise limit leaves out the padded positions of {outputs}"
)
AVERAGED_RANGES = FindingKind(
    "averaged-ranges", Severity.CAUSE, "ranges were calibrated by their average, which clips; try calibrator=minmax"
)


def check_budget(evidence: Evidence) -> Observations:
    """Each output's noise is within its budget, and is only noise. That holds whatever its task measures."""
    if not evidence.judges_reduced:
        return
    judgement = judge_by_budget(evidence, evidence.file)
    yield Figures(outputs=judgement.outputs)
    yield from judgement.findings
    if judgement.has_fault and evidence.file.tools.options.get("calibrator") == "average":
        yield AVERAGED_RANGES()


def standards_for(subject: Subject, criteria: Criteria, tools: Toolchain) -> dict[str, Standard]:
    """Return each output's standard, by name. An output with a budget of the user's is held to just that."""
    given = dict(criteria.min_snr)
    default = given.get("", default_budget(tools.precision, tools.arithmetic))
    evaluation = subject.evaluation if subject.evaluation and subject.evaluation.decides else None
    measured = evaluation.measured(len(subject.names)) if evaluation else ()
    unordered = evaluation.unordered if evaluation else ()
    return {
        name: Standard(
            given.get(name, default),
            max_flips=criteria.max_flips if evaluation else criteria.max_flips or 0,
            max_noisy=criteria.allowed_loss,
            has_metric=place in measured and not criteria.has_own_budget(name),
            is_unordered=place in unordered and not criteria.has_own_budget(name),
        )
        for place, name in enumerate(subject.names)
    }


def judge_by_budget(evidence: Evidence, file: FileRun) -> Judgement:
    subject = evidence.subject
    compared = evidence.padding.left_out(subject.ordinary, file.ran)
    if file is evidence.file:
        compared += evidence.further
    tools = replace(file.tools, precision=file.artifact.precision)
    standards = standards_for(subject, evidence.case.criteria, tools)
    judgement = judge_quantized(standards, compared.expected, compared.actual, subject.rule, compared.words)
    # Later checks look inside the file on an output's worst sample, and only the subject's own are still at hand.
    outputs = tuple(one if one.sample < len(subject.ordinary) else replace(one, sample=0) for one in judgement.outputs)
    padded = [PADDING_LEFT_OUT(outputs=sorted(compared.padded))] if compared.padded else []
    return replace(judgement, findings=[*judgement.findings, *padded], outputs=outputs)


MISSES_ON_CPU = FindingKind("misses-budget-on-cpu", Severity.FAULT, "it misses its noise limit on the CPU in float32")
MEETS_ON_CPU = FindingKind("meets-budget-on-cpu", Severity.CAUSE, "the same file meets its noise limit on the CPU")


def check_budget_on_cpu(evidence: Evidence) -> Observations:
    """A quantized file that ran on a GPU or in float16 must also meet its own budget on the CPU in float32."""
    if not evidence.judges_quantized or evidence.on_cpu is None:
        return
    judgement = judge_by_budget(evidence, evidence.on_cpu)
    if judgement.has_fault:
        if not evidence.has_fault:
            yield Figures(outputs=judgement.outputs)
            yield from judgement.findings
        yield MISSES_ON_CPU()
    elif any(output.problem for output in judgement.outputs):  # it is in doubt there
        if not any(output.problem for output in evidence.figures.outputs):
            yield from judgement.findings
    elif evidence.has_fault and evidence.file.tools.arithmetic is Arithmetic.FLOAT32:
        yield MEETS_ON_CPU()
