"""Saves a case's inputs and expected outputs in ONNX's test data layout, and says what any saved data may expect."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..compare import metrics, rows
from ..compare.leeway import WIDEST
from ..compare.tolerance import ATOL, RTOL, Rule
from ..core.files import write_bytes, write_text
from ..core.finding import FindingKind, Severity
from ..model.subject import Subject

HEADROOM = 2.0  # times the file's own error here, since other kernels round in other ways

DATA_SAVED = FindingKind(
    "data-saved", Severity.NOTE, "its inputs and expected outputs are beside the file, in {subject}"
)

Arrays = Sequence[np.ndarray]


@dataclass(frozen=True)
class Expectation:
    """What one output must be on each call."""

    values: Arrays
    atol: float | None
    rtol: float | None
    from_file: int = 0  # the most values of one call that are the file's own, and not PyTorch's


def strict(expected: Arrays, rule: Rule) -> Expectation:
    """Return PyTorch's values of one output, with the strict rule's tolerance as a single pair of numbers."""
    if not metrics.is_float(expected[0]):
        return Expectation(expected, 0, 0)
    atol = ATOL * _scale(expected) if rule.atol is None else rule.atol
    return Expectation(expected, atol, max(RTOL, metrics.resolution(expected[0])) if rule.rtol is None else rule.rtol)


def met_by_float_file(expected: Arrays, actual: Arrays, rule: Rule) -> Expectation:
    widest = WIDEST * _scale(expected) if metrics.is_float(expected[0]) else 0.0
    return met_by(actual, strict(expected, rule), widest)


def met_by(actual: Arrays, wanted: Expectation, widest: float) -> Expectation:
    """Return an expectation that a file which has passed meets, and that is still narrow.

    The checks may have accepted values that are far from PyTorch's: the other side of a tie, a label that noise has
    flipped, padding. A tolerance that covered those would pass anything. So errors up to `widest` widen the tolerance,
    and for the others the file's own value is expected.
    """
    atol = wanted.atol or 0
    values, excesses, counts = [], [0.0], [0]
    for expected, found in zip(wanted.values, actual, strict=True):
        if expected.shape != found.shape:  # such as another number of boxes
            values.append(found)
            counts.append(found.size)
            continue
        size = np.abs(np.nan_to_num(metrics.wide(expected), nan=0, posinf=0, neginf=0))
        excess = np.asarray(metrics.errors(expected, found) - (wanted.rtol or 0) * size)
        is_far = excess > max(widest, atol)
        values.append(np.where(is_far, found, expected).astype(expected.dtype))
        excesses.append(float(excess[~is_far].max(initial=0)))
        counts.append(int(is_far.sum()))
    return Expectation(values, max(atol, HEADROOM * max(excesses)), wanted.rtol, max(counts))


def _scale(arrays: Arrays) -> float:
    return max(float(metrics.scale_of(array).max()) for array in arrays)


def in_order_of_file(subject: Subject, ran: Sequence[Arrays]) -> list[tuple[Arrays, Arrays]]:
    """Return each output's arrays from PyTorch and from the file. Rows in no fixed order take the file's."""
    calls = list(zip(subject.ordinary, ran, strict=False))
    expected = [rows.align(subject.names, actual, sample.expected, subject.rule) for sample, actual in calls]
    return list(zip(zip(*expected, strict=True), zip(*ran[: len(calls)], strict=True), strict=True))


def save_data(model: Path, subject: Subject, passed: Sequence[Arrays] = ()) -> None:
    """It is saved before the file runs, which may crash, and again with what the file returned if it has `passed`."""
    from onnx import numpy_helper  # ONNX is an extra

    from ..targets.formats.onnx import read_model, required_inputs

    rule = subject.rule
    # Without the probes: one atol cannot serve inputs that differ a hundredfold in size.
    outputs = [strict(one, rule) for one in zip(*(sample.expected for sample in subject.ordinary), strict=True)]
    if passed:
        outputs = [met_by_float_file(*pair, rule) for pair in in_order_of_file(subject, passed)]
    graph = read_model(model).graph
    by_name = {value.name: output for value, output in zip(graph.output, outputs, strict=False)}
    for number in range(len(subject.ordinary)):
        folder = model.with_name(f"test_data_set_{number}")
        folder.mkdir(exist_ok=True)
        given = dict(zip(subject.input_names, subject.arrays(number), strict=True))
        sides = {
            "input": [(value.name, given[value.name]) for value in required_inputs(graph)],
            "output": [(name, output.values[number]) for name, output in by_name.items()],
        }
        for side, tensors in sides.items():
            for index, (name, array) in enumerate(tensors):
                write_bytes(folder / f"{side}_{index}.pb", numpy_helper.from_array(array, name).SerializeToString())
    write_text(model.with_name("data.json"), json.dumps(_rules(by_name, rule)) + "\n")


def _rules(outputs: Mapping[str, Expectation], rule: Rule) -> dict[str, object]:
    """ONNX's layout has room for one atol and one rtol, so those are the widest that any output has."""
    atol = max(output.atol or 0 for output in outputs.values())
    return {
        "rtol": max(output.rtol or 0 for output in outputs.values()),
        "atol": atol,
        "atol_by_output": {name: output.atol for name, output in outputs.items() if 0 < (output.atol or 0) < atol},
        "from_file": {name: output.from_file for name, output in outputs.items() if output.from_file},
        "unordered": rule.unordered,
        **({"row_axis": dict(rule.row_axes)} if rule.row_axes else {}),
    }
