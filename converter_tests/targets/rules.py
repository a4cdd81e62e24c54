"""When a built-in target is unavailable, in which arithmetic it computes, and which options cannot be combined."""

import ctypes
import platform

from ..core import resources
from ..core.artifact import Arithmetic, Precision
from ..core.environment import missing_extra, package_folder
from ..core.errors import UsageError
from .interface import Options

# The choices of the option `kernels` that compute as a phone does, through LiteRT's CompiledModel.
XNNPACK_FP16 = "xnnpack-fp16"
GPU = "gpu"
GPU_FP32 = "gpu-fp32"
PHONE_KERNELS = (XNNPACK_FP16, GPU, GPU_FP32)

NO_VULKAN = (
    "no Vulkan driver works here. Install your GPU's, or Mesa 25 or later for a software GPU: "
    "`apt install mesa-vulkan-drivers libvulkan1` (on Debian 12, from bookworm-backports), or conda-forge's "
    "mesa-lavapipe and libvulkan-loader, with VK_DRIVER_FILES at its lvp_icd file and LD_LIBRARY_PATH at its lib folder"
)
_TINYNN_HOME = "https://github.com/alibaba/TinyNeuralNetwork"


def why_no_tinynn() -> str:
    folder = package_folder("tinynn")
    if folder is None:
        return f"TinyNeuralNetwork is not installed. It is not on PyPI; see {_TINYNN_HOME}"
    if not (folder / "converter").is_dir():
        return (
            f"the tinynn in {folder.parent} has no tinynn.converter: it is the unrelated project of that name on "
            f"PyPI. Run `pip uninstall tinynn`, then install TinyNeuralNetwork from {_TINYNN_HOME}"
        )
    return ""


def why_no_litert_torch() -> str:
    if package_folder("litert_torch") is None and platform.system() == "Linux" and platform.machine() != "x86_64":
        return f"litert-torch has no build for Linux on {platform.machine()}. Try --target onnx, or `verify` a file"
    return missing_extra("", "litert_torch")


def why_no_gpu() -> str:
    return "" if resources.gpus() else "it needs an NVIDIA GPU, and no driver (libcuda.so.1) sees one here"


def providers_need_gpu(options: Options) -> bool:
    return any(word in str(name).lower() for name in options["providers"] for word in ("cuda", "tensorrt"))


def why_no_vulkan(options: Options) -> str:
    """Only the loader is looked for. Whether a driver stands behind it shows when the first file loads."""
    if options["kernels"] not in (GPU, GPU_FP32) or platform.system() != "Linux":
        return ""
    try:
        ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return f"kernels={options['kernels']}: {NO_VULKAN}"
    return ""


def uses_tensorflow(options: Options) -> bool:
    return options["runtime"] == "tensorflow" and package_folder("tensorflow") is not None


def arithmetic_of_kernels(options: Options, precision: Precision) -> Arithmetic:
    return Arithmetic.FLOAT16 if options["kernels"] in (XNNPACK_FP16, GPU) else Arithmetic.FLOAT32


def baseline_of_kernels(options: Options, precision: Precision) -> Options:
    """A fault in a GPU's kernel can be smaller than float16's noise, so a float file runs there in float32 too."""
    if options["kernels"] == GPU and precision is Precision.FP32:
        return {"kernels": GPU_FP32}
    return {"kernels": "xnnpack"} if options["kernels"] in PHONE_KERNELS else {}


def arithmetic_of_onnx(options: Options, precision: Precision) -> Arithmetic:
    narrow = precision is Precision.FP16 and not options.get("hide_float16")
    return Arithmetic.FLOAT16_RESULTS if narrow else Arithmetic.FLOAT32


def baseline_of_onnx(options: Options, precision: Precision) -> Options:
    return {"providers": ("cpu",), "hide_float16": True} if precision is Precision.FP16 else {}


def _validate_io(name: str, options: Options) -> None:
    if options["io"] != "float" and options["precision"] != Precision.INT8:
        raise UsageError(f"{name}: io={options['io']} needs precision=int8, not precision={options['precision']}")


def validate_litert(options: Options) -> None:
    _validate_io("litert", options)
    _validate_dynamic("litert", options)
    _validate_rewriting("litert", options)
    if options["recipe"] and options["precision"] == Precision.FP32:
        raise UsageError("litert: with a recipe, also give the precision that it produces: it sets the noise limit")
    if options["recipe"] and options["io"] != "float":
        raise UsageError(
            f"litert: a recipe decides the type of inputs and outputs itself; leave out io={options['io']}"
        )
    if options["recipe"] and options["keep_float"]:
        raise UsageError("litert: a recipe decides what stays in float itself; leave out keep_float")
    _validate_tuning("litert", options)


def _validate_tuning(name: str, options: Options) -> None:
    if options["calibrator"] != "auto" and options["precision"] != Precision.INT8:
        raise UsageError(
            f"{name}: only precision=int8 is calibrated, so calibrator={options['calibrator']} cannot apply"
        )
    if options["keep_float"] and options["precision"] == Precision.FP32:
        raise UsageError(f"{name}: keep_float needs a precision, such as precision=int8")
    numbers = [one for one in options["keep_float"] if not isinstance(one, str | int)]
    if numbers:
        raise UsageError(f'{name}: put a layer such as {numbers[0]} in quotes, as in keep_float=["{numbers[0]}"]')


def validate_tinynn(options: Options) -> None:
    _validate_io("tinynn", options)
    _validate_rewriting("tinynn", options)
    if options["precision"] == Precision.INT8 or "recipe" in options:
        raise UsageError(
            "tinynn cannot do precision=int8 or a recipe: its converter needs a model that is already quantized. "
            "Use litert:precision=int8, or `verify` a file that you quantized."
        )
    if "dynamic" in options:
        raise UsageError("tinynn writes fixed shapes only; for dynamic axes, use --target litert")
    taken = options.keys() & {"model", "dummy_input", "tflite_path", "nchw_transpose"}
    if taken:
        raise UsageError(f"tinynn: {min(taken)} is set by the suite; layout=nchw turns the transposes off")


def validate_onnx(options: Options) -> None:
    if not options["providers"]:
        raise UsageError("onnx: providers cannot be empty")
    _validate_dynamic("onnx", options)
    _validate_rewriting("onnx", options)
    _validate_tuning("onnx", options)


def _validate_rewriting(name: str, options: Options) -> None:
    if options.get("max_rows") and not options.get("rewrite"):
        raise UsageError(f"{name}: max_rows is a size for rewrites, so also give rewrite=true")


def _validate_dynamic(name: str, options: Options) -> None:
    for item in options["dynamic"]:
        if not str(item).rpartition(":")[2].isdecimal():
            raise UsageError(f"{name}: dynamic takes AXIS or INPUT:AXIS, counted from 0, not {item}")
