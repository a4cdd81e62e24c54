"""The strict rule: when a converted model's outputs count as PyTorch's, and when the comparison proves nothing."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..core.errors import CaseError, Fault, some
from ..core.result import OutputResult, Status
from . import metrics, rows
from .leeway import Leeway, Rerun
from .output import compare_output
from .tolerance import Rule, usual

Outputs = Sequence[np.ndarray]  # for one input
_GROSS = 30  # tolerances, past which more reruns of the same kind are not worth their time
_NEAR = 10  # tolerances, within which a mismatch may still be rounding


@dataclass(frozen=True)
class Origin:
    """Where an input came from."""

    words: str  # they complete "it differs ...": "on photos/a.png", "when `mask` is padded on the left"
    probe: bool = False


@dataclass(frozen=True)
class Verdict:
    status: Status
    message: str = ""
    outputs: tuple[OutputResult, ...] = ()
    notes: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    failing: int | None = None  # the input that the message is about
    probes: tuple[str, ...] = ()  # those that the file was run on, in words
    fault: Fault | None = None  # where the file raised on a probe


def judge(
    names: Sequence[str],
    expected: Sequence[Outputs],
    actual: Sequence[Outputs | None],
    rule: Rule,
    rerun: Callable[[int], Iterable[Rerun]] = lambda sample: (),
    origins: Sequence[Origin] = (),
) -> Verdict:
    """`expected` and `actual` hold the outputs for each input: ordinary ones first, then probes.

    An actual of None is a probe that the file was not run on. `rerun` is slow, so it is asked only about an input
    that fails, and only for as long as that input still fails. It raises CaseError when PyTorch cannot tell.
    """
    if verdict := wrong_count(names, [outputs for outputs in actual if outputs is not None]):
        return verdict
    inputs = _Inputs(names, expected, rule, origins or [Origin("")] * len(expected))
    ran = {sample: outputs for sample, outputs in enumerate(actual) if outputs is not None}
    results = {sample: inputs.compare(sample, outputs) for sample, outputs in ran.items()}
    failing = [sample for sample in ran if _fails(results[sample])]
    doubt, confirmed = "", None
    for sample in failing:
        results[sample], doubt = inputs.reconsider(sample, ran[sample], results[sample], rerun)
        if _fails(results[sample]):
            confirmed = sample
            break
    ordinary = [results[sample] for sample in range(inputs.ordinary)]
    if confirmed is None:
        outputs = [max(row, key=_closeness) for row in zip(*ordinary, strict=True)]
    else:
        outputs = results[confirmed]
    outputs = [
        replace(output, blind=not rule.stored and inputs.is_blind(index, [row[index] for row in ordinary]))
        for index, output in enumerate(outputs)
    ]
    probes = tuple(inputs.origins[sample].words for sample in ran if inputs.origins[sample].probe)
    verdict = replace(conclude(outputs, inputs.origins), probes=probes)
    if confirmed is not None:
        lines = [verdict.message, *_why_not_sure(outputs, doubt), *inputs.doubtful_rows(confirmed)]
        return replace(verdict, message="\n".join(lines), failing=confirmed)
    notes = [
        f"{o.name}: {o.excused} of {int(np.prod(o.shape))} values differ, but rounding moves them as far in PyTorch, "
        "so their tolerance was widened"
        for o in outputs
        if o.excused
    ]
    unstable = [
        inputs.origins[sample]
        for sample, row in results.items()
        if any(result.unstable and not output.blind for result, output in zip(row, outputs, strict=True))
    ]
    unchecked = list(verdict.unchecked)
    for probe, lines in ((False, unchecked), (True, notes)):
        if words := [origin.words for origin in unstable if origin.probe is probe]:
            lines.append(f"PyTorch's own result is unstable {some(words, 3)}, so that shows nothing")
    probes = tuple(words for words in probes if Origin(words, probe=True) not in unstable)
    return replace(verdict, notes=tuple(notes), unchecked=tuple(unchecked), probes=probes)


def _fails(results: Iterable[OutputResult]) -> bool:
    return any(result.problem for result in results)


def _closeness(result: OutputResult) -> tuple[bool, float]:
    return result.widened, result.relative_error or result.max_error or 0.0


def _why_not_sure(outputs: Sequence[OutputResult], doubt: str) -> list[str]:
    """A line about rounding, where it cannot be ruled out."""
    wrong = [output for output in outputs if output.problem]
    if not all(output.mismatched for output in wrong):
        return []
    if doubt:
        return [f"rounding may be the cause, which could not be checked: {doubt}"]

    def slight(output: OutputResult) -> bool:
        if output.in_tolerances is None:
            return bool(output.mismatched * 100 <= np.prod(output.shape))
        return output.in_tolerances < _NEAR

    if all(map(slight, wrong)):
        return ["the difference is small, so rounding may be the cause, though PyTorch's own does not go that far"]
    return []


class _Inputs:
    """PyTorch's side of the comparison, and the questions that are asked of one input at a time."""

    def __init__(
        self, names: Sequence[str], expected: Sequence[Outputs], rule: Rule, origins: Sequence[Origin]
    ) -> None:
        self.origins = origins
        self.ordinary = sum(not origin.probe for origin in origins)
        self._names, self._expected, self._rule = names, expected, rule
        self._values = [[outputs[index] for outputs in expected] for index in range(len(names))]
        self._usual = [usual(values[: self.ordinary], values[self.ordinary :]) for values in self._values]
        self._leeways: dict[int, list[Leeway]] = {}

    def _aligned(self, expected: Outputs, actual: Outputs) -> Outputs:
        return rows.align(self._names, expected, actual, self._rule)

    def compare(self, sample: int, actual: Outputs, expected: Outputs | None = None) -> list[OutputResult]:
        """With whatever leeway the input has earned so far, unless `expected` replaces PyTorch's first answer."""
        leeways = self._leeways.get(sample) if expected is None else None
        expected = self._expected[sample] if expected is None else expected
        origin, results = self.origins[sample], []
        for index, array in enumerate(self._aligned(expected, actual)):
            leeway = leeways[index] if leeways else None
            name, usually = self._names[index], self._usual[index]
            result = compare_output(name, expected[index], array, self._rule, usually, origin.probe, leeway)
            if leeway and leeway.changes_shape and origin.probe:
                result = OutputResult(name, result.shape, result.dtype, unstable=True)
            results.append(replace(result, sample=sample, input=origin.words))
        return results

    def reconsider(
        self, sample: int, actual: Outputs, results: list[OutputResult], rerun: Callable[[int], Iterable[Rerun]]
    ) -> tuple[list[OutputResult], str]:
        """The results once rounding is allowed for, and the reason if it could not be."""
        expected = self._expected[sample]
        leeways = self._leeways[sample] = [Leeway(array, self.origins[sample].probe) for array in expected]
        try:
            for again in rerun(sample):
                for leeway, array in zip(leeways, self._aligned(expected, again.outputs), strict=True):
                    leeway.add(array, again.steps)
                results = self.compare(sample, actual)
                if _fails(results) and any(leeway.changes_shape for leeway in leeways):
                    # A score at the very threshold adds or drops a row. Either answer is PyTorch's.
                    other = self.compare(sample, actual, again.outputs)
                    results = results if _fails(other) else other
                gross = any(r.problem and (not r.mismatched or (r.in_tolerances or 0) > _GROSS) for r in results)
                if not _fails(results) or (gross and again.optional):
                    break
        except CaseError as error:
            return results, str(error)
        return results, ""

    def is_blind(self, index: int, results: Sequence[OutputResult]) -> bool:
        """`results` are one output's, on the ordinary inputs."""
        values = self._values[index]
        if all(result.unstable for result in results):
            return True
        if self.ordinary == 1 and len(values) > 1 and is_blind(values, self._rule):
            return True
        leeways = [self._leeways[s][index] if result.widened else None for s, result in enumerate(results)]
        return is_blind(values[: self.ordinary], self._rule, leeways)

    def doubtful_rows(self, sample: int) -> list[str]:
        names = rows.in_doubt(self._names, self._expected[sample], self._rule)
        if not names:
            return []
        return [f"{some(names)} was compared in order, since its rows could lie along either axis: set `row_axis`"]


def says_nothing(values: Sequence[np.ndarray]) -> bool:
    return all(not value.size or (metrics.is_float(value) and np.isnan(value).all()) for value in values)


def is_blind(values: Sequence[np.ndarray], rule: Rule, leeways: Sequence[Leeway | None] = ()) -> bool:
    """Whether one output's values for different inputs would pass as each other, or zeros for them all."""
    if says_nothing(values):
        return True
    usually = usual(values)

    def passes(expected: np.ndarray, constant: np.ndarray, leeway: Leeway | None) -> bool:
        constant = rows.align([""], [expected], [constant], replace(rule, row_axes=()))[0]
        return not compare_output("", expected, constant, rule, usually, leeway=leeway, plots=False).problem

    pairs = list(itertools.zip_longest(values, leeways))
    if all(passes(expected, np.zeros_like(expected), leeway) for expected, leeway in pairs):
        return True
    # Some file returns a constant and passes as soon as one input's values pass for all the others.
    return len(values) > 1 and any(
        all(passes(expected, constant, leeway) for expected, leeway in pairs if expected is not constant)
        for constant in values[:3]
    )


def agree(names: Sequence[str], expected: Outputs, again: Outputs, rule: Rule) -> bool:
    """Whether two of PyTorch's own results would pass as each other."""
    return judge(names, [expected], [again], replace(rule, stored=True)).status is Status.PASS


def wrong_count(names: Sequence[str], actual: Sequence[Outputs]) -> Verdict | None:
    for outputs in actual:
        if len(outputs) != len(names):
            return Verdict(Status.MISMATCH, f"the converted model has {len(outputs)} outputs, not {len(names)}")
    return None


def conclude(outputs: Sequence[OutputResult], origins: Sequence[Origin]) -> Verdict:
    """The status that per-output results add up to."""
    if wrong := [output for output in outputs if output.problem]:
        origin = origins[wrong[0].sample]
        lines = [f"matches on your inputs; differs {origin.words}"] if origin.probe else []
        for output in wrong[:3]:
            words = "" if origin.probe else origins[output.sample].words
            lines.append(f"output '{output.name}' {output.problem}" + (f" [{words}]" if words else ""))
        if len(wrong) > 3:
            lines.append(f"and {len(wrong) - 3} more outputs")
        return Verdict(Status.MISMATCH, "\n".join(lines), tuple(outputs))
    if all(output.blind for output in outputs):
        message = (
            "this comparison could not have failed: every output is empty, NaN, or within the tolerance of zero or "
            "of its value for other inputs. Use trained weights or --weights conditioned, real inputs, or a tighter "
            "tolerance."
        )
        return Verdict(Status.BLIND, message, tuple(outputs))
    blind = [output.name for output in outputs if output.blind]
    return Verdict(Status.PASS, "", tuple(outputs), unchecked=(blind_outputs(blind),) if blind else ())


def blind_outputs(names: Sequence[str]) -> str:
    return f"blind outputs, which do not tell the inputs apart: {some(names)}"
