"""Decides which of a model's weights are untrained, and conditions those."""

import contextlib
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from ...compare import metrics
from ...core.case import Case, SourceKind
from ...core.errors import CaseError, UsageError, describe
from ..flat import Tensors, to_numpy
from ..inputs.feed import CANDIDATES, Feed
from ..inputs.samples import CONDITIONING, calling
from ..loading import load_model
from .conditioning import condition, has_batch_norm, is_constant

_BATCH_VALUES = 300_000  # a batch to condition on holds about this many input values: two images of 224x224
_MOST_DRAWS = 16
_LARGER = 8  # times as many draws, for a model whose statistics did not carry over to other inputs
_GROWTH = 4  # outputs this many times their size on the batch mean that they did not


@dataclass(frozen=True)
class SecondBuild:
    """How a model differs from another build of it with another seed."""

    random: tuple[str, ...] = ()  # the tensors of its state dict that differ
    shared: bool = False  # the two hold the very same parameters, so changing these would change the user's own


def build_again(case: Case, model: nn.Module) -> SecondBuild:
    if case.model.source.kind is SourceKind.LIVE:
        return SecondBuild()
    with torch.random.fork_rng(devices=[]):
        other = load_model(case, seed=1).module
    other_state = other.state_dict()
    random = [
        name
        for name, tensor in model.state_dict().items()
        if isinstance(tensor, torch.Tensor) and not _same(tensor, other_state.get(name))
    ]
    return SecondBuild(tuple(random), bool({*map(id, model.parameters())} & {*map(id, other.parameters())}))


def materialise(feed: Feed) -> None:
    """Lazy modules get their weights on their first call."""
    model = feed.flat.model
    if any(isinstance(module, nn.modules.lazy.LazyModuleMixin) for module in model.modules()):
        sample = feed.given[0] if feed.given else feed.draw(CONDITIONING)
        with calling(feed, sample), torch.no_grad():
            feed.flat(*(tensor.clone() for tensor in sample))
        if unused := [name for name, tensor in model.state_dict().items() if nn.parameter.is_lazy(tensor)]:
            raise CaseError(f"the model never calls the lazy module that holds {unused[0]}, so it has no weights")


def try_building_again(case: Case, model: nn.Module) -> SecondBuild:
    """A model that can be built only once, as one that registers an operator, keeps its weights."""
    try:
        return build_again(case, model)
    except (Exception, SystemExit) as error:
        print(f"a second build failed, so the weights count as fixed: {describe(error)}")
        return SecondBuild(shared=True)


def _same(tensor: torch.Tensor, other: torch.Tensor | None) -> bool:
    if other is None or nn.parameter.is_lazy(other) or other.shape != tensor.shape:
        return False
    dense = [one if one.layout is torch.strided else one.to_dense() for one in (tensor, other)]
    return np.array_equal(to_numpy(dense[0]), to_numpy(dense[1]), equal_nan=True)


def require_fixed(case: Case, model: nn.Module) -> None:
    """An existing file can only match weights that do not change from one build to the next."""
    if random := build_again(case, model).random:
        raise UsageError(
            f"building {case.model.name} twice gives different weights ({random[0]}), so no file can match it. "
            "Give the weights that the file was converted from with --checkpoint."
        )


def untrained_modules(model: nn.Module, random: Collection[str]) -> list[nn.Module] | None:
    """Those whose parameters are all random or constant. None where that is the whole model.

    Beside a trained part, only layers with random parameters count: a constant there may have been learned.
    """
    random = set(random)

    def is_fixed(name: str, parameter: torch.Tensor) -> bool:
        return name not in random and not is_constant(parameter)

    parameters = dict(model.named_parameters())
    if random & parameters.keys() and not any(is_fixed(*item) for item in parameters.items()):
        return None
    chosen = []
    for prefix, module in model.named_modules():
        own = dict(module.named_parameters(prefix, recurse=False))
        if random & own.keys() and not any(is_fixed(*item) for item in own.items()):
            chosen.append(module)
    return chosen


def has_default_layers(model: nn.Module) -> bool:
    """Whether some parameter is all one value, as a new norm layer's are. Leaving such a layer out changes nothing."""
    return any(parameter.numel() > 1 and is_constant(parameter) for parameter in model.parameters())


def condition_on_generated(feed: Feed, modules: Sequence[nn.Module] | None = None) -> None:
    """Condition `modules`, or the whole model, on a batch of inputs that no verdict uses."""
    one = feed.draw(CONDITIONING)
    draws = min(math.ceil(_BATCH_VALUES / max(sum(tensor.numel() for tensor in one), 1)), _MOST_DRAWS)
    usual = _condition_on(feed, draws, modules)
    seeds = (CANDIDATES,) if feed.given else (0, CANDIDATES)  # those of the inputs to compare on
    # The statistics of a few inputs suit most models. In some, each batch norm magnifies what it has not seen.
    if draws < _MOST_DRAWS and has_batch_norm(feed.flat) and any(_grew(usual, feed, seed) for seed in seeds):
        usual = _condition_on(feed, draws := draws * _LARGER, modules)
    # What is common to all inputs mostly decides an argmax or a threshold, and would give each the same label.
    labels = [index for index, output in enumerate(usual) if not metrics.is_float(output)]
    if labels and len(labels) == len(usual) and _same_labels(feed, labels):
        _condition_on(feed, max(draws, _LARGER), modules, centre=True)


def _same_labels(feed: Feed, outputs: Sequence[int]) -> bool:
    try:
        one, other = feed.outputs(0), feed.outputs(CANDIDATES)
    except Exception:
        return False
    return any(np.array_equal(one[index], other[index]) for index in outputs)


def condition_if_sound(feed: Feed, modules: Sequence[nn.Module] | None) -> bool:
    """False if the model did not survive: a parameter may have to be positive, for one. It is then spoilt."""

    def runs() -> bool:
        try:
            return not any(np.isnan(output).any() for output in feed.outputs(CONDITIONING))
        except Exception:
            return False

    ran = runs()
    try:
        condition_on_generated(feed, modules)
    except CaseError:
        if ran:
            return False
        raise
    return not ran or runs()


def _condition_on(
    feed: Feed, draws: int, modules: Sequence[nn.Module] | None, centre: bool = False
) -> list[np.ndarray]:
    def run(batch: Tensors) -> list[np.ndarray]:
        feed.known.clear()
        outputs = condition(feed.flat.model, lambda: feed.flat(*(tensor.clone() for tensor in batch)), modules, centre)
        return [to_numpy(output) for output in outputs]

    inputs = [feed.draw(CONDITIONING + number) for number in range(draws)]
    if draws > 1:
        # Not every model takes a batch, and not every input has one.
        with contextlib.suppress(Exception):
            return run(tuple(map(torch.cat, zip(*inputs, strict=True))))
    with calling(feed, inputs[0]):
        return run(inputs[0])


def _grew(usual: Sequence[np.ndarray], feed: Feed, seed: int) -> bool:
    try:
        outputs = feed.outputs(seed)
    except Exception:
        return False
    return any(
        np.isfinite(a).all() > np.isfinite(b).all() or metrics.scale_of(b).max() > _GROWTH * metrics.scale_of(a).max()
        for a, b in zip(usual, outputs, strict=False)
        if metrics.kind(a) == "float" and a.size and b.size
    )
