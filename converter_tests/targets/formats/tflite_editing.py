"""Makes new ``.tflite`` files from the graphs of others."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from .tflite import Graph, is_quantized, serialise


def _code(builtin: int) -> Any:
    return schema.OperatorCodeT(deprecatedBuiltinCode=min(builtin, 127), builtinCode=builtin)


def with_uint8_ends(graph: Graph) -> bytes:
    """Int8 inputs and outputs become uint8 ones, through a cast that only moves the zero point. It changes `graph`."""
    main = graph.main
    code = len(graph.model.operatorCodes)
    graph.model.operatorCodes.append(_code(schema.BuiltinOperator.QUANTIZE))
    graph.model.buffers.append(schema.BufferT())
    for side in ("inputs", "outputs"):
        outer = {}
        for index in dict.fromkeys(getattr(main, side)):
            if graph.type_name(main.tensors[index]) != "INT8" or not is_quantized(main.tensors[index]):
                continue
            end = copy.deepcopy(main.tensors[index])
            outer[index] = len(main.tensors)
            end.type = schema.TensorType.UINT8
            end.name = end.name + b"_uint8"
            end.buffer = len(graph.model.buffers) - 1
            end.quantization.zeroPoint = np.add(end.quantization.zeroPoint, 128)
            main.tensors.append(end)
            if side == "inputs":
                main.operators.insert(0, schema.OperatorT(code, [outer[index]], [index]))
            else:
                main.operators.append(schema.OperatorT(code, [index], [outer[index]]))
        setattr(main, side, [outer.get(index, index) for index in getattr(main, side)])
        for entry in getattr(graph.signature, side, ()):
            entry.tensorIndex = outer.get(entry.tensorIndex, entry.tensorIndex)
    return serialise(graph)


def with_outputs(graph: Graph, tensors: Sequence[int]) -> bytes:
    """The file with these tensors as its outputs, and with no other signature."""
    model = copy.copy(graph.model)
    main = copy.copy(graph.main)
    model.subgraphs = [main if one is graph.main else one for one in model.subgraphs]
    main.outputs = list(tensors)
    if graph.signature:
        model.signatureDefs = [copy.copy(graph.signature)]
        model.signatureDefs[0].outputs = [schema.TensorMapT(b"%09d" % i, index) for i, index in enumerate(tensors)]
    return serialise(Graph(model))


def alone(graph: Graph, op: Any) -> bytes:
    """A file of one operator, with those that make its constants."""
    constants = graph.constants()
    ops = [op]
    makers = {index: one for one in graph.main.operators for index in one.outputs if index in constants}
    for one in ops:
        ops += [makers.pop(index) for index in one.inputs if index in makers]
    used = list(dict.fromkeys(index for one in ops for index in (*one.inputs, *one.outputs) if index >= 0))
    tensors = [copy.copy(graph.main.tensors[index]) for index in used]
    buffers = [schema.BufferT()]
    for tensor in tensors:
        buffers.append(graph.model.buffers[tensor.buffer])
        tensor.buffer = len(buffers) - 1

    def renumbered(indices: Sequence[int]) -> list[int]:
        return [used.index(index) if index >= 0 else index for index in indices]

    ops = [copy.copy(one) for one in reversed(ops)]
    codes = []
    for one in ops:
        codes.append(graph.model.operatorCodes[one.opcodeIndex])
        one.opcodeIndex = len(codes) - 1
        one.inputs = renumbered(one.inputs)
        one.outputs = renumbered(one.outputs)
    inputs = renumbered([index for index in dict.fromkeys(op.inputs) if index >= 0 and index not in constants])
    main = schema.SubGraphT(tensors, inputs, ops[-1].outputs, ops)
    return serialise(Graph(schema.ModelT(3, codes, [main], buffers=buffers)))


def adder() -> bytes:
    """A file that adds two arrays of four floats."""
    tensors = [schema.TensorT([1, 4], schema.TensorType.FLOAT32, name=name) for name in (b"a", b"b", b"sum")]
    op = schema.OperatorT(0, [0, 1], [2], schema.BuiltinOptions.AddOptions, schema.AddOptionsT())
    main = schema.SubGraphT(tensors, [0, 1], [2], [op])
    return serialise(Graph(schema.ModelT(3, [_code(schema.BuiltinOperator.ADD)], [main], buffers=[schema.BufferT()])))


def only_signature(graph: Graph) -> bytes:
    """The file with no operator in its other signatures."""
    model = copy.copy(graph.model)
    others = {entry.subgraphIndex for entry in model.signatureDefs} - {graph.index}
    model.subgraphs = [
        schema.SubGraphT([], [], [], []) if i in others else one for i, one in enumerate(model.subgraphs)
    ]
    model.signatureDefs = [graph.signature]
    return serialise(Graph(model))
