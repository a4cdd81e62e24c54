"""A float file beside the network that it was made from, with each of its operators traced back to the model's.

Converters fuse, split, reorder and rename. So a tensor of the file is known by its values: it is the twin of the node
that has the same ones, in whatever order.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import networkx
import numpy as np
import torch
from torch import fx

from ...compare import metrics
from ...core.artifact import Artifact, Precision
from ...core.trace import Operator, OperatorRole, Trace, TraceRequest
from ...model.flat import to_numpy
from ...targets.graph import Graph
from ...targets.interface import NewWeights
from ...targets.toolchain import Toolchain
from ...targets.wiring import connect
from .network import Inputs, Layer, ModelOperator, Network, constant_of, is_activation, kind_of
from .noise import Range
from .rounding import Rounded

_SAME = 2e-4  # of a tensor's largest value
_LARGEST = 1e30
_MASK = 1e3  # past which a value may be one


class FloatFile:
    def __init__(self, tools: Toolchain, artifact: Artifact, network: Network, inputs: Inputs) -> None:
        self.artifact = artifact
        self.network = network
        self._tools = replace(tools.on_cpu, precision=Precision.FP32)
        self.graph = tools.inspector.read_graph(artifact.path, "")
        (trace,) = traces_of(self._tools, artifact, self.graph, [inputs], is_plain_float=True)
        self.operators = [one for one in trace.operators if not self.graph.constants.issuperset(one.outputs)]
        self.twins: dict[Hashable, fx.Node] = {}
        self._shown: set[fx.Node] = set()  # the nodes whose values the file has
        self._find_twins(_activations(trace), inputs)
        self.origins = self._origins_of_operators()
        self.masked: frozenset[ModelOperator] = frozenset()  # they touch a mask or an infinity, which no range holds
        self._work = {node: _multiply_adds(node) for node in network.nodes}
        self.members = self._members_of_origins()

    @torch.no_grad()
    def _find_twins(self, tensors: Mapping[Hashable, np.ndarray], inputs: Inputs) -> None:
        by_size = defaultdict(list)
        for key, array in tensors.items():
            by_size[array.size].append((key, _summary(array)))

        def observe(node: fx.Node, values: dict[fx.Node, Any]) -> None:
            if is_activation(node) and values[node].numel() in by_size:
                own = _summary(values[node].numpy())
                for key, other in by_size[values[node].numel()]:
                    if np.abs(own - other).max() <= _SAME * np.abs(own).max():
                        self.twins.setdefault(key, node)
                        self._shown.add(node)

        self.network.run(inputs, observe)

    def _origins_of_operators(self) -> dict[Operator, ModelOperator]:
        """One whose result has no twin is a step towards the next that has."""
        ahead: dict[Hashable, ModelOperator] = {}
        origins = {}
        for operator in reversed(self.operators):
            known = [self.twins[key].meta["origin"] for key in operator.outputs if key in self.twins]
            known += [ahead[key] for key in operator.outputs if key in ahead]
            if known:
                origins[operator] = known[0]
                ahead |= dict.fromkeys(operator.inputs, known[0])
        return origins

    def _members_of_origins(self) -> dict[ModelOperator, list[fx.Node]]:
        """A node whose result the file does not have was fused into the next, as a convolution is into its ReLU."""
        in_file = set(self.origins.values())
        runs_in: dict[fx.Node, ModelOperator] = {}
        for node in reversed(self.network.nodes):
            later = [runs_in[user] for user in node.users if user in runs_in]
            if node.meta.get("origin") in in_file:
                runs_in[node] = node.meta["origin"]
            elif later and node.op == "call_function" and node not in self._shown:
                runs_in[node] = later[0]
        members = defaultdict(list)
        for node, origin in reversed(runs_in.items()):
            members[origin].append(node)
        return members

    def name_of(self, key: Hashable) -> str:
        return self.graph.tensors[key].name

    def names_of(self, origins: Collection[ModelOperator]) -> list[str]:
        """Return the operators of those origins, each by the name of its first result."""
        return [self.name_of(one.outputs[0]) for one, origin in self.origins.items() if origin in origins]

    def representative(self, origin: ModelOperator) -> ModelOperator:
        """Return the first of the model's operators that run as that one: the convolution, and not its ReLU."""
        return self.members[origin][0].meta["origin"] if origin in self.members else origin

    def left_in_float(self, quantized: Graph) -> frozenset[ModelOperator]:
        """`quantized` was made from this file, and has its names."""
        names = {quantized.tensors[key].name for one in quantized.operators if one.in_float for key in one.outputs}
        return frozenset(origin for one, origin in self.origins.items() if self.name_of(one.outputs[0]) in names)

    def in_own_terms(self, rounded: Mapping[fx.Node, Rounded]) -> dict[str, NewWeights]:
        """Return the rounded weights as the file holds them, by operator. It may have folded a factor into each row."""
        found = {}
        for stored in self.graph.weight_inputs():
            origin = self.origins.get(stored.operator)
            if stored.real is None or origin is None:
                continue
            moved = np.moveaxis(stored.real.values, stored.axis, 0)
            rows = moved.reshape(len(moved), -1)
            for node, place in itertools.product(rounded.keys() & self.members[origin], (1, -1)):
                # The input channels come first in a row, or last.
                own, new = (
                    one.movedim(1, place).flatten(1).numpy() for one in (Layer(node).weight, rounded[node].weight)
                )
                factors = _row_factors(own, rows)
                if factors is not None:
                    values = np.moveaxis((new * factors).reshape(moved.shape), 0, stored.axis)
                    correction = rounded[node].correction.numpy() * factors[:, 0]
                    found[self.name_of(stored.operator.outputs[0])] = NewWeights(values, correction)
                    break
        return found

    def observed_ranges(self, samples: Sequence[Inputs]) -> dict[Hashable, Range]:
        """Masks and infinities are not part of a range. It also finds what is `masked` by them."""
        ranges: dict[Hashable, Range] = {}
        masked = set()
        # The infinities that pad a max pooling may be clipped like any other low value.
        pooled = {key for one, origin in self.origins.items() if "max_pool" in origin.kind for key in one.outputs}
        for trace in traces_of(self._tools, self.artifact, self.graph, samples, is_plain_float=True):
            for key, array in _activations(trace).items():
                low, high = float(array.min()), float(array.max())
                if not -_MASK < low <= high < _MASK:
                    is_number = metrics.countable(np.abs(array))
                    low, high = (
                        float(array.min(where=is_number, initial=0)),
                        float(array.max(where=is_number, initial=0)),
                    )
                    masked |= set() if is_number.all() or key in pooled else {key}
                earlier = ranges.get(key, (0.0, 0.0))
                ranges[key] = min(low, earlier[0]), max(high, earlier[1])
        self.masked = frozenset().union(*(origins for keys, origins in self.shared_scales() if keys & masked))
        return ranges

    def in_steps(self) -> dict[str, set[ModelOperator]]:
        """Return the origins that the file computes in several steps whose results the network lacks, by kind."""
        kinds = defaultdict(set)
        for operator, origin in self.origins.items():
            if operator.role is OperatorRole.COMPUTE and operator.outputs[0] not in self.twins:
                kinds[origin.kind].add(origin)
        return kinds

    def shared_scales(self) -> Iterator[tuple[set[Hashable], set[ModelOperator]]]:
        """Yield the tensors that share one scale, with all that writes or reads them."""
        moves: networkx.Graph = networkx.Graph()
        touching = defaultdict(set)
        for operator, origin in self.origins.items():
            keys = [key for key in (*operator.inputs, *operator.outputs) if key not in self.graph.constants]
            for key in keys:
                touching[key].add(origin)
            moves.add_nodes_from(keys)
            if operator.role in (OperatorRole.MOVE, OperatorRole.SELECT):
                networkx.add_path(moves, keys)
        for keys in networkx.connected_components(moves):
            yield keys, {origin for key in keys for origin in touching[key]}

    def share_of(self, origins: Collection[ModelOperator]) -> float:
        """Return their share of the network's multiply-adds."""
        own = sum(self._work[node] for origin in origins for node in self.members.get(origin, ()))
        return own / max(sum(self._work.values()), 1)


def traces_of(
    tools: Toolchain, artifact: Artifact, graph: Graph, samples: Sequence[Inputs], is_plain_float: bool = False
) -> Iterator[Trace]:
    with tools.open(artifact) as file:
        as_held = connect(file, artifact).as_held
        feeds = [as_held(list(map(to_numpy, inputs))) for inputs in samples]
    request = TraceRequest(feeds, tools.threads, is_plain_float=is_plain_float)
    return tools.tracer.traces(graph, artifact, tools.options, request)


def _row_factors(rows: np.ndarray, scaled: np.ndarray) -> np.ndarray | None:
    """Return the positive factor of each row, if that is all that differs."""
    if rows.shape != scaled.shape:
        return None
    before, after = (np.abs(one).max(axis=1, keepdims=True) for one in (rows, scaled))
    factors: np.ndarray = np.divide(after, before, out=np.ones_like(before), where=before > 0)
    return factors if (np.abs(rows * factors - scaled) <= _SAME * after + 1e-30).all() else None


def _multiply_adds(node: fx.Node) -> int:
    kind = kind_of(node)
    if layer := Layer.of(node):
        return layer.multiply_adds
    shapes = [getattr(constant_of(one), "shape", one.meta.get("shape", ())) for one in node.all_input_nodes]
    if not is_activation(node) or len(shapes) < 2 or not all(shapes):
        return 0
    if kind in ("mm", "bmm", "matmul", "addmm", "linear"):
        return int(node.meta["shape"].numel() * shapes[kind == "addmm"][-1])
    return int(node.meta["shape"].numel() * math.prod(shapes[1][1:])) if kind.startswith("conv") else 0


def _activations(trace: Trace) -> dict[Hashable, np.ndarray]:
    computed = ((key, array) for key, array in trace.values.items() if key not in trace.constants)
    return {key: array for key, array in computed if array.dtype == np.float32 and array.size}


def _summary(array: np.ndarray) -> np.ndarray:
    """Return what does not depend on the order of the values."""
    values = np.where(np.abs(array) < _LARGEST, array, 0).astype(np.float64)
    return np.array([values.min(), values.max(), 10 * values.mean(), 10 * values.std()])
