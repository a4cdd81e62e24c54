"""Every target. To add one, write its modules in ``converters`` and ``runtimes``, and add its `Flow` to `FLOWS`."""

from dataclasses import replace
from pathlib import Path

from ..core.artifact import NCHW, NHWC, Precision
from . import onnx2tf_program, rules
from .flow import Converter, Flow, Runtime, Takes, TargetOption, choice

_LAYOUT = {
    "layout": TargetOption(NHWC, "of 4-D inputs and outputs; for one, [past:nchw]", (NHWC, NCHW), per_tensor=True)
}
_DYNAMIC = {"dynamic": TargetOption((), "axes of varying size: [0] in every input, or [ids:1,mask:1]", kind=tuple)}
_REWRITE = {
    "rewrite": choice("give the converter an equal form of whatever it fails on", False, True),
    "max_rows": TargetOption(None, "with rewrite, the fixed size of results whose size depends on the data", kind=int),
}
_PRECISION = {"precision": choice("what to quantize the file to", *(precision.value for precision in Precision))}
_TUNING = {
    "calibrator": choice("how int8 ranges are taken; auto is minmax", "auto", "average", "minmax"),
    "keep_float": TargetOption((), "layers that stay in float, by their PyTorch names: [head,forward]", kind=tuple),
}
_QUANTIZING = {**_PRECISION, "io": choice("the type of an int8 file's inputs and outputs", "float", "int", "uint8")}

_LITERT_TORCH = Converter(
    "litert_torch",
    ("litert_torch",),
    {
        **_LAYOUT,
        **_DYNAMIC,
        **_REWRITE,
        "lightweight_conversion": choice("needs less memory, but writes a different graph", False, True),
    },
    preload=("litert_torch", "networkx", "scipy.cluster.hierarchy", "torch.export._trace"),
    why_missing=rules.why_no_litert_torch,
    takes=lambda options: Takes.EXPORTABLE,
)
_AI_EDGE_QUANTIZER = Converter(
    "ai_edge_quantizer",
    ("ai_edge_quantizer",),
    {
        **_QUANTIZING,
        **_TUNING,
        "recipe": TargetOption(None, "a JSON recipe in place of the precision's own", kind=Path),
    },
)
# It is mostly a checkout that somebody is editing, so every worker imports it afresh.
_TINYNN = Converter(
    "tinynn",
    ("tinynn",),
    {**_LAYOUT, **_REWRITE},
    preload=(),
    why_missing=rules.why_no_tinynn,
    takes_other_options=True,
)
TORCH_ONNX = Converter(
    "torch_onnx",
    ("onnx", "onnxscript"),
    {
        "exporter": choice("which of torch.onnx.export's two exporters", "dynamo", "torchscript"),
        "opset": TargetOption(None, "the opset version; by default the exporter's own", kind=int),
    },
    preload=("onnx", "onnxscript", "onnxscript.function_libs.torch_lib.ops", "torch.export._trace"),
    takes=lambda options: Takes.EXPORTABLE if options["exporter"] == "dynamo" else Takes.TRACEABLE,
)
_RELAX = Converter(
    "tvm_relax",
    ("tvm",),
    {
        "layout": choice("of convolutions inside the compiled model", NCHW, NHWC),
        "freeze_params": choice("weights become constants rather than arguments", True, False),
    },
    preload=("tvm", "tvm.relax.frontend.onnx"),
)
_ONNX2TF = Converter(
    "onnx2tf",
    options={"layout": choice("of inputs with 3 to 5 axes", NHWC, NCHW)},
    why_missing=onnx2tf_program.why_missing,
    files=onnx2tf_program.files,
)
_TENSORRT_BUILDER = Converter(
    "tensorrt_builder",
    ("polygraphy", "tensorrt"),
    {
        "tf32": choice("allow TF32, whose 10-bit mantissa needs a wider tolerance", False, True),
        "workspace": TargetOption(1024, "the builder's workspace limit, in MiB", kind=int),
    },
    preload=(),  # CUDA does not survive a fork
)

_TFLITE = Runtime(
    "tflite",
    ("ai_edge_litert",),
    {
        "runtime": choice("tf.lite.Interpreter if TensorFlow is installed, or ai_edge_litert", "tensorflow", "litert"),
        "kernels": choice("the kernels that run the file", "xnnpack", "builtin", "reference", *rules.PHONE_KERNELS),
    },
    suffix=".tflite",
    inspector="tflite_graph",
    tracer="tflite_tracer",
    plain={"kernels": "reference"},
    plain_words="on reference kernels",
    late_imports=lambda options: ("tensorflow",) if rules.uses_tensorflow(options) else (),
    arithmetic=rules.arithmetic_of_kernels,
    baseline=rules.baseline_of_kernels,
    lacks=rules.why_no_vulkan,
)
_ONNX_RUNTIME = Runtime(
    "onnx_runtime",
    ("onnx", "onnxruntime"),
    {
        "providers": TargetOption(("cpu",), "execution providers; only those listed may run operators", kind=tuple),
        "optimization": choice("ONNX Runtime's graph optimisation", "all", "extended", "basic", "off"),
    },
    extra="onnx",
    suffix=".onnx",
    inspector="onnx_graph",
    tracer="onnx_tracer",
    plain={"providers": ("cpu",), "optimization": "off"},
    plain_words="in ONNX Runtime without optimisations",
    needs_gpu=rules.providers_need_gpu,
    arithmetic=rules.arithmetic_of_onnx,
    baseline=rules.baseline_of_onnx,
)

FLOWS = (
    Flow(
        "litert",
        "litert-torch, run in the TFLite interpreter",
        (_LITERT_TORCH,),
        _TFLITE,
        _AI_EDGE_QUANTIZER,
        rules.validate_litert,
        cost=3,
        workarounds=({"kernels": "builtin"},),
    ),
    Flow(
        "tinynn",
        "TinyNeuralNetwork's TFLiteConverter, which gets any other option",
        (_TINYNN,),
        _TFLITE,
        Converter("tinynn", options=_QUANTIZING),
        rules.validate_tinynn,
        workarounds=({"kernels": "builtin"}, {"unroll_rnn": True}, {"group_conv_rewrite": True}),
    ),
    Flow(
        "onnx",
        "torch.onnx.export, run in ONNX Runtime",
        (replace(TORCH_ONNX, options={**TORCH_ONNX.options, **_DYNAMIC, **_REWRITE}),),
        _ONNX_RUNTIME,
        Converter("onnx_quantizer", options={**_PRECISION, **_TUNING}),
        rules.validate_onnx,
        workarounds=({"optimization": "off"}, {"exporter": "dynamo"}, {"exporter": "torchscript"}),
    ),
    Flow(
        "onnx2tf",
        "ONNX, then onnx2tf, run in the TFLite interpreter",
        (TORCH_ONNX, _ONNX2TF),
        replace(_TFLITE, extra="onnx"),
        cost=2,
        workarounds=({"kernels": "builtin"}, {"layout": NCHW}, {"exporter": "dynamo"}, {"exporter": "torchscript"}),
    ),
    Flow(
        "executorch",
        "torch.export, lowered to ExecuTorch and run in its runtime",
        (
            Converter(
                "executorch_export",
                ("executorch",),
                {"kernels": choice("XNNPACK for all that it takes, or none of it", "xnnpack", "portable")},
                preload=("executorch.exir", "executorch.backends.xnnpack.partition.xnnpack_partitioner"),
                takes=lambda options: Takes.EXPORTABLE,
            ),
        ),
        Runtime(
            "executorch_program",
            ("executorch",),
            preload=(),
            extra="executorch",
            suffix=".pte",
            inspector="executorch_graph",
        ),
        cost=3,
        workarounds=({"kernels": "portable"},),
    ),
    Flow(
        "tvm",
        "ONNX, then TVM's Relax importer, run in its virtual machine",
        (TORCH_ONNX, _RELAX),
        Runtime("tvm_machine", ("tvm",), extra="tvm", inspector="onnx_graph"),
    ),
    Flow(
        "tensorrt",
        "ONNX, then TensorRT, run on an NVIDIA GPU",
        (TORCH_ONNX, _TENSORRT_BUILDER),
        Runtime(
            "tensorrt_engine",
            why_missing=rules.why_no_gpu,
            extra="tensorrt",
            inspector="onnx_graph",
            needs_gpu=lambda options: True,
        ),
    ),
)

# A user's subclass of `Target`.
USERS = Flow("user", "", (Converter("user", takes_other_options=True),), Runtime("user"))

# `verify` converts nothing, so each kind of file has a flow that is only a runtime.
BY_SUFFIX = {
    runtime.suffix: Flow(f"{runtime.suffix[1:]}-file", "", (), runtime)
    for runtime in (flow.runtime for flow in FLOWS)
    if runtime.suffix
}
