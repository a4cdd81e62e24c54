"""`keep_float` in the terms of ai-edge-quantizer."""

import re

from ...core.artifact import Artifact
from ..formats.tflite import read_graph
from ..interface import Model, Options
from ..layer_names import kept_in_float, layers_of


def scopes_to_keep(artifact: Artifact, model: Model, options: Options) -> list[str]:
    """Return a pattern for each layer that stays in float. The quantizer knows an operator by its outputs."""
    graph = read_graph(artifact.path)
    operators = [op for op in graph.main.operators if len(op.outputs)]
    layers = layers_of(model.module, model.example, list(map(graph.describe, operators)))
    scopes: dict[str, list[str]] = {}
    for op, layer, is_kept in zip(operators, layers, kept_in_float(options["keep_float"], layers), strict=True):
        if is_kept:
            names = (graph.main.tensors[index].name.decode() for index in op.outputs)
            scopes.setdefault(layer, []).append(re.escape(";".join(names)))
    return [f"^(?:{'|'.join(own)});?$" for own in scopes.values()]
