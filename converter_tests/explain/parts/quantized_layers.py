"""The layers of a float file, as `keep_float` names them, with how much each computes."""

import contextlib
import inspect
from dataclasses import dataclass

from ...checks.evidence import Evidence
from ...core.recording import is_model_code, source_line
from ...core.trace import Operator, Trace
from ...model.subject import Subject
from ...targets.graph import Graph
from ...targets.layer_names import OWN, layers_of
from ..part import Part
from . import modules


@dataclass(frozen=True)
class FileLayer:
    name: str
    ops: tuple[str, ...]
    share: float  # of the file's multiply-adds


def find_layers(evidence: Evidence) -> list[FileLayer]:
    """`evidence` is that of the float file."""
    (trace,) = evidence.traces([0])
    names = layers_of(evidence.subject.model.get(), evidence.subject.samples[0].inputs, trace.operators)
    counts = [_multiply_adds(operator, trace, evidence.graph) for operator in trace.operators]
    layers = []
    for name in dict.fromkeys(names):
        places = [place for place, own in enumerate(names) if own == name]
        ops = tuple(dict.fromkeys(trace.operators[place].op for place in places))
        layers.append(FileLayer(name, ops, sum(counts[place] for place in places) / max(sum(counts), 1)))
    return layers


def _multiply_adds(operator: Operator, trace: Trace, graph: Graph) -> float:
    kind = operator.op.upper().replace("_", "")
    values = [trace.values.get(key) for key in (*operator.inputs[:1], *operator.outputs[:1])]
    if len(operator.inputs) < 2 or values[-1] is None:
        return 0
    weights = graph.tensors[operator.inputs[1]]
    if "CONV" in kind and weights.is_stored and weights.shape:
        return float(values[-1].size * weights.size / weights.shape[-1 if "DEPTHWISE" in kind else 0])
    if kind in ("FULLYCONNECTED", "GEMM", "MATMUL", "BATCHMATMUL") and values[0] is not None:
        return float(values[-1].size * values[0].shape[-1])
    return 0


def source_of(subject: Subject, layer: str) -> str:
    """Return the line that calls a layer, or the first of the `forward` that it is."""
    flat = subject.model.get()
    with contextlib.suppress(Exception):  # a saved program has no source
        if layer.rpartition(".")[2] != OWN:
            return modules.capture(flat, subject.samples[0].inputs, Part(layer)).caller
        forward = type(flat.model.get_submodule(layer.rpartition(".")[0])).forward
        code = inspect.unwrap(forward).__code__
        return source_line(code.co_filename, code.co_firstlineno) if is_model_code(code.co_filename) else ""
    return ""
