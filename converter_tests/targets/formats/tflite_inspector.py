"""Looks inside a ``.tflite`` file of reduced precision, as the package's docstring describes."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...core.artifact import Artifact
from ...core.trace import Trace, Twins, Watch
from ..interface import Options
from ..runtimes.tflite import TFLiteFile, make_interpreter
from .tflite import Graph, is_quantized, read_graph, serialise
from .tflite_editing import with_outputs
from .tflite_weights import stored_weights

__all__ = ["read_graph", "stored_weights", "traces", "twins"]

_COMPILED_TYPES = ("FLOAT32", "INT32", "BOOL")
_TYPES = (*_COMPILED_TYPES, "FLOAT16", "INT8", "UINT8", "INT16")


def traces(graph: Graph, artifact: Artifact, options: Options, watch: Watch) -> Iterator[Trace]:
    # A delegate keeps its tensors to itself.
    file = TFLiteFile(artifact.path, {**options, "kernels": "builtin"}, watch.threads, keep_tensors=not watch.narrow)
    operators = [graph.describe(op) for op in graph.main.operators or () if len(op.outputs)]
    constants = graph.constants()
    tensors = graph.main.tensors
    used: list[Any] = list(dict.fromkeys(key for one in operators for key in (*one.inputs, *one.outputs)))
    grids = {index: grid for index in used if index not in constants and (grid := graph.grid_of(tensors[index]))}
    if watch.narrow:
        from ..runtimes.litert_compiler import compiler_for

        computed: list[Any] = [
            index for index in watch.only or used if index not in constants and index not in graph.main.inputs
        ]
        shown = [index for index in computed if graph.type_name(tensors[index]) in _COMPILED_TYPES]
        signature = graph.signature.signatureKey.decode() if graph.signature else ""
        compiled = compiler_for(options["kernels"], watch.threads).compile(with_outputs(graph, shown), signature)
        for feed in watch.feeds:
            yield Trace(operators, dict(zip(shown, compiled.run(feed), strict=True)), constants)
        return
    # Quantized constants have a scale for each channel, and nothing here needs them.
    shown = [index for index in used if not (index in constants and is_quantized(tensors[index]))]
    shown = [
        index for index in shown if graph.type_name(tensors[index]) in _TYPES and np.prod(tensors[index].shape or 1)
    ]
    reduced = graph.reduced_tensors()
    for feed in watch.feeds:
        file.opened().run(feed)
        values = {index: _real(file.interpreter, graph, index) for index in shown}
        yield Trace(operators, values, constants, grids, set(graph.main.outputs), reduced)


def _real(interpreter: Any, graph: Graph, index: int) -> np.ndarray:
    array = np.asarray(interpreter.get_tensor(index, graph.index))
    tensor = graph.main.tensors[index]
    if not is_quantized(tensor) or array.dtype.kind == "f":
        return array
    real = (array.astype(np.float32) - np.float32(tensor.quantization.zeroPoint[0])) * tensor.quantization.scale[0]
    return np.asarray(real, np.float32)


def twins(quantized: Graph, artifact: Artifact, options: Options, watch: Watch) -> Iterator[Twins]:
    """The float file is cut at every edge, and each of its operators is fed what its quantized twin was fed.

    Noise from earlier layers is then on both sides, and what remains is the layer's own.
    """
    assert artifact.unquantized
    options = {**options, "kernels": "builtin"}
    threads = watch.threads
    file = TFLiteFile(artifact.path, options, threads, keep_tensors=True)
    floats = read_graph(artifact.unquantized.path)
    pairs = _paired(floats, quantized)
    operators = [floats.describe(float_op) for float_op, _ in pairs]
    sources = _cut(floats, quantized, pairs)
    reference = make_interpreter(serialise(floats), options, threads)
    opened = file.opened()
    for feed in watch.feeds:
        opened.reset()
        opened.run(feed)
        for index, source in sources.items():
            reference.set_tensor(index, _real(file.interpreter, quantized, source))
        reference.reset_all_variables()
        reference.invoke()
        for operator, (float_op, quantized_op) in zip(operators, pairs, strict=True):
            expected = np.asarray(reference.get_tensor(int(float_op.outputs[0])))
            index = int(quantized_op.outputs[0])
            grid = quantized.grid_of(quantized.main.tensors[index])
            yield Twins(operator, expected, _real(file.interpreter, quantized, index), grid)


def _paired(floats: Graph, quantized: Graph) -> list[tuple[Any, Any]]:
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


def _cut(floats: Graph, quantized: Graph, pairs: Sequence[tuple[Any, Any]]) -> dict[int, int]:
    """Make each twin's activations inputs of the graph. Returns, for each input, the quantized tensor that feeds it."""
    main = floats.main
    feeds = dict(zip(map(int, main.inputs), map(int, quantized.main.inputs), strict=True))
    for float_op, quantized_op in pairs:
        float_op.inputs = list(float_op.inputs)
        for position, index in enumerate(float_op.inputs):
            tensor = main.tensors[index]
            activation = index >= 0 and floats.data(tensor) is None and not tensor.isVariable
            if activation and floats.type_name(tensor) == "FLOAT32":
                float_op.inputs[position] = len(main.tensors)
                feeds[len(main.tensors)] = int(quantized_op.inputs[position])
                main.tensors.append(copy.copy(tensor))
    main.inputs = list(feeds)
    main.outputs = [int(float_op.outputs[0]) for float_op, _ in pairs]
    floats.model.signatureDefs = []
    return feeds
