"""Google's ai-edge-quantizer: from a float ``.tflite`` file to a quantized one."""

import functools
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_quantizer import algorithm_manager, calibrator, qtyping, quantizer, recipe, recipe_manager
from ai_edge_quantizer.utils import qsv_utils

from ...core.artifact import Artifact, Precision
from ...core.errors import UsageError, describe
from ..formats.tflite import (
    WEIGHTED,
    Flatbuffer,
    dtype_of,
    name_of,
    read_flatbuffer,
    serialise,
    shape_of,
    with_uint8_io,
)
from ..formats.tflite_graph import read_graph
from ..interface import Model, NewWeights, Options, Tuning, Workspace
from ..layer_names import kept_in_float, layers_of
from ..wiring import to_file

Statistics = dict[str, Any]  # what the quantizer has observed of one tensor

HAS_INT16 = True
_LARGEST_BIAS = 2**28  # in steps. The rest of an int32 is room for the products that are added to it


def quantize(artifact: Artifact, model: Model, options: Options, workspace: Workspace) -> Artifact:
    tuning = workspace.tuning
    file = _with_flat_biases(_with_weights(read_flatbuffer(artifact.path), tuning.weights)) if tuning else None
    tool = quantizer.Quantizer(bytearray(_without_unread(file)) if file else str(artifact.path))
    _load_recipe(tool, options)
    kept = tuning.in_float if tuning else _names_to_keep(artifact, model, options)
    widened = tuning.in_int16 if tuning else ()
    ranges = None
    if tool.need_calibration:
        ranges = _tuned(file, tuning) if file and tuning else _calibrate(tool, artifact, model, options, workspace)
    every = qtyping.TFLOperationName.ALL_SUPPORTED
    if widened:
        tool.add_static_config(_scope(widened), every, activation_num_bits=16, weight_num_bits=8)
    if kept:
        tool.update_quantization_recipe(_scope(kept), every, algorithm_key="no_quantize")
    for end in (qtyping.TFLOperationName.INPUT, qtyping.TFLOperationName.OUTPUT) if tuning and ranges else ():
        # The rules above would also change the type of an input or an output that has such an operator's name.
        if options["io"] == "float":
            tool.update_quantization_recipe("^", end, algorithm_key="no_quantize")
        else:
            tool.add_static_config("^", end, activation_num_bits=8, weight_num_bits=8)
    if workspace.writes_recipe:
        (workspace.folder / "recipe.json").write_text(json.dumps(tool.get_quantization_recipe(), indent=1))
    path = workspace.folder / "model.tflite"
    tool.quantize(ranges).export_model(str(path), overwrite=True)
    if widened:
        path.write_bytes(_with_int32_biases(read_flatbuffer(path)))
    if options["io"] == "uint8":
        path.write_bytes(with_uint8_io(read_flatbuffer(path)))
    return replace(artifact, path=path, precision=Precision(options["precision"]), unquantized=artifact)


def write_tuned(artifact: Artifact, weights: Mapping[str, NewWeights], path: Path) -> None:
    path.write_bytes(_without_unread(_with_weights(read_flatbuffer(artifact.path), weights)))


def _names_to_keep(artifact: Artifact, model: Model, options: Options) -> list[str]:
    """Return the operators that `keep_float` means, each by the name of its first result."""
    if not options["keep_float"]:
        return []
    graph = read_graph(artifact.path)
    operators = [operator for operator in graph.operators if operator.outputs]
    kept = kept_in_float(options["keep_float"], layers_of(model.module, model.example, operators))
    return [graph.tensors[operator.outputs[0]].name for operator in itertools.compress(operators, kept)]


def _scope(names: Collection[str]) -> str:
    """The quantizer knows an operator by the names of its results, with a semicolon after each."""
    return f"^(?:{'|'.join(map(re.escape, names))});?$"


def _with_weights(file: Flatbuffer, weights: Mapping[str, NewWeights]) -> Flatbuffer:
    tensors = file.main.tensors
    readers = Counter(index for op in file.main.operators for index in op.inputs)
    for op in file.main.operators:
        new = weights.get(name_of(tensors[op.outputs[0]])) if file.op_name(op) in WEIGHTED else None
        if new is None:
            continue
        _, at_weights, at_bias = WEIGHTED[file.op_name(op)]
        op.inputs = [*op.inputs, -1][: max(len(op.inputs), at_bias + 1)]
        stored = tensors[op.inputs[at_weights]]
        old = np.zeros(1, np.float32).data if op.inputs[at_bias] < 0 else file.data(tensors[op.inputs[at_bias]])
        if readers[op.inputs[at_weights]] > 1 or file.data(stored) is None or old is None:
            continue
        stored.buffer = _new_buffer(file, new.values.astype(np.float32))
        # Layers may share a bias, as they do one of zeros, so each gets a new one.
        bias = np.frombuffer(old, np.float32) + new.correction.astype(np.float32)
        op.inputs[at_bias] = len(tensors)
        name = stored.name + b"_bias"
        tensors.append(schema.TensorT(list(bias.shape), schema.TensorType.FLOAT32, _new_buffer(file, bias), name))
    return file


def _with_flat_biases(file: Flatbuffer) -> Flatbuffer:
    """The converter may leave axes of size 1 on a bias, which the quantizer then broadcasts against its scales."""
    for _, (_, _, bias) in _with_biases(file):
        bias.shape = [math.prod(shape_of(bias))]
    return file


def _without_unread(file: Flatbuffer) -> bytes:
    """Return the file with nothing in the buffers that others have replaced."""
    read = {entry.buffer for entry in file.model.metadata or ()}
    for subgraph in file.model.subgraphs:
        indices = {*subgraph.outputs, *(index for op in subgraph.operators or () for index in op.inputs)}
        read.update(subgraph.tensors[index].buffer for index in indices if index >= 0)
    for number in set(range(len(file.model.buffers))) - read:
        file.model.buffers[number] = schema.BufferT()
    return serialise(file.model)


def _new_buffer(file: Flatbuffer, values: np.ndarray) -> int:
    file.model.buffers.append(schema.BufferT(np.ascontiguousarray(values).reshape(-1).view(np.uint8)))
    return len(file.model.buffers) - 1


def _tuned(file: Flatbuffer, tuning: Tuning) -> dict[str, Statistics]:
    """Return the chosen ranges, and wider ones for the weights whose bias would overflow.

    A bias is stored in steps of the input's scale times the weights', so a channel with tiny weights cannot hold it.
    """
    ranges = {}
    for tensor in file.main.tensors:
        if name_of(tensor) in tuning.ranges:
            low, high = (
                np.full([1] * len(shape_of(tensor)), end, np.float32) for end in tuning.ranges[name_of(tensor)]
            )
            ranges[name_of(tensor)] = {"min": low, "max": high}
    for op, (activation, weights, bias) in _with_biases(file):
        if name_of(activation) not in tuning.ranges or dtype_of(weights) != "float32" or file.data(weights) is None:
            continue
        lowest, highest = tuning.ranges[name_of(activation)]
        is_wide = name_of(file.main.tensors[op.outputs[0]]) in tuning.in_int16
        step = max(highest - lowest, 1e-9) / (2**16 if is_wide else 2**8)
        values = np.frombuffer(file.data(weights), np.float32).reshape(shape_of(weights))
        axis = values.ndim - 1 if file.op_name(op) == "DEPTHWISE_CONV_2D" else 0
        widest = np.abs(values).max(tuple(set(range(values.ndim)) - {axis}), keepdims=True)
        needed = 127 * np.abs(np.frombuffer(file.data(bias), np.float32)) / (step * _LARGEST_BIAS)
        if needed.size == widest.size:
            # Weights that were rounded already are rounded again, which stays within a step if that is twice as wide.
            needed = needed.reshape(widest.shape)
            bound = np.where(needed > widest, np.maximum(needed, 2 * widest), widest)
            bound = np.maximum(bound, ranges.get(name_of(weights), {}).get("max", 0))
            ranges[name_of(weights)] = {"min": -bound, "max": bound}
    return ranges


def _with_biases(file: Flatbuffer) -> Iterator[tuple[Any, list[Any]]]:
    """Yield each operator that has a stored bias, with its activation, its weights and that bias."""
    for op in file.main.operators:
        positions = WEIGHTED.get(file.op_name(op))
        if positions and len(op.inputs) > positions[2] and op.inputs[positions[2]] >= 0:
            tensors = [file.main.tensors[op.inputs[position]] for position in positions]
            if file.data(tensors[2]) is not None:
                yield op, tensors


def _with_int32_biases(file: Flatbuffer) -> bytes:
    """The quantizer stores an int16 layer's int32 bias as int64, for which TFLite has only a slow kernel."""
    for op, (_, _, bias) in _with_biases(file):
        if dtype_of(bias) == "int64" and file.op_name(op) in ("CONV_2D", "FULLY_CONNECTED"):
            bias.buffer = _new_buffer(file, np.frombuffer(bytes(file.data(bias)), np.int64).astype(np.int32))
            bias.type = op.builtinOptions.quantizedBiasType = schema.TensorType.INT32
    return _without_unread(file)


def _calibrate(tool: Any, artifact: Artifact, model: Model, options: Options, workspace: Workspace) -> Any:
    if not model.calibration:
        raise UsageError("the recipe quantizes activations: give it with precision=int8")
    rules = recipe_manager.RecipeManager()
    rules.load_quantization_recipe(tool.get_quantization_recipe())
    update = _mean_range if options["calibrator"] == "average" else qsv_utils.min_max_update
    observer = calibrator.Calibrator(
        str(artifact.path), num_threads=workspace.threads, qsv_update_func=functools.partial(_merge, update)
    )
    graph = read_graph(artifact.path)
    types = {name: graph.tensors[key].dtype for name, key in graph.inputs.items()}  # the converter narrows int64
    for call in model.calibration:  # one by one, since it would hold them all at once to count them
        feed = {
            port.name_in_file: to_file(x.numpy(), port.layout).astype(types[port.name_in_file])
            for port, x in zip(artifact.inputs, call, strict=True)
            if port.name_in_file in types
        }
        observer.calibrate({"serving_default": [feed]}, rules)
    return observer.get_model_qsvs()


def _merge(
    update_range: Callable[[Statistics, Statistics], Statistics], old: Statistics, new: Statistics
) -> Statistics:
    """Add one input's statistics to those so far. Two algorithms that a recipe can choose keep more than a range."""
    if not old:
        return new
    others: Statistics = {}
    if "hessian" in new:
        others = qsv_utils.gptq_and_moving_average_update(old, new)
    elif "mu2" in new:
        others = qsv_utils.oscar_and_moving_average_update(old, new)
    return {**others, **update_range(old, new)}


def _mean_range(old: Statistics, new: Statistics) -> Statistics:
    """Return the mean of each input's own range. The ends are sorted first, so that even its rounding has no order."""
    merged: Statistics = {}
    for end in ("min", "max"):
        seen = [*old.get(f"every {end}", [old[end]]), new[end]]
        merged[f"every {end}"] = seen
        merged[end] = np.sort(seen, axis=0).mean(axis=0, dtype=np.float64).astype(np.asarray(new[end]).dtype)
    return merged


def _load_recipe(tool: Any, options: Options) -> None:
    operators = qtyping.TFLOperationName
    algorithms = algorithm_manager.AlgorithmName
    if options["recipe"]:
        rules = options["files"]["recipe"]
        try:
            if not isinstance(rules, list) or not rules:
                raise ValueError("expected a list of rules")
            tool.load_quantization_recipe(rules)
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{options['recipe']} is not an ai-edge-quantizer recipe: {describe(error)}") from None
    elif options["precision"] == Precision.FP16:
        config = qtyping.OpQuantizationConfig(
            weight_tensor_config=qtyping.TensorQuantizationConfig(num_bits=16, dtype=qtyping.TensorDataType.FLOAT),
            compute_precision=qtyping.ComputePrecision.FLOAT,
            explicit_dequantize=True,
        )
        tool.update_quantization_recipe(".*", operators.ALL_SUPPORTED, config, algorithms.FLOAT_CASTING)
    elif options["precision"] == Precision.INT8_DYNAMIC:
        tool.load_quantization_recipe(recipe.dynamic_wi8_afp32())
    else:
        tool.load_quantization_recipe(recipe.static_wi8_ai8())
        if options["io"] == "float":
            for end in (operators.INPUT, operators.OUTPUT):
                tool.update_quantization_recipe(".*", end, algorithm_key=algorithms.NO_QUANTIZE)
