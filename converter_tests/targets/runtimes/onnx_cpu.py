"""Makes ONNX Runtime's CPU provider compute a file of reduced precision in the same way on every processor."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ...core.artifact import Saturating
from ..formats.onnx import IndexedModel
from ..formats.onnx_editing import can_saturate, make_unsigned, round_every_result

Load = Callable[[str | bytes], Any]  # makes a session on the CPU from a path or from a model's bytes


def prepare(path: Path, narrow: bool, level: str, load: Load) -> tuple[str | bytes, str, Saturating | None]:
    """Return what to load in the file's place, its level of optimisation, and the file itself if that can saturate.

    With `narrow`, every result is rounded to float16. Otherwise int8 products are made exact.
    """
    file = IndexedModel(path)
    if narrow:
        return round_every_result(file.model).SerializeToString(), "off", None
    saturating = None
    if can_saturate(file):
        saturating = Saturating(_lazy_run(path, load), _saturates_here(load))
    if make_unsigned(file):
        return file.model.SerializeToString(), level, saturating
    return str(path), level, saturating


def _lazy_run(path: Path, load: Load) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """Return a function that runs the file unchanged, as an app would. Its first call loads the file."""
    load_once = functools.cache(load)

    def run(values: Mapping[str, Any]) -> dict[str, Any]:
        session = load_once(str(path))
        return dict(zip((one.name for one in session.get_outputs()), session.run(None, dict(values)), strict=True))

    return run


def _saturates_here(load: Load) -> bool:
    """Return whether this processor gets a sum of the largest uint8-by-int8 products wrong."""
    weights = numpy_helper.from_array(np.full((64, 16), 127, np.int8), "b")
    given = helper.make_tensor_value_info("a", TensorProto.UINT8, (4, 64))
    result = helper.make_tensor_value_info("y", TensorProto.INT32, (4, 16))
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["a", "b"], ["y"])], "sum", [given], [result], [weights]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    session = load(model.SerializeToString())
    (sums,) = session.run(None, {"a": np.full((4, 64), 255, np.uint8)})
    return bool((sums != 64 * 255 * 127).any())
