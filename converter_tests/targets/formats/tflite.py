"""A ``.tflite`` file in its own terms: read from its flatbuffer, edited, and written back."""

import copy
from collections.abc import Iterator, Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ...core.trace import reachable

# For each operator with weights, the positions of its activation, its weights and its bias.
WEIGHTED = {
    "CONV_2D": (0, 1, 2),
    "DEPTHWISE_CONV_2D": (0, 1, 2),
    "FULLY_CONNECTED": (0, 1, 2),
    "CONV_3D": (0, 1, 2),
    "TRANSPOSE_CONV": (2, 1, 3),
}


def _names(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if name.isupper()}


_OP_NAMES = _names(schema.BuiltinOperator)
_TYPE_NAMES = _names(schema.TensorType)


def is_quantized(tensor: Any) -> bool:
    return (
        tensor.quantization is not None and tensor.quantization.scale is not None and len(tensor.quantization.scale) > 0
    )


def dtype_of(tensor: Any) -> str:
    return _TYPE_NAMES.get(tensor.type, "unknown").lower()


def name_of(tensor: Any) -> str:
    return str((tensor.name or b"").decode(errors="replace"))


def shape_of(tensor: Any) -> tuple[int, ...]:
    return () if tensor.shape is None else tuple(map(int, tensor.shape))


class Flatbuffer:
    """A file, seen from one of its signatures. By default that is the first. `main` is the signature's subgraph."""

    def __init__(self, model: Any, signature: str = "") -> None:
        self.model = model
        entries = model.signatureDefs or ()
        self.signature = next((entry for entry in entries if signature.encode() in (b"", entry.signatureKey)), None)
        self.index = self.signature.subgraphIndex if self.signature else 0
        self.main = model.subgraphs[self.index]

    def op_name(self, op: Any) -> str:
        code = self.model.operatorCodes[op.opcodeIndex]
        return _OP_NAMES.get(max(code.builtinCode, code.deprecatedBuiltinCode), "UNKNOWN")

    def data(self, tensor: Any) -> Any:
        """Return a constant's bytes, or None for an activation."""
        data = self.model.buffers[tensor.buffer].data
        return data if data is not None and len(data) else None

    def subgraphs(self) -> dict[int, Any]:
        """Return the signature's own subgraph, and those that it calls, by their numbers."""

        def called_by(index: int) -> Iterator[int]:
            for op in self.model.subgraphs[index].operators or ():
                for options in filter(None, (op.builtinOptions, op.builtinOptions2)):
                    yield from (value for key, value in vars(options).items() if key.endswith("SubgraphIndex"))

        return {index: self.model.subgraphs[index] for index in reachable([self.index], called_by)}

    def ports(self, side: str) -> dict[str, int]:
        """Return the tensors of the "inputs" or the "outputs", by name."""
        if self.signature:
            return {name_of(entry): entry.tensorIndex for entry in getattr(self.signature, side) or ()}
        return {name_of(self.main.tensors[index]): int(index) for index in getattr(self.main, side) or ()}

    def place_of(self, side: str, name: str) -> int:
        """Return the number by which the interpreter knows an input or an output, given its name in an `OpenFile`."""
        ports = self.ports(side)
        if name not in ports:  # it has no name of its own
            return int(name.rpartition("#")[2])
        return list(getattr(self.main, side)).index(ports[name])


def read_flatbuffer(path: Path, signature: str = "") -> Flatbuffer:
    from ai_edge_litert.tools import flatbuffer_utils

    model = flatbuffer_utils.read_model_from_bytearray(bytearray(path.read_bytes()))
    for buffer in model.buffers:
        # Those that lie outside the flatbuffer come as bytes, which would be written back one at a time.
        if isinstance(buffer.data, bytearray):
            buffer.data = np.frombuffer(buffer.data, np.uint8)
    return Flatbuffer(model, signature)


def serialise(model: Any) -> bytes:
    from ai_edge_litert.tools import flatbuffer_utils

    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def _code(builtin: int) -> Any:
    return schema.OperatorCodeT(deprecatedBuiltinCode=min(builtin, 127), builtinCode=builtin)


def with_uint8_io(file: Flatbuffer) -> bytes:
    """Int8 inputs and outputs become uint8 ones, through a cast that only moves the zero point. It changes `file`."""
    main = file.main
    code = len(file.model.operatorCodes)
    file.model.operatorCodes.append(_code(schema.BuiltinOperator.QUANTIZE))
    file.model.buffers.append(schema.BufferT())
    for side in ("inputs", "outputs"):
        outer = {}
        for index in dict.fromkeys(getattr(main, side)):
            if dtype_of(main.tensors[index]) != "int8" or not is_quantized(main.tensors[index]):
                continue
            end = copy.deepcopy(main.tensors[index])
            outer[index] = len(main.tensors)
            end.type = schema.TensorType.UINT8
            end.name = end.name + b"_uint8"
            end.buffer = len(file.model.buffers) - 1
            end.quantization.zeroPoint = np.add(end.quantization.zeroPoint, 128)
            main.tensors.append(end)
            if side == "inputs":
                main.operators.insert(0, schema.OperatorT(code, [outer[index]], [index]))
            else:
                main.operators.append(schema.OperatorT(code, [index], [outer[index]]))
        setattr(main, side, [outer.get(index, index) for index in getattr(main, side)])
        for entry in getattr(file.signature, side, ()):
            entry.tensorIndex = outer.get(entry.tensorIndex, entry.tensorIndex)
    return serialise(file.model)


def with_outputs(file: Flatbuffer, tensors: Sequence[int]) -> bytes:
    """The file with these tensors as its outputs, and with no other signature."""
    model = copy.copy(file.model)
    main = copy.copy(file.main)
    model.subgraphs = [main if one is file.main else one for one in model.subgraphs]
    main.outputs = list(tensors)
    if file.signature:
        model.signatureDefs = [copy.copy(file.signature)]
        model.signatureDefs[0].outputs = [schema.TensorMapT(b"%09d" % i, index) for i, index in enumerate(tensors)]
    return serialise(model)


def only_operator(file: Flatbuffer, op: Any, constants: Set[Any]) -> bytes:
    """A file of one operator, with those that make its constants."""
    ops = [op]
    makers = {index: one for one in file.main.operators for index in one.outputs if index in constants}
    for one in ops:
        ops += [makers.pop(index) for index in one.inputs if index in makers]
    used = list(dict.fromkeys(index for one in ops for index in (*one.inputs, *one.outputs) if index >= 0))
    tensors = [copy.copy(file.main.tensors[index]) for index in used]
    buffers = [schema.BufferT()]
    for tensor in tensors:
        buffers.append(file.model.buffers[tensor.buffer])
        tensor.buffer = len(buffers) - 1

    def renumbered(indices: Sequence[int]) -> list[int]:
        return [used.index(index) if index >= 0 else index for index in indices]

    ops = [copy.copy(one) for one in reversed(ops)]
    codes = []
    for one in ops:
        codes.append(file.model.operatorCodes[one.opcodeIndex])
        one.opcodeIndex = len(codes) - 1
        one.inputs = renumbered(one.inputs)
        one.outputs = renumbered(one.outputs)
    inputs = renumbered([index for index in dict.fromkeys(op.inputs) if index >= 0 and index not in constants])
    main = schema.SubGraphT(tensors, inputs, ops[-1].outputs, ops)
    return serialise(schema.ModelT(3, codes, [main], buffers=buffers))


def adder() -> bytes:
    """A file that adds two arrays of four floats."""
    tensors = [schema.TensorT([1, 4], schema.TensorType.FLOAT32, name=name) for name in (b"a", b"b", b"sum")]
    op = schema.OperatorT(0, [0, 1], [2], schema.BuiltinOptions.AddOptions, schema.AddOptionsT())
    main = schema.SubGraphT(tensors, [0, 1], [2], [op])
    return serialise(schema.ModelT(3, [_code(schema.BuiltinOperator.ADD)], [main], buffers=[schema.BufferT()]))


def only_signature(file: Flatbuffer) -> bytes:
    """The file with no operator in its other signatures."""
    model = copy.copy(file.model)
    others = {entry.subgraphIndex for entry in model.signatureDefs} - {file.index}
    model.subgraphs = [
        schema.SubGraphT([], [], [], []) if i in others else one for i, one in enumerate(model.subgraphs)
    ]
    model.signatureDefs = [file.signature]
    return serialise(model)
