"""The noise that each layer of a quantized file adds by itself.

The float file is cut at every edge, and each of its operators is fed what its quantized twin was fed. Noise from
earlier layers is then on both sides, and what remains is the layer's own.
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...compare.metrics import decibels
from ...core.artifact import Artifact
from ...core.result import LayerNoise
from ..interface import Options
from ..runtimes.tflite import TFLiteFile, make_interpreter
from ..wiring import connect
from .tflite import WEIGHTED, Graph, is_quantized, layer_name, read_graph, serialise


def _twins(floats: Graph, quantized: Graph) -> list[tuple[Any, Any]]:
    """Operators of one kind whose first outputs have one name. Both quantizers keep the names."""

    def key(graph: Graph, op: Any) -> tuple[Any, ...]:
        output = graph.main.tensors[op.outputs[0]]
        return graph.op_name(op), output.name, len(op.inputs), tuple(() if output.shape is None else output.shape)

    by_key = {key(quantized, op): op for op in quantized.main.operators if len(op.outputs)}
    return [
        (op, by_key[key(floats, op)])
        for op in floats.main.operators
        if len(op.outputs)
        and key(floats, op) in by_key
        and floats.type_name(floats.main.tensors[op.outputs[0]]) == "FLOAT32"
    ]


def wrong_weights(quantized: Graph, artifact: Artifact) -> list[str]:
    """The layers whose int8 weights are not the float ones rounded, which leaves each within half a step."""
    assert artifact.unquantized
    floats, found = read_graph(artifact.unquantized.path), []
    for float_op, quantized_op in _twins(floats, quantized):
        if floats.op_name(float_op) not in WEIGHTED:
            continue
        position = WEIGHTED[floats.op_name(float_op)][1]
        real, stored = (
            floats.main.tensors[float_op.inputs[position]],
            quantized.main.tensors[quantized_op.inputs[position]],
        )
        if floats.data(real) is None or quantized.type_name(stored) != "INT8" or list(real.shape) != list(stored.shape):
            continue
        parameters = stored.quantization
        along = [-1 if axis == parameters.quantizedDimension else 1 for axis in range(len(real.shape))]
        scale, zero = (np.reshape(values, along) for values in (parameters.scale, parameters.zeroPoint))
        wanted = np.frombuffer(bytes(floats.data(real)), np.float32).reshape(real.shape)
        got = np.frombuffer(bytes(quantized.data(stored)), np.int8).reshape(real.shape)
        steps = float(np.abs(wanted / np.maximum(scale, 1e-30) + zero.astype(np.float32) - got).max())
        if steps > 1:
            name = layer_name(floats.main.tensors[float_op.outputs[0]], real)
            found.append(
                f"layer {name} ({floats.op_name(float_op)}) has weights {steps:.3g} steps from the float file's"
            )
    return found


def _cut(floats: Graph, quantized: Graph, twins: Sequence[tuple[Any, Any]]) -> dict[int, int]:
    """Make each twin's activations inputs of the graph. Returns, for each input, the quantized tensor that feeds it."""
    main = floats.main
    feeds = dict(zip(map(int, main.inputs), map(int, quantized.main.inputs), strict=True))
    for float_op, quantized_op in twins:
        float_op.inputs = list(float_op.inputs)
        for position, index in enumerate(float_op.inputs):
            tensor = main.tensors[index]
            activation = index >= 0 and floats.data(tensor) is None and not tensor.isVariable
            if activation and floats.type_name(tensor) == "FLOAT32":
                float_op.inputs[position] = len(main.tensors)
                feeds[len(main.tensors)] = int(quantized_op.inputs[position])
                main.tensors.append(copy.copy(tensor))
    main.inputs, main.outputs = list(feeds), [int(float_op.outputs[0]) for float_op, _ in twins]
    floats.model.signatureDefs = []
    return feeds


def _constants(graph: Graph, op: Any) -> list[Any]:
    tensors = (graph.main.tensors[index] for index in op.inputs if index >= 0)
    return [tensor for tensor in tensors if graph.data(tensor) is not None]


def _real(interpreter: Any, graph: Graph, index: int) -> np.ndarray:
    array, tensor = np.asarray(interpreter.get_tensor(index)), graph.main.tensors[index]
    if not is_quantized(tensor) or array.dtype.kind == "f":
        return array
    real = (array.astype(np.float32) - np.float32(tensor.quantization.zeroPoint[0])) * tensor.quantization.scale[0]
    return np.asarray(real, np.float32)


def layer_noise(
    quantized: Graph, artifact: Artifact, inputs: Sequence[Sequence[np.ndarray]], options: Options, threads: int
) -> list[LayerNoise]:
    """The layers, noisiest first. `quantized` is the artifact's graph."""
    assert artifact.unquantized
    options = {**options, "kernels": "builtin"}  # a delegate keeps its tensors to itself
    file = TFLiteFile(artifact.path, options, threads, keep_tensors=True)
    runner, floats = connect(file.opened(), artifact), read_graph(artifact.unquantized.path)
    twins = _twins(floats, quantized)
    feeds = _cut(floats, quantized, twins)
    reference = make_interpreter(serialise(floats), options, threads)
    powers = np.zeros((len(twins), 3))  # signal, all noise, arithmetic noise
    for arrays in inputs:
        runner.reset()
        runner.run(arrays)
        interpreter = file.interpreter
        for index, source in feeds.items():
            reference.set_tensor(index, _real(interpreter, quantized, source))
        reference.reset_all_variables()
        reference.invoke()
        for row, (float_op, quantized_op) in zip(powers, twins, strict=True):
            wanted = np.asarray(reference.get_tensor(int(float_op.outputs[0])))
            got = _real(interpreter, quantized, int(quantized_op.outputs[0]))
            usable = np.abs(wanted) < 1e30
            wanted, got = wanted[usable], got[usable]
            error = excess = got - wanted
            tensor = quantized.main.tensors[quantized_op.outputs[0]]
            if limits := quantized.range_of(tensor):
                excess = np.maximum(np.abs(got - wanted.clip(*limits)) - tensor.quantization.scale[0], 0)
            row += [np.square(values, dtype=np.float64).sum() for values in (wanted, error, excess)]
    layers = [
        LayerNoise(
            layer_name(floats.main.tensors[float_op.outputs[0]], *_constants(floats, float_op)),
            floats.op_name(float_op),
            round(decibels(signal, noise), 1),
            round(decibels(signal, excess), 1),
        )
        for (float_op, _), (signal, noise, excess) in zip(twins, powers, strict=True)
    ]
    return sorted(layers, key=lambda layer: layer.snr_db)
