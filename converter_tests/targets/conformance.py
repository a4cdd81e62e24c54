"""Has the type checker hold each module that the registry names to its protocol. Nothing here runs."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import protocols
    from .converters import (
        ai_edge_quantizer,
        executorch_export,
        litert_torch,
        onnx2tf,
        onnx_quantizer,
        tensorrt_builder,
        tinynn,
        torch_onnx,
        tvm_relax,
        user,
    )
    from .formats import executorch_graph, onnx_graph, tflite_graph
    from .runtimes import executorch_program, onnx_runtime, onnx_tracer, tensorrt_engine, tflite_tracer, tvm_machine
    from .runtimes import tflite as tflite_runtime
    from .runtimes import user as user_runtime

    EXPORTERS: list[protocols.Exporter] = [executorch_export, litert_torch, tinynn, torch_onnx, user]
    COMPILERS: list[protocols.Compiler] = [onnx2tf, tensorrt_builder, tvm_relax]
    QUANTIZERS: list[protocols.Quantizer] = [ai_edge_quantizer, onnx_quantizer, tinynn]
    TUNABLE: list[protocols.Tunable] = [ai_edge_quantizer, onnx_quantizer]
    CHECKERS: list[protocols.Checker] = [onnx_graph, tflite_graph, torch_onnx, tvm_relax]
    INSPECTORS: list[protocols.Inspector] = [executorch_graph, onnx_graph, tflite_graph]
    TRACERS: list[protocols.Tracer] = [onnx_tracer, tflite_tracer]
    RUNTIMES: list[protocols.FileOpener] = [
        executorch_program,
        onnx_runtime,
        tensorrt_engine,
        tflite_runtime,
        tvm_machine,
        user_runtime,
    ]
