"""Shows what each operator of a ``.tflite`` file computes."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...core.artifact import Artifact
from ...core.trace import LayerPair, Operator, Trace, TraceRequest
from ..formats.tflite import is_quantized, name_of, serialise, with_outputs
from ..formats.tflite_graph import read_graph
from ..graph import Graph
from ..interface import Options
from .tflite import TFLiteFile, make_interpreter

_COMPILED_TYPES = ("float32", "int32", "bool")
_TYPES = (*_COMPILED_TYPES, "float16", "int8", "uint8", "int16")


def traces(graph: Graph, artifact: Artifact, options: Options, request: TraceRequest) -> Iterator[Trace]:
    operators = [operator for operator in graph.operators if operator.outputs]
    used = {key: graph.tensors[key] for operator in operators for key in (*operator.inputs, *operator.outputs)}
    activations = {key: tensor for key, tensor in used.items() if key not in graph.constants}
    if request.narrow:
        from .litert_compiler import compiler_for

        results = [key for key in request.only or used if key in activations and key not in graph.native.main.inputs]
        shown: list[Any] = [key for key in results if used[key].dtype in _COMPILED_TYPES]
        signature = graph.native.signature.signatureKey.decode() if graph.native.signature else ""
        compiler = compiler_for(options["kernels"], request.threads)
        compiled = compiler.compile(with_outputs(graph.native, shown), signature)
        for feed in request.feeds:
            yield Trace(operators, dict(zip(shown, compiled.run(feed), strict=True)), graph.constants)
        return
    if request.is_plain_float and graph.native.signature:
        yield from _as_outputs(graph, operators, options, request)
        return
    file = _showing_tensors(artifact, options, request.threads)
    # Quantized constants have a scale for each channel, and nothing here needs them.
    readable = (key for key, tensor in used.items() if tensor.dtype in _TYPES and tensor.size)
    shown = [key for key in readable if key in activations or not is_quantized(graph.native.main.tensors[key])]
    grids = {key: tensor.grid for key, tensor in activations.items() if tensor.grid}
    reduced = graph.reduced_tensors()
    for feed in request.feeds:
        file.opened().run(feed)
        values = {key: _real(file, graph, key) for key in shown}
        yield Trace(operators, values, graph.constants, grids, set(graph.native.main.outputs), reduced)


def _as_outputs(graph: Graph, operators: list[Operator], options: Options, request: TraceRequest) -> Iterator[Trace]:
    """A delegate shows the tensors that are the file's outputs, and is several times as fast as the other kernels."""
    results: list[Any] = [key for operator in operators for key in operator.outputs if key not in graph.constants]
    shown = [key for key in results if graph.tensors[key].dtype == "float32" and graph.tensors[key].size]
    interpreter = make_interpreter(with_outputs(graph.native, shown), options, request.threads)
    for feed in request.feeds:
        outputs = interpreter.get_signature_runner()(**feed)
        values = {graph.inputs[name]: array for name, array in feed.items()}
        values.update(zip(shown, (outputs[name] for name in sorted(outputs)), strict=True))
        yield Trace(operators, values, graph.constants)


def _showing_tensors(artifact: Artifact, options: Options, threads: int) -> TFLiteFile:
    """A delegate keeps its tensors to itself, so none is used."""
    return TFLiteFile(artifact.path, {**options, "kernels": "builtin"}, threads, keep_tensors=True)


def _real(file: TFLiteFile, graph: Graph, key: Any) -> np.ndarray:
    array = np.asarray(file.interpreter.get_tensor(key, graph.native.index))
    tensor = graph.native.main.tensors[key]
    if not is_quantized(tensor) or array.dtype.kind == "f":
        return array
    real = (array.astype(np.float32) - np.float32(tensor.quantization.zeroPoint[0])) * tensor.quantization.scale[0]
    return np.asarray(real, np.float32)


def layer_pairs(quantized: Graph, artifact: Artifact, options: Options, request: TraceRequest) -> Iterator[LayerPair]:
    """The float file is cut at every edge, and each of its operators is fed what the quantized file's was fed."""
    assert artifact.unquantized
    file = _showing_tensors(artifact, options, request.threads)
    floats = read_graph(artifact.unquantized.path)
    positions = _paired(floats, quantized)
    sources = _cut(floats, quantized, positions)
    reference = make_interpreter(serialise(floats.native.model), {**options, "kernels": "builtin"}, request.threads)
    opened = file.opened()
    for feed in request.feeds:
        opened.reset()
        opened.run(feed)
        for index, source in sources.items():
            reference.set_tensor(index, _real(file, quantized, source))
        reference.reset_all_variables()
        reference.invoke()
        for in_floats, in_quantized in positions:
            operator = floats.operators[in_floats]
            expected = np.asarray(reference.get_tensor(operator.outputs[0]))
            key = quantized.operators[in_quantized].outputs[0]
            yield LayerPair(operator, expected, _real(file, quantized, key), quantized.tensors[key].grid)


def _paired(floats: Graph, quantized: Graph) -> list[tuple[int, int]]:
    """Return the positions of operators of one kind whose first outputs have one name. Both quantizers keep names."""

    def identities(graph: Graph) -> Iterator[tuple[int, Operator, tuple[Any, ...]]]:
        for position, (operator, op) in enumerate(zip(graph.operators, graph.native.main.operators, strict=True)):
            if operator.outputs:
                name = name_of(graph.native.main.tensors[op.outputs[0]])
                yield position, operator, (operator.op, name, len(op.inputs), graph.tensors[operator.outputs[0]].shape)

    in_quantized = {identity: position for position, _, identity in identities(quantized)}
    return [
        (position, in_quantized[identity])
        for position, operator, identity in identities(floats)
        if identity in in_quantized and floats.tensors[operator.outputs[0]].dtype == "float32"
    ]


def _cut(floats: Graph, quantized: Graph, positions: Sequence[tuple[int, int]]) -> dict[int, int]:
    """Make the paired operators' activations inputs of the float file. Return the quantized tensor that feeds each."""
    main = floats.native.main
    pairs = [(main.operators[own], quantized.native.main.operators[other]) for own, other in positions]
    feeds = dict(zip(map(int, main.inputs), map(int, quantized.native.main.inputs), strict=True))
    for float_op, quantized_op in pairs:
        float_op.inputs = list(float_op.inputs)
        for position, index in enumerate(float_op.inputs):
            if index < 0 or main.tensors[index].isVariable:
                continue
            if floats.tensors[index].dtype == "float32" and not floats.tensors[index].is_stored:
                float_op.inputs[position] = len(main.tensors)
                feeds[len(main.tensors)] = int(quantized_op.inputs[position])
                main.tensors.append(copy.copy(main.tensors[index]))
    main.inputs = list(feeds)
    main.outputs = [int(float_op.outputs[0]) for float_op, _ in pairs]
    floats.native.model.signatureDefs = []
    return feeds
