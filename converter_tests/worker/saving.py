"""Saves a case's inputs and PyTorch's outputs in ONNX's test data layout."""

import json
from pathlib import Path

from ..compare import metrics
from ..compare.tolerance import ATOL, RTOL
from ..core.files import write_text
from ..model.subject import Subject


def save_data(model: Path, subject: Subject) -> None:
    from onnx import numpy_helper  # ONNX is an extra

    from ..targets.formats.onnx import read_model, required_inputs

    graph = read_model(model).graph
    # Without the probes: one atol cannot serve inputs that differ a hundredfold in size.
    expected = [sample.expected for sample in subject.ordinary]
    for number, outputs in enumerate(expected):
        folder = model.with_name(f"test_data_set_{number}")
        folder.mkdir()
        given = dict(zip(subject.input_names, subject.arrays(number), strict=True))
        sides = {
            "input": [(value.name, given[value.name]) for value in required_inputs(graph)],
            "output": [(value.name, array) for value, array in zip(graph.output, outputs, strict=False)],
        }
        for side, tensors in sides.items():
            for index, (name, array) in enumerate(tensors):
                (folder / f"{side}_{index}.pb").write_bytes(numpy_helper.from_array(array, name).SerializeToString())
    # The layout has room for one atol, so it is the widest that any output has.
    floats = [array for outputs in expected for array in outputs if metrics.kind(array) == "float"]
    scale = max((float(metrics.scale_of(array).max()) for array in floats), default=0.0)
    rule = subject.rule
    tolerances = {
        "rtol": RTOL if rule.rtol is None else rule.rtol,
        "atol": ATOL * scale if rule.atol is None else rule.atol,
    }
    rows = {"unordered": rule.unordered, **({"row_axis": dict(rule.row_axes)} if rule.row_axes else {})}
    write_text(model.with_name("data.json"), json.dumps({**tolerances, **rows}) + "\n")
