"""Plants faults in quantized ``.onnx`` files. A fault returns False, changing nothing, where it does not apply."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from converter_tests.targets.formats.onnx import DEQUANTIZE, WEIGHTED, IndexedModel

Fault = Callable[[IndexedModel, Any], bool]


def _change(file: IndexedModel, name: str, change: Callable[[np.ndarray], np.ndarray], new_name: str = "") -> bool:
    """Change a stored tensor, or with `new_name` add a changed copy."""
    if (old := file.array(name)) is None or np.array_equal(new := np.asarray(change(old), old.dtype), old):
        return False
    tensor = file.model.graph.initializer.add() if new_name else file.stored[name]
    tensor.CopyFrom(numpy_helper.from_array(new, new_name or name))
    return True


def weight_scales(change: Callable[[np.ndarray], np.ndarray]) -> Fault:
    def fault(file: IndexedModel, node: Any) -> bool:
        if node.op_type.removesuffix("Integer") not in WEIGHTED:
            return False
        if node.op_type.endswith("Integer"):
            return _change(file, node.input[1].removesuffix("_quantized") + "_scale", change)
        maker = file.makers.get(node.input[1])
        if maker is None or maker.op_type != DEQUANTIZE:  # float16 weights have no scale but their values
            return _change(file, node.input[1], change)
        if maker.output[0] not in file.constants or not _change(file, maker.input[1], change):
            return False
        if node.input[2:] and node.input[2] in file.makers:  # the bias's scales follow, so that the file is consistent
            weights, given = (file.array(file.makers[name].input[1]) for name in node.input[1::-1])
            assert weights is not None and given is not None
            _change(file, file.makers[node.input[2]].input[1], lambda old: weights * given)
        return True

    return fault


def activation_parameters(factor: float) -> Fault:
    """A weighted operator's input is read with another scale than it was written with."""

    def fault(file: IndexedModel, node: Any) -> bool:
        maker = file.makers.get(node.input[0]) if node.op_type in WEIGHTED else None
        if maker is None or maker.op_type != DEQUANTIZE:
            return False
        name = f"{maker.input[1]} of {node.output[0]}"
        changed = _change(file, maker.input[1], lambda scale: scale * factor, name)
        maker.input[1] = name
        return changed

    return fault


def sites(path: Path, fault: Fault) -> list[int]:
    file = IndexedModel(path)
    return [position for position, node in enumerate(file.nodes) if fault(file, node)]


def plant(source: Path, fault: Fault, site: int, destination: Path) -> Path:
    file = IndexedModel(source)
    fault(file, file.nodes[site])
    onnx.save(file.model, str(destination), format="protobuf")
    return destination
