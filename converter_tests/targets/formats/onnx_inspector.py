"""Looks inside an ``.onnx`` file of reduced precision, as the package's docstring describes."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ...core.artifact import Artifact, Precision
from ...core.trace import Grid, Operator, StoredWeights, Trace, Twins, Watch
from ..interface import Options
from ..runtimes.onnx_runtime import make_session
from .onnx import read_model
from .onnx_editing import in_float32, round_every_result
from .onnx_graph import DEQUANTIZE, QUANTIZE, WEIGHTED, Graph, attribute, read_graph

__all__ = ["read_graph", "stored_weights", "traces", "twins"]


def _session(model: Any, names: Sequence[str], path: Path, threads: int) -> Any:
    """One that returns these tensors, and fuses no operators."""
    del model.graph.output[:]
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    return make_session(model.SerializeToString(), path, ["CPUExecutionProvider"], "off", threads)


def traces(graph: Graph, artifact: Artifact, options: Options, watch: Watch) -> Iterator[Trace]:
    """A tensor that is quantized and dequantized at once counts as one tensor, with the values that come back."""
    nodes = [node for node in graph.model.graph.node if not graph.constants.issuperset(node.output)]
    names = [name for node in nodes for name in node.output if name and (name in watch.only or not watch.only)]
    widened = artifact.precision is Precision.FP16 and not watch.narrow
    model = in_float32(onnx.load(str(artifact.path), format="protobuf")) if widened else read_model(artifact.path)
    session = _session(round_every_result(model) if watch.narrow else model, names, artifact.path, watch.threads)
    del model
    same: dict[str, str] = {}
    grids: dict[Hashable, Grid] = {}
    for node in nodes:
        maker = graph.makers.get(node.input[0]) if node.op_type == DEQUANTIZE else None
        if maker is not None and maker.op_type == QUANTIZE and (grid := graph.grid_of(node)):
            same[node.output[0]] = maker.input[0]
            grids[maker.input[0]] = grids[node.output[0]] = grid
    # In the older format, operators read and write integers, each followed by its scale and zero point.
    integers = {
        name: grid
        for node in nodes
        if node.op_type.startswith("QLinear")
        for position, name in enumerate(node.input[:-2])
        if name not in graph.constants and (grid := graph.grid_of(node, position))
    }
    grids.update(integers.items())
    operators = [_describe(graph, node, same) for node in nodes if node.op_type not in (QUANTIZE, DEQUANTIZE)]
    for feed in watch.feeds:
        given = {
            name: one.astype(np.float32) if widened and one.dtype == np.float16 else one for name, one in feed.items()
        }
        results = (*given.items(), *zip(names, session.run(None, given), strict=True))
        values: dict[Hashable, np.ndarray] = {name: one for name, one in results if isinstance(one, np.ndarray)}
        values.update({before: values[after] for after, before in same.items() if after in values})
        for name in (name for name in integers if name in values and values[name].dtype.kind in "iu"):
            steps = values[name].astype(np.float32) - np.iinfo(values[name].dtype).min
            values[name] = integers[name].low + integers[name].step * steps
        yield Trace(operators, values, graph.constants, grids)


def _describe(graph: Graph, node: Any, same: Mapping[str, str]) -> Operator:
    inputs = tuple(same.get(name, name) for name in node.input if name)
    return Operator(graph.module_of(node), node.op_type, inputs, tuple(filter(None, node.output)))


def twins(quantized: Graph, artifact: Artifact, options: Options, watch: Watch) -> Iterator[Twins]:
    """The float file is cut at each tensor that the quantized one has too, and fed the quantized one's values there.

    Noise from earlier layers is then on both sides, and what remains is the layer's own.
    """
    assert artifact.unquantized
    floats, session, cuts = read_graph(artifact.unquantized.path), None, dict[str, Operator]()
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
    graph, cuts = floats.model.graph, {}
    types = {one.name: one.type.tensor_type.elem_type for one in (*graph.input, *graph.value_info, *graph.output)}
    single = {name for name in shared if types.get(name, onnx.TensorProto.FLOAT) == onnx.TensorProto.FLOAT}
    for node in graph.node:
        if node.output[0] in single and node.output[0] not in floats.constants:
            # A quantizer drops a ReLU whose range does its work, and the layer is the operator before that.
            before = floats.makers.get(node.input[0]) if node.input else None
            fused = before is not None and node.op_type in ("Relu", "Clip") and node.input[0] not in shared
            cuts[node.output[0]] = _describe(floats, before if fused else node, {})
    fed = cuts.keys() | (inputs & single)
    for node in graph.node:
        node.input[:] = [f"{name}#fed" if name in fed else name for name in node.input]
    graph.input.extend(helper.make_tensor_value_info(f"{name}#fed", onnx.TensorProto.FLOAT, None) for name in fed)
    return cuts


def stored_weights(graph: Graph) -> Iterator[StoredWeights]:
    for node in graph.model.graph.node:
        kind = node.op_type.removeprefix("QLinear").removesuffix("Integer")
        if kind not in WEIGHTED or not (found := _dequantized(graph, node)) or found[0].ndim < 2:
            continue
        axis = {"Conv": 0, "ConvTranspose": 1, "Gemm": 1 - attribute(node, "transB", 0), "MatMul": -1}[kind]
        yield StoredWeights.along(axis, _describe(graph, node, {}), *found)


def _dequantized(graph: Graph, node: Any) -> tuple[np.ndarray, np.ndarray | None] | None:
    """The real values of a node's weights, and the step at each."""
    name, axis = node.input[1], 0 if "Conv" in node.op_type else -1
    maker = graph.makers.get(name)
    if node.op_type.startswith("QLinear"):
        names = node.input[3:6]
    elif node.op_type.endswith("Integer"):  # the scale is applied some nodes later, and known by ONNX Runtime's name
        names = [name, f"{name.removesuffix('_quantized')}_scale", *node.input[3:]]
    elif maker is not None and maker.op_type == DEQUANTIZE and not attribute(maker, "block_size"):
        names, axis = maker.input, attribute(maker, "axis", 1)
    else:
        values = graph.array(maker.input[0] if maker is not None and maker.op_type == "Cast" else name)
        if values is None or values.dtype.kind != "f":
            return None
        return values, None
    values, scale, zero = (graph.array(one) for one in [*names, ""][:3])
    if values is None or scale is None:
        return None
    along = [-1 if place == axis % values.ndim else 1 for place in range(values.ndim)]
    scale, zero = (np.reshape(0 if one is None else one, along).astype(np.float32) for one in (scale, zero))
    return (values.astype(np.float32) - zero) * scale, scale
