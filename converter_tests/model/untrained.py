"""Decides which of a model's weights are untrained."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from ..core.case import Case, SourceKind
from ..core.errors import UsageError, describe
from .conditioning import is_constant
from .flat import to_numpy
from .loading import load_model

_BY_CHANCE = 15  # the largest of n uniform values falls short of their bound by under so many nths


@dataclass(frozen=True)
class SecondBuild:
    """How a model differs from another build of it with another seed."""

    random: tuple[str, ...] = ()  # the tensors of its state dict that differ
    shared: bool = False  # the two hold the very same parameters, so changing these would change the user's own


def build_again(case: Case, model: nn.Module) -> SecondBuild:
    if case.model.source.kind is SourceKind.LIVE:
        return SecondBuild()
    with torch.random.fork_rng(devices=[]):
        second = load_model(case, seed=1).module
    second_state = second.state_dict()
    random = [
        name
        for name, tensor in model.state_dict().items()
        if isinstance(tensor, torch.Tensor) and not _same(tensor, second_state.get(name))
    ]
    return SecondBuild(tuple(random), bool({*map(id, model.parameters())} & {*map(id, second.parameters())}))


def try_building_again(case: Case, model: nn.Module) -> SecondBuild:
    """A model that can be built only once, as one that registers an operator, keeps its weights."""
    try:
        return build_again(case, model)
    except (Exception, SystemExit) as error:
        print(f"a second build failed, so the weights count as fixed: {describe(error)}")
        return SecondBuild(shared=True)


def _same(tensor: torch.Tensor, second: torch.Tensor | None) -> bool:
    if second is None or nn.parameter.is_lazy(second) or second.shape != tensor.shape:
        return False
    dense = [x if x.layout is torch.strided else x.to_dense() for x in (tensor, second)]
    return np.array_equal(to_numpy(dense[0]), to_numpy(dense[1]), equal_nan=True)


def require_fixed_weights(case: Case, model: nn.Module) -> None:
    """An existing file can only match weights that do not change from one build to the next."""
    random = build_again(case, model).random
    if random:
        raise UsageError(
            f"building {case.model.name} twice gives different weights ({random[0]}), so no file can match it. "
            "Give the weights that the file was converted from with --checkpoint."
        )


@dataclass(frozen=True)
class Untrained:
    whole: bool = False
    modules: Sequence[nn.Module] = ()  # the untrained ones, where they lie beside a trained part


def find_untrained(model: nn.Module, random: Collection[str]) -> Untrained:
    """Return the modules whose parameters are all random or constant.

    Beside a trained part, only layers with random parameters count: a constant there may have been learned.
    """
    random = set(random)

    def is_fixed(name: str, parameter: torch.Tensor) -> bool:
        return name not in random and not is_constant(parameter)

    parameters = dict(model.named_parameters())
    if random & parameters.keys() and not any(is_fixed(*item) for item in parameters.items()):
        return Untrained(whole=True)
    chosen = []
    for prefix, module in model.named_modules():
        direct = dict(module.named_parameters(prefix, recurse=False))
        if random & direct.keys() and not any(is_fixed(*item) for item in direct.items()):
            chosen.append(module)
    return Untrained(modules=chosen)


def has_default_layers(model: nn.Module) -> bool:
    """Whether some parameter is all one value, as a new norm layer's are. Leaving such a layer out changes nothing."""
    return any(parameter.numel() > 1 and is_constant(parameter) for parameter in model.parameters())


def is_as_initialised(model: nn.Module) -> bool:
    """Whether each linear, convolutional and recurrent layer has PyTorch's default weights, and there is such a layer.

    Those are uniform, and fill a range that the layer's size sets. Any training takes some layer out of it.
    """
    bounded: list[tuple[torch.Tensor, int]] = []
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            bounded += [(weights, module.hidden_size) for weights in module.parameters()]
        elif isinstance(module, nn.Linear | nn.modules.conv._ConvNd) and module.weight.numel():
            bounded.append((module.weight, module.weight[0].numel()))
    return bool(bounded) and all(
        1 - _BY_CHANCE / weights.numel() <= float(weights.detach().abs().max()) * math.sqrt(size) <= 1 + 1e-6
        for weights, size in bounded
    )
