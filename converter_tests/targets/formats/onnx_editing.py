"""Changes an ONNX model, so that ONNX Runtime computes it in a known arithmetic."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def graphs_in(graph: Any) -> Iterator[Any]:
    """The bodies of its loops and branches, and then the graph itself."""
    for node in graph.node:
        for attribute in node.attribute:
            for body in (*attribute.graphs, *([attribute.g] if attribute.HasField("g") else [])):
                yield from graphs_in(body)
    yield graph


def round_every_result(model: Any) -> Any:
    """Make the CPU provider hold each float16 tensor in float16. It must then run without optimisations.

    It computes most such operators in float32, and hands their results on unrounded, which hides an overflow. It does
    run Identity in float16, unless that stands alone between two of the others. So every result goes through two.
    """
    for graph in graphs_in(model.graph):
        nodes = []
        for node in graph.node:
            nodes.append(node)
            for position, name in enumerate(node.output):
                if name:
                    node.output[position] = f"{name}#unrounded"
                    nodes.append(helper.make_node("Identity", [f"{name}#unrounded"], [f"{name}#rounded"]))
                    nodes.append(helper.make_node("Identity", [f"{name}#rounded"], [name]))
        count = len(graph.node)
        graph.node.extend(nodes)
        del graph.node[:count]
    return model


def in_float32(model: Any) -> Any:
    """Turn every float16 into a float32. The weights must be loaded."""
    for graph in graphs_in(model.graph):
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        for tensor in (*graph.initializer, *(attribute.t for attribute in attributes if attribute.HasField("t"))):
            if tensor.data_type == TensorProto.FLOAT16:
                tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
        for attribute in attributes:
            if attribute.name in ("to", "dtype") and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.FLOAT
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
    return model
