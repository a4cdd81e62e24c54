"""Plants faults in real ``.tflite`` files, for the fault benchmarks and their small versions in the tests.

A fault is a function of a file and an operator. It returns False, changing nothing, where it does not apply.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from converter_tests.targets.formats.tflite import (
    WEIGHTED,
    Flatbuffer,
    dtype_of,
    is_quantized,
    read_flatbuffer,
    serialise,
)

Fault = Callable[[Flatbuffer, Any], bool]
_NONE, _RELU, _RELU6 = (getattr(schema.ActivationFunctionType, name) for name in ("NONE", "RELU", "RELU6"))


def _constant(file: Flatbuffer, index: int) -> np.ndarray | None:
    tensor = file.main.tensors[index]
    if index < 0 or file.data(tensor) is None:
        return None
    return np.frombuffer(bytes(file.data(tensor)), dtype_of(tensor)).reshape(tensor.shape).copy()


def _add_tensor(file: Flatbuffer, like: Any, values: np.ndarray | None = None) -> int:
    """Converters share equal constants, so a changed one must be a new one."""
    tensor, buffer = copy.copy(like), schema.BufferT()
    tensor.quantization, tensor.buffer = copy.deepcopy(like.quantization), len(file.model.buffers)
    if values is not None:
        buffer.data, tensor.shape = np.frombuffer(values.tobytes(), np.uint8), list(values.shape)
    file.model.buffers.append(buffer)
    file.main.tensors.append(tensor)
    return len(file.main.tensors) - 1


def _replace(file: Flatbuffer, op: Any, position: int, values: np.ndarray) -> Any:
    op.inputs = list(op.inputs)
    op.inputs[position] = _add_tensor(file, file.main.tensors[op.inputs[position]], values)
    return file.main.tensors[op.inputs[position]]


def _become(file: Flatbuffer, op: Any, name: str) -> None:
    code = schema.OperatorCodeT()
    code.builtinCode = getattr(schema.BuiltinOperator, name)
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    op.opcodeIndex = len(file.model.operatorCodes)
    file.model.operatorCodes.append(code)


def _operand(file: Flatbuffer, op: Any, role: int) -> tuple[int, np.ndarray | None]:
    """The position and values of an operator's weights (role 1) or bias (role 2)."""
    position = WEIGHTED.get(file.op_name(op), (0, 99, 99))[role]
    return position, _constant(file, op.inputs[position]) if position < len(op.inputs) else None


def negate_filter(file: Flatbuffer, op: Any) -> bool:
    position, weights = _operand(file, op, 1)
    if weights is None:
        return False
    filters = np.moveaxis(weights, -1 if file.op_name(op) == "DEPTHWISE_CONV_2D" else 0, 0)
    filters[len(filters) // 3] *= -1
    _replace(file, op, position, weights)
    return True


def drop_bias(file: Flatbuffer, op: Any) -> bool:
    position, bias = _operand(file, op, 2)
    if bias is not None:
        _replace(file, op, position, np.zeros_like(bias))
    return bias is not None


def drop_activation(file: Flatbuffer, op: Any) -> bool:
    if getattr(op.builtinOptions, "fusedActivationFunction", _NONE) == _NONE:
        return False
    op.builtinOptions.fusedActivationFunction = _NONE
    return True


def swap_activation(file: Flatbuffer, op: Any) -> bool:
    """ReLU for ReLU6 and back, tanh for sigmoid, ReLU for hard swish, and the other form of GELU."""
    name, fused = file.op_name(op), getattr(op.builtinOptions, "fusedActivationFunction", _NONE)
    if fused in (_RELU, _RELU6):
        op.builtinOptions.fusedActivationFunction = _RELU + _RELU6 - fused
    elif name == "GELU":
        op.builtinOptions.approximate = not op.builtinOptions.approximate
    elif name in ("HARD_SWISH", "LOGISTIC"):
        _become(file, op, "RELU" if name == "HARD_SWISH" else "TANH")
        op.builtinOptionsType, op.builtinOptions = 0, None
    else:
        return False
    return True


def shift_padding(file: Flatbuffer, op: Any) -> bool:
    """One row of padding moves from the top to the bottom, as when SAME stands in for PyTorch's padding."""
    widths = _constant(file, op.inputs[1]) if file.op_name(op) in ("PAD", "PADV2") else None
    if widths is None or not widths[:, 0].any():
        return False
    widths[np.flatnonzero(widths[:, 0])[0]] += np.array([-1, 1], widths.dtype)
    _replace(file, op, 1, widths)
    return True


def change_pooling(file: Flatbuffer, op: Any) -> bool:
    swaps = {
        "MAX_POOL_2D": "AVERAGE_POOL_2D",
        "AVERAGE_POOL_2D": "MAX_POOL_2D",
        "MEAN": "REDUCE_MAX",
        "SUM": "REDUCE_MAX",
    }
    if other := swaps.get(file.op_name(op)):
        _become(file, op, other)
    return bool(other)


def swap_outputs(file: Flatbuffer, op: Any) -> bool:
    """The output that `op` makes trades places with a later one of the same shape."""
    ends = file.model.signatureDefs[0].outputs
    made = next((end for end in ends if end.tensorIndex in op.outputs), None)
    shapes = {end.name: tuple(file.main.tensors[end.tensorIndex].shape) for end in ends}
    for end in ends:
        if made and end.name > made.name and shapes[end.name] == shapes[made.name]:
            made.tensorIndex, end.tensorIndex = end.tensorIndex, made.tensorIndex
            return True
    return False


def zero_output(file: Flatbuffer, op: Any) -> bool:
    end = int(op.outputs[0])
    if end not in file.main.outputs or dtype_of(file.main.tensors[end]) != "float32":
        return False
    product, tensor = schema.OperatorT(), file.main.tensors[end]
    op.outputs = [_add_tensor(file, tensor), *op.outputs[1:]]
    product.inputs, product.outputs = [op.outputs[0], _add_tensor(file, tensor, np.zeros(1, np.float32))], [end]
    product.builtinOptionsType, product.builtinOptions = schema.BuiltinOptions.MulOptions, schema.MulOptionsT()
    _become(file, product, "MUL")
    file.main.operators.insert(file.main.operators.index(op) + 1, product)
    return True


FLOAT_FAULTS: dict[str, Fault] = {
    "negated filter": negate_filter,
    "dropped bias": drop_bias,
    "dropped activation": drop_activation,
    "swapped activation": swap_activation,
    "changed padding": shift_padding,
    "changed pooling": change_pooling,
    "swapped outputs": swap_outputs,
    "all-zero output": zero_output,
}


def weight_scales(change: Callable[[np.ndarray], np.ndarray]) -> Fault:
    """The bias's scales change with the weights', so that the file stays consistent and only running it tells."""

    def fault(file: Flatbuffer, op: Any) -> bool:
        if file.op_name(op) == "DEQUANTIZE":  # float16 weights have no scale but their values
            values = _constant(file, op.inputs[0])
            if values is None or values.dtype != np.float16 or values.ndim < 2:
                return False
            _replace(file, op, 0, change(values.astype(np.float32)).astype(np.float16))
            return True
        position, weights = _operand(file, op, 1)
        if weights is None or not is_quantized(file.main.tensors[op.inputs[position]]):
            return False
        parameters = _replace(file, op, position, weights).quantization
        old = np.asarray(parameters.scale, np.float32)
        parameters.scale = change(old).astype(np.float32)
        position, bias = _operand(file, op, 2)
        if bias is not None and is_quantized(file.main.tensors[op.inputs[position]]):
            of_bias = _replace(file, op, position, bias).quantization
            of_bias.scale = (of_bias.scale * (parameters.scale / old)).astype(np.float32)
        return True

    return fault


def activation_parameters(factor: float = 1, shift: int = 0) -> Fault:
    """The scale or zero point of a weighted operator's input changes, and nothing else does."""

    def fault(file: Flatbuffer, op: Any) -> bool:
        if file.op_name(op) not in WEIGHTED:
            return False
        tensor = file.main.tensors[op.inputs[WEIGHTED[file.op_name(op)][0]]]
        if not is_quantized(tensor):
            return False
        zero = int(tensor.quantization.zeroPoint[0])
        tensor.quantization.scale = np.asarray(tensor.quantization.scale, np.float32) * np.float32(factor)
        tensor.quantization.zeroPoint = np.array([zero + shift if zero + shift < 128 else zero - shift], np.int64)
        return True

    return fault


def sites(path: Path, fault: Fault) -> list[tuple[str, int]]:
    """Where a fault applies: an operator's name, and which of that name it is."""
    file, seen, found = read_flatbuffer(path), [], []
    for op in list(file.main.operators):
        seen.append(file.op_name(op))
        if fault(file, op):
            found.append((seen[-1], seen.count(seen[-1]) - 1))
    return found


def plant(source: Path, fault: Fault, site: tuple[str, int], destination: Path) -> Path:
    """Where the site does not exist in this file, or the fault does not apply there, the copy is sound."""
    file = read_flatbuffer(source)
    for op in [op for op in file.main.operators if file.op_name(op) == site[0]][site[1] :][:1]:
        fault(file, op)
    destination.write_bytes(serialise(file.model))
    return destination
