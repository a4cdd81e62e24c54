"""The weights that a file holds, for the checks that compare them with others."""

from collections.abc import Hashable, Iterator

from ...core.finding import Finding, FindingKind, Severity
from ...core.trace import StoredWeights
from ..evidence import Evidence

_SIZEABLE = 32  # values. Smaller constants are scales, limits and the like

WEIGHTS_UNREAD = FindingKind(
    "weights-unread", Severity.UNCHECKED, "stored values that could not be read as a layer's weights: {names:3}"
)


class WeightReader:
    """Iterate over it for each layer's weights, one at a time. Then ask it what was not among them."""

    def __init__(self, evidence: Evidence) -> None:
        self._graph = evidence.graph
        self._inspector = evidence.file.tools.inspector
        self._read: set[Hashable] = set()
        self.count = 0  # of the layers so far

    def __iter__(self) -> Iterator[StoredWeights]:
        for weights in self._inspector.stored_weights(self._graph):
            self._read.update(weights.sources)
            self.count += 1
            yield weights

    def unread(self) -> Iterator[Finding]:
        constants = sorted(self._graph.reduced_constants(), key=lambda constant: -constant.size)
        names = [one.name for one in constants if one.key not in self._read and one.size >= _SIZEABLE]
        if names:
            yield WEIGHTS_UNREAD(names=list(dict.fromkeys(names)))
