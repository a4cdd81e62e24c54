"""Google's ai-edge-quantizer: from a float ``.tflite`` file to a quantized one."""

from dataclasses import replace
from typing import Any

from ai_edge_quantizer import algorithm_manager, calibrator, qtyping, quantizer, recipe, recipe_manager
from ai_edge_quantizer.utils import qsv_utils

from ...core.artifact import Artifact, Precision
from ...core.errors import UsageError, describe
from ..interface import Model, Options, Workspace
from ..wiring import to_file


def quantize(artifact: Artifact, model: Model, options: Options, workspace: Workspace) -> Artifact:
    tool = quantizer.Quantizer(str(artifact.path))
    _load_recipe(tool, options)
    ranges = None
    if tool.need_calibration:
        if not model.calibration:
            raise UsageError("the recipe quantizes activations: give it with precision=int8")
        rules = recipe_manager.RecipeManager()
        rules.load_quantization_recipe(tool.get_quantization_recipe())
        # Users' data gets the quantizer's own moving average of ranges, as they would ship it. Generated inputs differ
        # so much that an average would clip them, so they get the union.
        choice = options["calibrator"]
        union = model.calibration_is_generated if choice == "auto" else choice == "minmax"
        update = {"qsv_update_func": qsv_utils.min_max_update} if union else {}
        observer = calibrator.Calibrator(str(artifact.path), num_threads=workspace.threads, **update)
        data = [
            {port.name_in_file: to_file(x.numpy(), port.layout) for port, x in zip(artifact.inputs, one, strict=True)}
            for one in model.calibration
        ]
        observer.calibrate({"serving_default": data}, rules)
        ranges = observer.get_model_qsvs()
    path = workspace.folder / "model.tflite"
    tool.quantize(ranges).export_model(str(path), overwrite=True)
    if options["io"] == "uint8":
        from ..formats.tflite import read_graph
        from ..formats.tflite_editing import with_uint8_ends

        path.write_bytes(with_uint8_ends(read_graph(path)))
    return replace(artifact, path=path, precision=Precision(options["precision"]), unquantized=artifact)


def _load_recipe(tool: Any, options: Options) -> None:
    operators, algorithms = qtyping.TFLOperationName, algorithm_manager.AlgorithmName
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
