"""Shows what each operator of an ``.onnx`` file computes."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ...core.artifact import Artifact, Precision
from ...core.trace import Grid, LayerPair, Operator, OperatorRole, Trace, TraceRequest
from ..formats.onnx import IndexedModel
from ..formats.onnx_editing import in_float32, make_unsigned, round_every_result
from ..formats.onnx_graph import read_graph
from ..graph import Graph
from ..interface import Options
from .onnx_runtime import make_session


def _session(model: Any, names: Sequence[str], path: Path, threads: int) -> Any:
    """One that returns these tensors, and fuses no operators."""
    del model.graph.output[:]
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    return make_session(model.SerializeToString(), path, ["CPUExecutionProvider"], "off", threads)


def _editable(path: Path, names: Sequence[str], widened: bool) -> Any:
    """Return a copy of the model that is exact on every processor, and in which the named tensors keep their type."""
    copy = IndexedModel(path)
    if widened:
        onnx.load_external_data_for_model(copy.model, str(path.parent))
        return in_float32(copy.model)
    copy.model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    make_unsigned(copy)
    return copy.model


def traces(graph: Graph, artifact: Artifact, options: Options, request: TraceRequest) -> Iterator[Trace]:
    """A tensor counts as one in its float and its quantized forms, and has the values that its integers stand for."""
    computed = [operator for operator in graph.operators if not graph.constants.issuperset(operator.outputs)]
    names = [str(key) for one in computed for key in one.outputs if key in request.only or not request.only]
    widened = artifact.precision is Precision.FP16 and not request.narrow
    model = _editable(artifact.path, names, widened)
    session = _session(round_every_result(model) if request.narrow else model, names, artifact.path, request.threads)
    del model
    integers: dict[Hashable, Grid] = {
        name: grid for name in (*graph.inputs, *names) if (grid := graph.tensors[name].grid)
    }
    same: dict[Hashable, Hashable] = {}
    for cast in (operator for operator in computed if operator.role is OperatorRole.QUANTIZE):
        if cast.inputs[0] in integers or cast.outputs[0] in integers:
            same[cast.outputs[0]] = same.get(cast.inputs[0], cast.inputs[0])
    grids = {same.get(name, name): grid for name, grid in integers.items()}
    grids |= {after: grids[before] for after, before in same.items()}
    operators = [
        replace(operator, inputs=tuple(same.get(key, key) for key in operator.inputs))
        for operator in computed
        if operator.outputs[0] not in same
    ]
    outputs = {same.get(name, name) for name in graph.outputs}
    reduced = graph.reduced_tensors()
    for feed in request.feeds:
        given = {
            name: one.astype(np.float32) if widened and one.dtype == np.float16 else one for name, one in feed.items()
        }
        results = (*given.items(), *zip(names, session.run(None, given), strict=True))
        values: dict[Hashable, np.ndarray] = {name: one for name, one in results if isinstance(one, np.ndarray)}
        for key in integers.keys() & values.keys():
            steps = values[key].astype(np.float32) - np.iinfo(values[key].dtype).min
            values[key] = integers[key].low + integers[key].step * steps
        values.update({before: values[after] for after, before in same.items() if after in values})
        yield Trace(operators, values, graph.constants, grids, outputs, reduced)


def layer_pairs(quantized: Graph, artifact: Artifact, options: Options, request: TraceRequest) -> Iterator[LayerPair]:
    """The float file is cut at each tensor that the quantized one has too, and fed that one's values there."""
    assert artifact.unquantized
    floats = read_graph(artifact.unquantized.path)
    session = None
    cuts = dict[str, Operator]()
    for feed, seen in zip(request.feeds, traces(quantized, artifact, options, request), strict=True):
        if session is None:
            shared = {name for name, array in seen.values.items() if array.dtype.kind == "f"}
            cuts = _cut(floats, shared, {str(name) for name in feed if name in shared})
            if not cuts:
                return
            session = _session(floats.native.model, list(cuts), artifact.unquantized.path, request.threads)
        given = {one.name: seen.values.get(one.name.removesuffix("#fed")) for one in session.get_inputs()}
        given = {name: np.asarray(array, np.float32) for name, array in given.items() if name.endswith("#fed")}
        for (name, operator), expected in zip(cuts.items(), session.run(None, {**feed, **given}), strict=True):
            yield LayerPair(operator, expected, seen.values[name].astype(np.float32), seen.grids.get(name))


def _cut(floats: Graph, shared: set[Hashable], inputs: set[str]) -> dict[str, Operator]:
    """Make the readers of shared tensors read new inputs. Returns the layer that ends in each of those tensors."""
    graph = floats.native.model.graph
    cuts = {}
    types = {one.name: one.type.tensor_type.elem_type for one in (*graph.input, *graph.value_info, *graph.output)}
    single = {name for name in shared if types.get(name, onnx.TensorProto.FLOAT) == onnx.TensorProto.FLOAT}
    makers = {key: operator for operator in floats.operators for key in operator.outputs}
    for operator in floats.operators:
        if operator.outputs[0] in single and operator.outputs[0] not in floats.constants:
            # A quantizer drops a ReLU whose range does its work, and the layer is the operator before that.
            is_fused = operator.op in ("Relu", "Clip") and operator.inputs[0] not in shared
            cuts[str(operator.outputs[0])] = makers.get(operator.inputs[0], operator) if is_fused else operator
    fed = cuts.keys() | (inputs & single)
    for node in graph.node:
        node.input[:] = [f"{name}#fed" if name in fed else name for name in node.input]
    graph.input.extend(helper.make_tensor_value_info(f"{name}#fed", onnx.TensorProto.FLOAT, None) for name in fed)
    return cuts
