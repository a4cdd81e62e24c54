"""The weights that a file holds, for the checks that compare them with others."""

from collections.abc import Hashable, Iterator

from ...core.finding import Finding, FindingKind, Severity
from ...core.trace import StoredWeights
from ...targets.graph import Graph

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
