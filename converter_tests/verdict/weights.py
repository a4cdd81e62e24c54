"""A quantized file's weights are those of its float file, rounded. Without that file, they are PyTorch's."""

import contextlib
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..compare import metrics
from ..compare.weights import SAMPLE_ROWS, is_same_layer, match, rescaling, sampled_steps_apart, steps_apart
from ..core.finding import Finding, FindingKind, Severity
from ..core.trace import StoredWeights
from ..model.flat import Mode, to_numpy
from ..model.subject import Subject
from ..model.weighted_layers import PATTERN, WeightedLayer, clipping, record_layers, scaled
from ..targets.graph import Graph
from .evidence import Evidence, Observations

# The weights that a file holds, for the checks that compare them with others.

_SIZEABLE = 32  # values. Smaller constants are scales, limits and the like

WEIGHTS_UNREAD = FindingKind(
    "weights-unread", Severity.UNCHECKED, "stored values that could not be read as a layer's weights: {names:3}"
)


class WeightReader:
    """Iterate over it for each layer's weights, one at a time. Then ask it what was not among them."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._read: set[Hashable] = set()
        self.count = 0  # of the layers so far

    def __iter__(self) -> Iterator[StoredWeights]:
        for weights in self._graph.stored_weights():
            self._read.update(weights.sources)
            self.count += 1
            yield weights

    def unread(self) -> Iterator[Finding]:
        unread = [tensor for key, tensor in self._graph.reduced_constants().items() if key not in self._read]
        names = [tensor.name for tensor in sorted(unread, key=lambda tensor: -tensor.size) if tensor.size >= _SIZEABLE]
        if names:
            yield WEIGHTS_UNREAD(names=list(dict.fromkeys(names)))


WEIGHTS_NOT_ROUNDED = FindingKind(
    "weights-not-rounded", Severity.FAULT, "layer {subject} has weights {steps:.3g} steps from the float file's"
)


def check_rounded_weights(evidence: Evidence) -> Observations:
    """A quantized file's weights are those of its float file, rounded to the nearest step."""
    # A recipe need not round to the nearest step. Only its author can say.
    has_recipe = evidence.file.tools.options.get("recipe")
    float_file = evidence.file.artifact.unquantized
    if not evidence.judges_quantized or float_file is None or has_recipe:
        return
    yield from compare_weights(evidence.graph, evidence.file.tools.inspector.read_graph(float_file.path, ""))


def compare_weights(graph: Graph, floats: Graph) -> Iterator[Finding]:
    quantized = WeightReader(graph)
    for weights, original, _ in match(quantized, floats.stored_weights(), sampled_steps_apart):
        if original and (steps := steps_apart(weights, original)) > 1:
            yield WEIGHTS_NOT_ROUNDED(str(original.operator), steps=steps)
    yield from quantized.unread()


# For a quantized file without its float file: are its weights PyTorch's, or has some layer the wrong scales?
#
# Such a fault can be smaller than the noise of a sound file, so the outputs' budget does not show it. Each of the
# file's weights is found among PyTorch's, channel by channel and up to a factor. A factor that no batch normalisation
# explains may still be one that a converter rightly folded in. So PyTorch is given that factor too. If it then agrees
# better with the file, the factor is the file's fault. So is one too small to show, if it varies by channel and has no
# source.

_TRIED = 24  # layers, each for a few passes through the model
_ALIKE = 0.03  # factors that are this near to each other have one source
_CERTAIN = 3.0  # standard errors
_ENLARGED = 0.25  # of its effect is enough for a factor that enlarges, since later layers clip it too
_PIECES = 32  # that the outputs are cut into, to estimate that error

Batch = Sequence[Sequence[np.ndarray]]  # the outputs for each input

_RESCALED = "layer {subject} has weights {times} times PyTorch's, "
RESCALED = FindingKind("weights-rescaled", Severity.FAULT, _RESCALED + "and the outputs show it")
RESCALED_BY_CHANNEL = FindingKind(
    "weights-unexplained",
    Severity.FAULT,
    _RESCALED + "which nothing in the model or in the file's other weights explains",
)
UNMATCHED = FindingKind(
    "weights-unmatched",
    Severity.UNCHECKED,
    "the weights of {count} of {total} layers, which are not like any of PyTorch's: {layers:3}",
)
UNDECIDED = FindingKind(
    "weights-undecided", Severity.UNCHECKED, "why the weights of {layers:3} are PyTorch's times a factor"
)


@dataclass(frozen=True, eq=False)
class _Suspect:
    size: float  # of the difference, against the weights
    factors: np.ndarray
    layer: WeightedLayer

    @property
    def times(self) -> str:
        odd = self.factors[self.factors != 1]
        digits = 2 if self.size > 0.02 else 3
        return " to ".join(dict.fromkeys(f"{factor:.{digits}f}" for factor in (odd.min(), odd.max())))

    def is_unlike(self, multipliers: Iterable[torch.Tensor]) -> bool:
        """Whether its factors differ from channel to channel, in a way that nothing in the model does."""
        if len(self.factors) < PATTERN or min((self.factors > 1).sum(), (self.factors < 1).sum()) < 2:
            return False
        rows = (
            np.log(np.abs(to_numpy(one).ravel()) + 1e-30) for one in multipliers if one.numel() == len(self.factors)
        )
        own = np.log(np.abs(self.factors) + 1e-30)
        return not any(abs(metrics.cosine(own - own.mean(), row - row.mean())) > 0.8 for row in rows)


def check_weights(evidence: Evidence) -> Observations:
    """Without a float file, each channel's weights are PyTorch's, up to a factor that the converter has folded in.

    A factor is wrong if PyTorch, once given it too, agrees better with the file. One that is too small to show is wrong
    only if it varies by channel, and nothing else in the model or the file has it.
    """
    if not evidence.judges_quantized or evidence.file.artifact.unquantized is not None:
        return
    subject = evidence.subject
    model = subject.model.get()
    layers, multipliers = record_layers(model, subject.samples[0].inputs)
    stored = WeightReader(evidence.graph)
    suspects, unmatched = _match(stored, layers)
    yield from stored.unread()
    if unmatched:
        yield UNMATCHED(count=len(unmatched), total=stored.count, layers=unmatched)

    actual = (evidence.on_cpu or evidence.file).ran[: len(subject.ordinary)]
    is_alone = len(suspects) == 1 and not unmatched
    for group in _with_one_factor(suspects):
        if _is_folded(_shares(group, subject, actual)):
            suspects = [one for one in suspects if one not in group]
    undecided = [suspect.layer.name for suspect in suspects[_TRIED:]]
    for suspect in suspects[:_TRIED]:
        name = suspect.layer.name
        shares = list(_shares([suspect], subject, actual))
        print(f"{name} is {suspect.times} times PyTorch's; the share of that in the outputs, with its error: {shares}")
        enough = _ENLARGED if np.median(suspect.factors) > 1.1 else 0.5
        if any(share > max(enough, _CERTAIN * error) for share, error in shares):
            yield RESCALED(name, times=suspect.times)
        elif _is_folded(shares):
            continue
        elif is_alone and suspect.is_unlike(multipliers):
            yield RESCALED_BY_CHANNEL(name, times=suspect.times)
        else:
            undecided.append(name)
    if undecided:
        yield UNDECIDED(layers=undecided)


def _with_one_factor(suspects: Sequence[_Suspect]) -> list[list[_Suspect]]:
    """Return the groups that share a factor, such as attention's scale. One layer's effect may be lost in the noise."""
    groups: dict[float, list[_Suspect]] = {}
    for suspect in suspects:
        own = float(np.median(suspect.factors))
        if abs(own - 1) > _ALIKE:
            alike = next((factor for factor in groups if math.isclose(factor, own, rel_tol=_ALIKE)), own)
            groups.setdefault(alike, []).append(suspect)
    return [group for group in groups.values() if len(group) > 2]


def _is_folded(shares: Iterable[tuple[float, float]]) -> bool:
    """Whether the file surely lacks the factor's effect, so that the converter has undone it elsewhere."""
    return all(1 - share > _CERTAIN * error for share, error in shares)


def _match(stored: Iterable[StoredWeights], layers: Sequence[WeightedLayer]) -> tuple[list[_Suspect], list[str]]:
    """Return the layers that differ by a factor, worst first, and the file's modules that are like none."""

    def distance(weights: StoredWeights, layer: WeightedLayer) -> float | None:
        is_same = is_same_layer(weights, layer.rows(SAMPLE_ROWS))
        return rescaling(weights, layer.rows(), layer.folded).size if is_same else None

    suspects = []
    unmatched = []
    for weights, layer, size in match(stored, layers, distance):
        if layer is None:
            unmatched.append(weights.operator.module)
        elif size:
            suspects.append(_Suspect(size, rescaling(weights, layer.rows(), layer.folded).factors, layer))
    return sorted(suspects, key=lambda suspect: -suspect.size), unmatched


def _shares(group: Sequence[_Suspect], subject: Subject, actual: Batch) -> Iterator[tuple[float, float]]:
    """How much of the factors' effect on PyTorch's outputs the file has too, and the standard error of that.

    A wrong scale applies to the weights alone where activations are floats. Where they are quantized it applies to the
    bias too, and the result may be clipped. Each of those is tried.
    """
    model = subject.model.get()
    calls = [sample.inputs for sample in subject.ordinary]
    expected = [sample.expected for sample in subject.ordinary]
    layer = group[0].layer
    ways: list[tuple[bool, Mode]] = [(False, contextlib.nullcontext)]
    if layer.last and len(group) == 1:
        ways += [(True, contextlib.nullcontext), (True, lambda: clipping(layer))]
    for with_bias, mode in ways:
        # clipping has a little effect of its own, which is not the factors'.
        before = expected if mode is contextlib.nullcontext else model.evaluate_each(calls, mode)
        with contextlib.ExitStack() as changes:
            for one in group:
                tensors = one.layer.last if with_bias else (one.layer.weight,)
                changes.enter_context(scaled(tensors, one.layer.axis, one.factors))
            changed = model.evaluate_each(calls, mode)
        after, start, noise = (_deviations(expected, outputs, actual) for outputs in (changed, before, actual))
        effect = after - start
        total = float(effect @ effect)
        if not total:
            yield 0.0, math.inf
            continue
        share = float(effect @ noise) / total
        pieces = [piece.sum() for piece in np.array_split(effect * (noise - share * effect), _PIECES)]
        yield share, max(math.sqrt(np.square(pieces).sum()) / total, 1e-9)


def _deviations(expected: Batch, outputs: Batch, actual: Batch) -> np.ndarray:
    """How far `outputs` are from PyTorch's floats, in one row. Each output is in units of the file's noise in it."""
    found = [np.zeros(0)]
    for wanted, got, of_file in zip(*(zip(*side, strict=True) for side in (expected, outputs, actual)), strict=False):
        noise = _apart(wanted, of_file) if metrics.kind(wanted[0]) == "float" else np.zeros(0)
        if noise.any():
            found.append(_apart(wanted, got) / math.sqrt(metrics.power([noise]) / noise.size))
    return np.concatenate(found)


def _apart(expected: Sequence[np.ndarray], other: Sequence[np.ndarray]) -> np.ndarray:
    pairs = zip(expected, other, strict=True)
    return np.concatenate([metrics.unmasked(b - a if a.shape == b.shape else a * 0).ravel() for a, b in pairs])
