"""Corrects biases for the errors of activations, as a real quantized file makes them.

A channel that hardly varies is rounded the same way everywhere. Its error is then an offset, which the next layer's
bias can take back. Each correction changes what follows, so the layers take turns, and only the noisiest get one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from ...case.halving import spread
from ...core.trace import reachable
from .files import traces_of
from .network import Inputs, Layer, Network
from .rounding import Rounded
from .trials import Bench, Candidate, Plan

_LAYERS = 6
_INPUTS = 16


def corrected(
    bench: Bench, base: Candidate, rounded: Mapping[fx.Node, Rounded], noises: Mapping[fx.Node, float]
) -> Plan:
    """`rounded` are the weights that `base` has, and `noises` what rounding each node's result costs."""
    file = base.plan.form.file
    names = {node: file.name_of(key) for key, node in reversed(file.twins.items())}
    layers = [Layer(node) for node in rounded if Layer(node).input in names]
    noisiest = sorted(layers, key=lambda layer: -_noise_before(layer, noises))[:_LAYERS]
    samples = spread(bench.samples, _INPUTS)
    expected = _float_means(file.network, noisiest, samples)
    best = base
    for layer in (layer for layer in layers if layer in noisiest):
        actual = _mean_in_file(bench, best, names[layer.input], expected[layer], samples)
        if actual is None:
            continue
        own = rounded[layer.node]
        moved = replace(own, correction=own.correction + layer.response(expected[layer] - actual))
        changed = file.in_own_terms({layer.node: moved})
        if changed and changed.keys() <= best.plan.weights.keys():
            trial = bench.trial(replace(best.plan, weights={**best.plan.weights, **changed}))
            best = max(best, trial, key=lambda one: one.snr)
    return best.plan


def _noise_before(layer: Layer, noises: Mapping[fx.Node, float]) -> float:
    """Return the noise that is made between the earlier layers and this one."""
    between = reachable([layer.input], lambda node: () if Layer.of(node) else node.all_input_nodes)
    return sum(noises.get(node, 0.0) for node in between)


@torch.no_grad()
def _float_means(network: Network, layers: Sequence[Layer], samples: Sequence[Inputs]) -> dict[Layer, Tensor]:
    """Return the mean of each channel that each layer reads."""
    means = {layer: torch.zeros(layer.input.meta["shape"][layer.axis]) for layer in layers}

    def observe(node: fx.Node, values: dict[fx.Node, Any]) -> None:
        if (layer := Layer(node)) in means:
            means[layer] += values[layer.input].movedim(layer.axis, 0).reshape(len(means[layer]), -1).mean(1)

    for inputs in samples:
        network.run(inputs, observe)
    return {layer: total / len(samples) for layer, total in means.items()}


def _mean_in_file(
    bench: Bench, trial: Candidate, name: str, expected: Tensor, samples: Sequence[Inputs]
) -> Tensor | None:
    """The file may hold the channels on any axis. It is the one whose means are nearest to those expected."""
    assert trial.artifact is not None
    graph = bench.tools.inspector.read_graph(trial.artifact.path, "")
    key = next((key for key, tensor in graph.tensors.items() if tensor.name == name), None)
    arrays = [trace.values.get(key) for trace in traces_of(bench.tools.on_cpu, trial.artifact, graph, samples)]
    if any(array is None for array in arrays):
        return None
    mean = torch.from_numpy(np.mean(np.array(arrays), axis=0, dtype=np.float32))
    axes = [axis for axis, size in enumerate(mean.shape) if size == len(expected)]
    by_axis = [mean.movedim(axis, 0).reshape(len(expected), -1).mean(1) for axis in axes]
    return min(by_axis, key=lambda own: float((own - expected).norm()), default=None)
