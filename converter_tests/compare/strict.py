"""The strict rule on all the inputs: which one fails, once rounding is allowed for, and whether any could have."""

import copy
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..core.errors import CaseError
from ..core.result import OutputResult
from ..core.sample import Outputs, Sample, SampleKind, by_output, ordinary
from . import metrics, rows
from .output import Difference, compare_output
from .tolerance import Leeway, Reach, Rerun, RerunKind, Rule, usual

# From a sample and the file's outputs there to PyTorch's other answers. It raises CaseError if it cannot tell.
Rerunner = Callable[[Sample, Outputs], Iterable[Rerun | Reach]]


@dataclass(frozen=True)
class StrictComparison:
    """Samples are given by their places."""

    outputs: Sequence[Difference]  # on the failing sample, or else each on the ordinary one where it did worst
    failing: int | None = None
    doubt: str = ""  # the error that kept rounding from being ruled out there
    unstable: Sequence[int] = ()  # rounding moves most of some output so far there that they show nothing
    undefined: Sequence[int] = ()  # some values there are undefined, and were left out
    spread: Sequence[int] = ()  # the file makes those NaN, and so spoils others, which were left out too


def no_reruns(sample: Sample, actual: Outputs) -> Iterable[Rerun]:
    return ()


def compare_strictly(
    names: Sequence[str],
    samples: Sequence[Sample],
    actual: Sequence[Outputs | None],
    rule: Rule,
    rerun: Rerunner = no_reruns,
) -> StrictComparison:
    """`actual` holds the file's outputs for each sample, or None for a probe that it was not run on.

    `rerun` is slow, so it is asked only about a sample that fails, and only for as long as that still fails.
    """
    reference = _Comparator(names, samples, rule)
    ran = {place: outputs for place, outputs in enumerate(actual) if outputs is not None}
    differences = {place: reference.compare(place, outputs) for place, outputs in ran.items()}
    failing = None
    doubt = ""
    for place in [place for place in ran if _fails(differences[place])]:
        differences[place], doubt = reference.reconsider(place, ran[place], differences[place], rerun)
        if _fails(differences[place]):
            failing = place
            break
    by_name = list(zip(*(differences[place] for place in range(reference.ordinary)), strict=True))
    outputs = [max(row, key=_closeness) for row in by_name] if failing is None else differences[failing]
    blind = [rule.needs_variation and reference.is_blind(index, row) for index, row in enumerate(by_name)]
    outputs = [output.with_figures(blind=flag) for output, flag in zip(outputs, blind, strict=True)]
    if failing is not None:
        return StrictComparison(outputs, failing, doubt)

    def is_unstable(row: Sequence[Difference]) -> bool:
        return any(difference.figures.unstable and not flag for difference, flag in zip(row, blind, strict=True))

    def has_spread(place: int) -> bool:
        pairs = zip(reference.leeways[place], differences[place], strict=True)
        return any(
            difference.actual.shape == leeway.expected.shape and leeway.spread(difference.actual).any()
            for leeway, difference in pairs
        )

    undefined = [place for place, row in reference.leeways.items() if any(leeway.undefined.any() for leeway in row)]
    return StrictComparison(
        outputs,
        unstable=[place for place, row in differences.items() if is_unstable(row)],
        undefined=undefined,
        spread=list(filter(has_spread, reference.leeways)),
    )


def most_telling(
    names: Sequence[str],
    samples: Sequence[Sample],
    rule: Rule,
    rerun: Rerunner,
    further: Iterable[tuple[Sample, Outputs]],
) -> list[Sample]:
    """Return the first further input that fails, if one does.

    Otherwise return the one that comes nearest to it, and those that first vary an output that the samples do not.
    """
    reference = _Comparator(names, samples, rule)
    blind = {index: values[0] for index, values in enumerate(by_output(ordinary(samples))) if is_blind(values, rule)}
    varying = []
    nearest: list[Sample] = []
    worst = (False, -1.0)
    for sample, actual in further:
        if len(actual) != len(names) or _fails(differences := reference.compare_another(sample, actual, rerun)):
            return [sample]
        if (closeness := max(map(_closeness, differences))) > worst:
            nearest, worst = [sample], closeness
        for index in [index for index, first in blind.items() if not is_blind([first, sample.expected[index]], rule)]:
            del blind[index]
            varying.append(sample)
    return [*varying, *nearest]


def agree(names: Sequence[str], expected: Outputs, again: Outputs, rule: Rule) -> bool:
    """Whether two of PyTorch's own results would pass as each other."""
    if len(expected) != len(again):
        return False
    sample = Sample("", SampleKind.GIVEN, "", expected=expected)
    return not _fails(_Comparator(names, [sample], rule).compare(0, again))


def is_blind(values: Sequence[np.ndarray], rule: Rule, leeways: Sequence[Leeway | None] = ()) -> bool:
    """Whether one output's values for different inputs would pass as each other, or zeros for them all."""
    if all(not value.size or (metrics.is_float(value) and np.isnan(value).all()) for value in values):
        return True
    usually = usual(values)

    def passes(expected: np.ndarray, constant: np.ndarray, leeway: Leeway | None) -> bool:
        constant = rows.align([""], [expected], [constant], replace(rule, row_axes=()))[0]
        return compare_output("", expected, constant, rule, usually, leeway=leeway).defect is None

    pairs = list(itertools.zip_longest(values, leeways))
    if all(passes(expected, np.zeros_like(expected), leeway) for expected, leeway in pairs):
        return True
    # Some file returns a constant and passes as soon as one input's values pass for all the others.
    return len(values) > 1 and any(
        all(passes(expected, constant, leeway) for expected, leeway in pairs if expected is not constant)
        for constant in values[:3]
    )


def _fails(differences: Iterable[Difference]) -> bool:
    return any(difference.defect for difference in differences)


def _is_beyond(reach: Reach, difference: Difference) -> bool:
    if difference.badness is None:
        return difference.defect is not None and not reach.share
    return bool((difference.badness > reach.tolerances).mean() > reach.share)


def _closeness(difference: Difference) -> tuple[bool, float]:
    figures = difference.figures
    return figures.widened, figures.relative_error or figures.max_error or 0.0


class _Comparator:
    """PyTorch's side of the comparison, and the questions that are asked of one sample at a time."""

    def __init__(self, names: Sequence[str], samples: Sequence[Sample], rule: Rule) -> None:
        self.ordinary = len(ordinary(samples))
        self.leeways: dict[int, list[Leeway]] = {}
        self._names = names
        self._samples = samples
        self._rule = rule
        self._values = by_output(samples)
        self._usual = [usual(values[: self.ordinary], values[self.ordinary :]) for values in self._values]

    def compare_another(self, sample: Sample, actual: Outputs, rerun: Rerunner) -> list[Difference]:
        """Compare on an input that is not among the samples, with the tolerances that those have set."""
        extended = copy.copy(self)
        extended._samples = [*self._samples, sample]
        extended.leeways = {}
        place = len(self._samples)
        differences = extended.compare(place, actual)
        return extended.reconsider(place, actual, differences, rerun)[0] if _fails(differences) else differences

    def _aligned(self, expected: Outputs, actual: Outputs) -> Outputs:
        return rows.align(self._names, expected, actual, self._rule)

    def compare(self, place: int, actual: Outputs, instead: Outputs | None = None) -> list[Difference]:
        """Compare with whatever leeway the sample has earned so far, or `instead` with another of PyTorch's answers."""
        sample = self._samples[place]
        leeways = self.leeways.get(place) if instead is None else None
        expected = sample.expected if instead is None else instead
        differences = []
        for index, array in enumerate(self._aligned(expected, actual)):
            name = self._names[index]
            leeway = leeways[index] if leeways else None
            if leeway and leeway.changes_shape and sample.is_probe:
                figures = OutputResult(name, expected[index].shape, expected[index].dtype.name, unstable=True)
                difference = Difference(figures, expected[index], array)
            else:
                usually = self._usual[index]
                difference = compare_output(name, expected[index], array, self._rule, usually, sample.is_probe, leeway)
            differences.append(difference.with_figures(sample=place, input=sample.label))
        return differences

    def reconsider(
        self, place: int, actual: Outputs, differences: list[Difference], rerun: Rerunner
    ) -> tuple[list[Difference], str]:
        """Return the differences once PyTorch's other answers are allowed for, and the reason if it had too few."""
        sample = self._samples[place]
        leeways = self.leeways[place] = [Leeway(array, sample.is_probe) for array in sample.expected]
        try:
            for again in rerun(sample, actual):
                if isinstance(again, Reach):
                    if any(_is_beyond(again, difference) for difference in differences):
                        break
                    continue
                for leeway, array in zip(leeways, self._aligned(sample.expected, again.outputs), strict=True):
                    leeway.add(array, again.kind)
                # A score at the very threshold adds or drops a row. That answer is PyTorch's too, as a whole.
                has_other_rows = again.kind in (RerunKind.ROUNDING, RerunKind.STEPS) and any(
                    leeway.changes_shape for leeway in leeways
                )
                if again.kind is RerunKind.TIE_ORDER or has_other_rows:
                    whole = self.compare(place, actual, instead=again.outputs)
                    if not _fails(whole):
                        return whole, ""
                if again.kind is RerunKind.TIE_ORDER:
                    continue  # single values are excused only once all the orders have shown what they share
                differences = self.compare(place, actual)
                if not _fails(differences):
                    break
        except CaseError as error:
            return self.compare(place, actual), str(error)
        return differences, ""

    def is_blind(self, index: int, differences: Sequence[Difference]) -> bool:
        """`differences` are one output's, on the ordinary samples."""
        values = self._values[index]
        if all(difference.figures.unstable for difference in differences):
            return True
        if self.ordinary == 1 and len(values) > 1 and is_blind(values, self._rule):
            return True
        leeways = []
        for place, difference in enumerate(differences):
            leeway = self.leeways[place][index] if place in self.leeways else None
            was_used = leeway is not None and (difference.figures.widened or leeway.undefined.any())
            leeways.append(leeway if was_used else None)
        return is_blind(values[: self.ordinary], self._rule, leeways)
