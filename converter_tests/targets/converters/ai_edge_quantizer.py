"""Google's ai-edge-quantizer: from a float ``.tflite`` file to a quantized one."""

import copy
import functools
import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from ai_edge_quantizer import algorithm_manager, calibrator, qtyping, quantizer, recipe, recipe_manager
from ai_edge_quantizer.utils import qsv_utils

from ...core.artifact import Artifact, Precision
from ...core.errors import UsageError, describe
from ..formats.tflite import read_flatbuffer, with_uint8_io
from ..formats.tflite_graph import read_graph
from ..interface import Model, Options, Workspace
from ..layer_names import kept_in_float, layers_of
from ..wiring import to_file

Statistics = dict[str, Any]  # what the quantizer has observed of one tensor


def quantize(artifact: Artifact, model: Model, options: Options, workspace: Workspace) -> Artifact:
    tool = quantizer.Quantizer(str(artifact.path))
    _load_recipe(tool, options)
    kept = _scopes_to_keep(artifact, model, options) if options["keep_float"] else []
    ranges = None
    if tool.need_calibration:
        known = {} if workspace.calibrations is None else workspace.calibrations
        if options["calibrator"] not in known:
            known[options["calibrator"]] = _calibrate(tool, artifact, model, options, workspace)
        ranges = copy.deepcopy(known[options["calibrator"]])  # quantizing changes them
    for scope in kept:
        tool.update_quantization_recipe(scope, qtyping.TFLOperationName.ALL_SUPPORTED, algorithm_key="no_quantize")
    if workspace.writes_recipe:
        (workspace.folder / "recipe.json").write_text(json.dumps(tool.get_quantization_recipe(), indent=1))
    path = workspace.folder / "model.tflite"
    tool.quantize(ranges).export_model(str(path), overwrite=True)
    if options["io"] == "uint8":
        path.write_bytes(with_uint8_io(read_flatbuffer(path)))
    return replace(artifact, path=path, precision=Precision(options["precision"]), unquantized=artifact)


def _scopes_to_keep(artifact: Artifact, model: Model, options: Options) -> list[str]:
    """Return a pattern for each layer that stays in float. The quantizer knows an operator by its outputs."""
    graph = read_graph(artifact.path)
    operators = [operator for operator in graph.operators if operator.outputs]
    layers = layers_of(model.module, model.example, operators)
    scopes: dict[str, list[str]] = {}
    for operator, layer, is_kept in zip(operators, layers, kept_in_float(options["keep_float"], layers), strict=True):
        if is_kept:
            names = (graph.tensors[key].name for key in operator.outputs)
            scopes.setdefault(layer, []).append(re.escape(";".join(names)))
    return [f"^(?:{'|'.join(own)});?$" for own in scopes.values()]


def _calibrate(tool: Any, artifact: Artifact, model: Model, options: Options, workspace: Workspace) -> Any:
    if not model.calibration:
        raise UsageError("the recipe quantizes activations: give it with precision=int8")
    rules = recipe_manager.RecipeManager()
    rules.load_quantization_recipe(tool.get_quantization_recipe())
    update = _mean_range if options["calibrator"] == "average" else qsv_utils.min_max_update
    observer = calibrator.Calibrator(
        str(artifact.path), num_threads=workspace.threads, qsv_update_func=functools.partial(_merge, update)
    )
    data = [
        {port.name_in_file: to_file(x.numpy(), port.layout) for port, x in zip(artifact.inputs, one, strict=True)}
        for one in model.calibration
    ]
    observer.calibrate({"serving_default": data}, rules)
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
