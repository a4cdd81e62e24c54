"""Changes an ONNX model, so that ONNX Runtime computes it in a known arithmetic on every processor."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from .onnx import DEQUANTIZE, PRODUCTS, QUANTIZE, IndexedModel, Slot, graphs_in, input_at

_HARMLESS = 64  # two products of 255 and such a weight fit in 16 bits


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


def can_saturate(file: IndexedModel) -> bool:
    """Return whether the model has signed weights that are large enough. Those that it computes count as large."""
    for node in file.nodes:
        names = {node.input[slot.values] for slot in _signed_slots(file, node, passing=set())}
        for name in names & file.constants:
            values = file.array(name)
            if values is None or (values.ndim > 1 and ((values < -_HARMLESS) | (values > _HARMLESS)).any()):
                return True
    return False


def make_unsigned(file: IndexedModel) -> bool:
    """Change `file.model` so that it multiplies no uint8 by an int8. Return whether anything changed.

    On x86 processors without VNNI, ONNX Runtime adds pairs of uint8-by-int8 products in 16 bits, which can saturate.
    Its uint8-by-uint8 products are exact, and adding 128 to a tensor and to its zero point changes no real value. Its
    own setting for that, ``session.x64quantprecision``, fails to load a file in which two operators share a tensor.

    The file's tensors stay as they are. New operators shift them, and ONNX Runtime folds those when it loads the model.
    """
    passing = _only_dequantized(file)
    # Every type is read before any is changed.
    bodies = file.graphs[::-1]
    plans = [[(node, _signed_slots(file, node, passing)) for node in body.node] for body in bodies]
    for body, plan in zip(bodies, plans, strict=True):
        position = 0
        for node, slots in plan:
            for slot in slots:
                for new in _shift(node, slot, stored=node.op_type != QUANTIZE and node.input[0] not in passing):
                    body.node.insert(position, new)
                    position += 1
            position += 1
        for value in body.value_info:
            if value.name in passing:
                value.type.tensor_type.elem_type = TensorProto.UINT8
    return any(slots for plan in plans for _, slots in plan)


def _only_dequantized(file: IndexedModel) -> set[str]:
    """Return the int8 results of QuantizeLinear that nothing but DequantizeLinear reads, so that their type is free."""
    outputs = {value.name for body in file.graphs for value in body.output}
    made = {node.output[0] for node in file.nodes if node.op_type == QUANTIZE} - outputs
    signed = {name for name in made if file.type_of(name) == TensorProto.INT8}
    return {name for name in signed if all(node.op_type == DEQUANTIZE for node in file.readers(name))}


def _signed_slots(file: IndexedModel, node: Any, passing: set[str]) -> list[Slot]:
    """Return the places of the int8 tensors that this node should take as uint8."""
    cast = Slot(values=0, scale=1, zero=2)
    if node.op_type == QUANTIZE:
        return [cast] if node.output[0] in passing else []
    if node.op_type == DEQUANTIZE:
        name = node.input[0]
        is_weight = name in file.constants and file.type_of(name) == TensorProto.INT8
        return [cast] if is_weight or name in passing else []
    # Products of two int8 tensors are exact already, and there are no kernels for int8 by uint8.
    if node.op_type not in PRODUCTS or file.type_of(node.input[0]) == TensorProto.INT8:
        return []
    return [slot for slot in PRODUCTS[node.op_type] if file.type_of(node.input[slot.values]) == TensorProto.INT8]


def _shift(node: Any, slot: Slot, stored: bool) -> list[Any]:
    """Give the node an unsigned zero point, and unsigned values if they are `stored`. Return the new nodes."""
    assert slot.zero is not None
    prefix = f"{node.output[0]}#unsigned{slot.values}"
    nodes = []
    if stored:
        nodes += _plus_128(node.input[slot.values], f"{prefix}.values")
        node.input[slot.values] = f"{prefix}.values"
    middle = numpy_helper.from_array(np.array([128], np.uint8))
    zero = input_at(node, slot.zero)
    if zero:
        nodes += _plus_128(zero, f"{prefix}.zero")
    elif scale := input_at(node, slot.scale):
        nodes.append(helper.make_node("Shape", [scale], [f"{prefix}.shape"]))
        nodes.append(helper.make_node("ConstantOfShape", [f"{prefix}.shape"], [f"{prefix}.zero"], value=middle))
    else:
        nodes.append(helper.make_node("Constant", [], [f"{prefix}.zero"], value=middle))
    node.input.extend([""] * (slot.zero + 1 - len(node.input)))
    node.input[slot.zero] = f"{prefix}.zero"
    for attribute in node.attribute:
        if attribute.name == "output_dtype" and attribute.i == TensorProto.INT8:
            attribute.i = TensorProto.UINT8
    return nodes


def _plus_128(signed: str, unsigned: str) -> list[Any]:
    return [
        helper.make_node("Constant", [], [f"{unsigned}.128"], value=numpy_helper.from_array(np.array(128, np.int32))),
        helper.make_node("Cast", [signed], [f"{unsigned}.wide"], to=TensorProto.INT32),
        helper.make_node("Add", [f"{unsigned}.wide", f"{unsigned}.128"], [f"{unsigned}.sum"]),
        helper.make_node("Cast", [f"{unsigned}.sum"], [unsigned], to=TensorProto.UINT8),
    ]
