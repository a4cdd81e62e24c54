"""Looks inside an ``.onnx`` file of reduced precision, as the package's docstring describes."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ...core.artifact import Artifact, Precision
from ...core.trace import Grid, Operator, Trace, Twins, Watch
from ..interface import Options
from ..runtimes.onnx_runtime import make_session
from .onnx_editing import in_float32, round_every_result
from .onnx_graph import DEQUANTIZE, QUANTIZE, Graph, read_graph
from .onnx_signs import make_unsigned
from .onnx_weights import stored_weights

__all__ = ["read_graph", "stored_weights", "traces", "twins"]


def _session(model: Any, names: Sequence[str], path: Path, threads: int) -> Any:
    """One that returns these tensors, and fuses no operators."""
    del model.graph.output[:]
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    return make_session(model.SerializeToString(), path, ["CPUExecutionProvider"], "off", threads)


def _editable(path: Path, names: Sequence[str], widened: bool) -> Any:
    """Return a copy of the model that is exact on every processor, and in which the named tensors keep their type."""
    copy = read_graph(path)
    if widened:
        onnx.load_external_data_for_model(copy.model, str(path.parent))
        return in_float32(copy.model)
    copy.model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    make_unsigned(copy)
    return copy.model


def traces(graph: Graph, artifact: Artifact, options: Options, watch: Watch) -> Iterator[Trace]:
    """A tensor counts as one in its float and its quantized forms, and has the values that its integers stand for."""
    nodes = [node for node in graph.model.graph.node if not graph.constants.issuperset(node.output)]
    names = [name for node in nodes for name in node.output if name and (name in watch.only or not watch.only)]
    widened = artifact.precision is Precision.FP16 and not watch.narrow
    model = _editable(artifact.path, names, widened)
    session = _session(round_every_result(model) if watch.narrow else model, names, artifact.path, watch.threads)
    del model
    ends = (one.name for one in graph.model.graph.input)
    integers = {name: grid for name in (*ends, *names) if (grid := graph.grid_of_integers(name))}
    same: dict[str, str] = {}
    for node in nodes:
        if node.op_type in (QUANTIZE, DEQUANTIZE) and not integers.keys().isdisjoint((node.input[0], node.output[0])):
            same[node.output[0]] = same.get(node.input[0], node.input[0])
    grids: dict[Hashable, Grid] = {same.get(name, name): grid for name, grid in integers.items()}
    grids |= {after: grids[before] for after, before in same.items()}
    operators = [_describe(graph, node, same) for node in nodes if node.output[0] not in same]
    outputs = {same.get(one.name, one.name) for one in graph.model.graph.output}
    reduced = graph.reduced_tensors()
    for feed in watch.feeds:
        given = {
            name: one.astype(np.float32) if widened and one.dtype == np.float16 else one for name, one in feed.items()
        }
        results = (*given.items(), *zip(names, session.run(None, given), strict=True))
        values: dict[Hashable, np.ndarray] = {name: one for name, one in results if isinstance(one, np.ndarray)}
        for name in integers.keys() & values.keys():
            steps = values[name].astype(np.float32) - np.iinfo(values[name].dtype).min
            values[name] = integers[name].low + integers[name].step * steps
        values.update({before: values[after] for after, before in same.items() if after in values})
        yield Trace(operators, values, graph.constants, grids, outputs, reduced)


def _describe(graph: Graph, node: Any, same: Mapping[str, str]) -> Operator:
    operator = graph.describe(node)
    return replace(operator, inputs=tuple(same.get(str(name), name) for name in operator.inputs))


def twins(quantized: Graph, artifact: Artifact, options: Options, watch: Watch) -> Iterator[Twins]:
    """The float file is cut at each tensor that the quantized one has too, and fed the quantized one's values there.

    Noise from earlier layers is then on both sides, and what remains is the layer's own.
    """
    assert artifact.unquantized
    floats = read_graph(artifact.unquantized.path)
    session = None
    cuts = dict[str, Operator]()
    for feed, seen in zip(watch.feeds, traces(quantized, artifact, options, watch), strict=True):
        if session is None:
            shared = {name for name, array in seen.values.items() if array.dtype.kind == "f"}
            cuts = _cut(floats, shared, {str(name) for name in feed if name in shared})
            if not cuts:
                return
            session = _session(floats.model, list(cuts), artifact.unquantized.path, watch.threads)
        given = {one.name: seen.values.get(one.name.removesuffix("#fed")) for one in session.get_inputs()}
        given = {name: np.asarray(array, np.float32) for name, array in given.items() if name.endswith("#fed")}
        for (name, operator), expected in zip(cuts.items(), session.run(None, {**feed, **given}), strict=True):
            yield Twins(operator, expected, seen.values[name].astype(np.float32), seen.grids.get(name))


def _cut(floats: Graph, shared: set[Hashable], inputs: set[str]) -> dict[str, Operator]:
    """Make the readers of shared tensors read new inputs. Returns the layer that ends in each of those tensors."""
    graph = floats.model.graph
    cuts = {}
    types = {one.name: one.type.tensor_type.elem_type for one in (*graph.input, *graph.value_info, *graph.output)}
    single = {name for name in shared if types.get(name, onnx.TensorProto.FLOAT) == onnx.TensorProto.FLOAT}
    for node in graph.node:
        if node.output[0] in single and node.output[0] not in floats.constants:
            # A quantizer drops a ReLU whose range does its work, and the layer is the operator before that.
            before = floats.makers.get(node.input[0]) if node.input else None
            fused = before is not None and node.op_type in ("Relu", "Clip") and node.input[0] not in shared
            cuts[node.output[0]] = floats.describe(before if fused else node)
    fed = cuts.keys() | (inputs & single)
    for node in graph.node:
        node.input[:] = [f"{name}#fed" if name in fed else name for name in node.input]
    graph.input.extend(helper.make_tensor_value_info(f"{name}#fed", onnx.TensorProto.FLOAT, None) for name in fed)
    return cuts
