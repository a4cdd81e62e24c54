"""Drives ai-edge-quantizer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...core.case import Precision
from ...core.errors import UsageError, describe
from ...core.files import MIB, shown
from ...core.store import read_json
from ...worker import process


def quantize_file(
    source: Path,
    destination: Path,
    precision: Precision,
    integer_io: bool,
    recipe_file: Path | None,
    calibration: Sequence[Mapping[str, Any]],
    full_ranges: bool,
) -> None:
    """The quantizer takes a moving average of each input's range, unless `full_ranges` asks for their union."""
    from ai_edge_quantizer import algorithm_manager, calibrator, qtyping, quantizer, recipe, recipe_manager
    from ai_edge_quantizer.utils import qsv_utils

    tool = quantizer.Quantizer(str(source))
    names, algorithms = qtyping.TFLOperationName, algorithm_manager.AlgorithmName
    if recipe_file:
        rules = read_json(recipe_file, MIB)
        try:
            if not isinstance(rules, list) or not rules:
                raise ValueError("expected a list of rules")
            tool.load_quantization_recipe(rules)
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"{shown(recipe_file)} is not an ai-edge-quantizer recipe: {describe(error)}") from None
    elif precision is Precision.FP16:
        config = qtyping.OpQuantizationConfig(
            weight_tensor_config=qtyping.TensorQuantizationConfig(num_bits=16, dtype=qtyping.TensorDataType.FLOAT),
            compute_precision=qtyping.ComputePrecision.FLOAT,
            explicit_dequantize=True,
        )
        tool.update_quantization_recipe(".*", names.ALL_SUPPORTED, config, algorithms.FLOAT_CASTING)
    elif precision is Precision.INT8_DYNAMIC:
        tool.load_quantization_recipe(recipe.dynamic_wi8_afp32())
    else:
        tool.load_quantization_recipe(recipe.static_wi8_ai8())
        for end in () if integer_io else (names.INPUT, names.OUTPUT):
            tool.update_quantization_recipe(".*", end, algorithm_key=algorithms.NO_QUANTIZE)
    ranges = None
    if tool.need_calibration:
        if not calibration:
            raise UsageError("the recipe quantizes activations: give it with precision=int8")
        rule_book = recipe_manager.RecipeManager()
        rule_book.load_quantization_recipe(tool.get_quantization_recipe())
        update = {"qsv_update_func": qsv_utils.min_max_update} if full_ranges else {}
        observer = calibrator.Calibrator(str(source), num_threads=process.threads(), **update)
        observer.calibrate({"serving_default": calibration}, rule_book)
        ranges = observer.get_model_qsvs()
    tool.quantize(ranges).export_model(str(destination), overwrite=True)
