"""The checks that look inside a file, through its format's inspector."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from ...compare.layers import flattened_layers, layer_noise, unrounded_weights
from ...core.artifact import Artifact
from ...core.errors import CaseError, some
from ...core.result import LayerNoise
from ...core.trace import StoredWeights, Trace, Watch
from ...targets.wiring import Runner
from .. import process
from ..comparison import FileOutputs
from ..flat import Flat
from ..subject import Subject
from ..toolchain import Toolchain
from .findings import Findings
from .weights import rescaled_weights

_LAYER_INPUTS = 2
_FLAT_INPUTS = 6
_LAYERS_KEPT = 20
_SIZEABLE = 32  # values. Smaller constants are scales, limits and the like
_LINES = 3  # of one kind, in a message


class Inside:
    def __init__(self, tools: Toolchain, artifact: Artifact, subject: Subject, runner: Runner) -> None:
        self.tools, self.subject, self.runner, self._artifact = tools, subject, runner, artifact
        self.graph: Any = tools.inspector and tools.inspector.read_graph(
            artifact.path, tools.options.get("signature", "")
        )

    @property
    def _inspector(self) -> Any:
        if not self.tools.inspector:
            raise CaseError(f"nothing here looks inside a {self._artifact.suffix} file")
        return self.tools.inspector

    @property
    def computes_in_float32(self) -> bool:
        """Whether all of the file does, or at least some of its layers."""
        return bool(self.graph and (self.graph.float_ops() or self.graph.roundings()))

    def _watch(self, samples: Iterable[int], narrow: bool = False, only: Sequence[Hashable] = ()) -> Watch:
        feeds = [self.runner.as_held(self.subject.arrays(sample)) for sample in samples]
        return Watch(feeds, process.threads(), narrow, only)

    def traces(self, samples: Iterable[int], narrow: bool = False, only: Sequence[Hashable] = ()) -> Iterator[Trace]:
        watch = self._watch(samples, narrow, only)
        yield from self._inspector.traces(self.graph, self._artifact, self.tools.options, watch)

    def saturated(self) -> dict[str, int]:
        """On how many inputs a value lies outside what its tensor can represent, by more than a step of int8."""
        if not self.graph:
            return {}
        count, counts = self.subject.ordinary, {}
        inputs = self._watch(range(count)).feeds
        names = [tensor.name for tensor in self.runner.outputs]
        outputs = [dict(zip(names, one, strict=False)) for one in self.subject.expected[:count]]
        for side, calls in (("input", inputs), ("output", outputs)):
            for name, grid in self.graph.ranges(f"{side}s").items():
                step, arrays = (grid.high - grid.low) / 255, [call[name] for call in calls if name in call]
                outside = (
                    ((a < grid.low - step) | (a > grid.high + step)).any() for a in arrays if a.dtype.kind == "f"
                )
                counts[f"{side} {name}"] = sum(map(bool, outside))
        return {name: count for name, count in counts.items() if count}

    def find_flattened(self, found: Findings) -> None:
        """A layer counts if it is flattened on half of some inputs, since one may be quiet or mostly padding."""
        samples, seen = range(min(self.subject.ordinary, _FLAT_INPUTS)), defaultdict(list)
        with found.trying("whether a mask flattens a layer"):
            for number, trace in enumerate(self.traces(samples)):
                for layer, words in flattened_layers(trace).items():
                    seen[layer].append(words)
                if not seen and 2 * number >= len(samples):
                    break
        found.faults += [lines[0] for lines in seen.values() if 2 * len(lines) >= len(samples)][:_LINES]

    def judge_layers(self, budget: float | None, found: Findings) -> tuple[LayerNoise, ...]:
        """Returns the noisiest, and those with the worst arithmetic."""
        layers: list[LayerNoise] = []
        with found.trying("each layer by itself"):
            watch = self._watch(range(min(self.subject.ordinary, _LAYER_INPUTS)))
            layers = layer_noise(self._inspector.twins(self.graph, self._artifact, self.tools.options, watch))
        worst = sorted(layers, key=lambda layer: layer.arithmetic_snr_db)[:_LINES]
        found.faults += [
            f"layer {one.name} ({one.op}) computes with an SNR of {one.arithmetic_snr_db} dB, "
            f"under the {budget:g} dB of --min-layer-snr"
            for one in worst
            if budget is not None and one.arithmetic_snr_db < budget
        ]
        return tuple(dict.fromkeys([*layers[:_LAYERS_KEPT], *worst]))

    def _weights(self, found: Findings) -> Iterator[StoredWeights]:
        """Yield each layer's weights. After the last, report the reduced constants that belong to none of them."""
        read: set[Hashable] = set()
        for weights in self._inspector.stored_weights(self.graph):
            read |= weights.sources
            yield weights
        unread = [one for one in self.graph.reduced_constants() if one.key not in read and one.size >= _SIZEABLE]
        if unread:
            names = some((one.name for one in sorted(unread, key=lambda one: -one.size)), 3)
            found.unchecked.append(f"stored values that could not be read as a layer's weights: {names}")

    def compare_weights_with_floats(self, found: Findings) -> None:
        assert self._artifact.unquantized
        with found.trying("whether the weights are the float file's"):
            floats = self._inspector.stored_weights(self._inspector.read_graph(self._artifact.unquantized.path))
            found.faults += unrounded_weights(floats, self._weights(found))[:_LINES]

    def compare_weights_with_pytorch(self, model: Callable[[], Flat], ran: FileOutputs, found: Findings) -> None:
        with found.trying("whether the weights are PyTorch's"):
            rescaled_weights(self._weights(found), model, self.subject, ran.ran, found)
