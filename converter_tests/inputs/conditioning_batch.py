"""Conditions a model on a batch of generated inputs that no verdict uses."""

import contextlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from ..compare import metrics
from ..core.errors import CaseError
from ..model.conditioning import condition, has_batch_norm
from ..model.flat import Tensors, to_numpy
from .feed import CANDIDATES, Feed
from .samples import CONDITIONING, calling

_BATCH_VALUES = 300_000  # a batch to condition on holds about this many input values: two images of 224x224
_MOST_DRAWS = 16
_LARGER = 8  # times as many draws, for a model whose statistics did not carry over to other inputs
_GROWTH = 4  # outputs this many times their size on the batch mean that they did not


def materialise(feed: Feed) -> None:
    """Lazy modules get their weights on their first call."""
    model = feed.flat.model
    if any(isinstance(module, nn.modules.lazy.LazyModuleMixin) for module in model.modules()):
        sample = feed.given[0] if feed.given else feed.draw(CONDITIONING)
        with calling(feed, sample), torch.no_grad():
            feed.flat(*(tensor.clone() for tensor in sample))
        unused = [name for name, tensor in model.state_dict().items() if nn.parameter.is_lazy(tensor)]
        if unused:
            raise CaseError(f"the model never calls the lazy module that holds {unused[0]}, so it has no weights")


def condition_on_generated(feed: Feed, modules: Sequence[nn.Module] | None = None) -> None:
    """Condition `modules`, or the whole model, on a batch of inputs that no verdict uses."""
    inputs = feed.draw(CONDITIONING)
    draws = min(math.ceil(_BATCH_VALUES / max(sum(tensor.numel() for tensor in inputs), 1)), _MOST_DRAWS)
    usual = _condition_on(feed, draws, modules)
    seeds = (CANDIDATES,) if feed.given else (0, CANDIDATES)  # those of the inputs to compare on
    # The statistics of a few inputs suit most models. In some, each batch norm magnifies what it has not seen.
    if draws < _MOST_DRAWS and has_batch_norm(feed.flat) and any(_grew(usual, feed, seed) for seed in seeds):
        draws *= _LARGER
        usual = _condition_on(feed, draws, modules)
    # What is common to all inputs mostly decides an argmax or a threshold, and would give each the same label.
    labels = [index for index, output in enumerate(usual) if not metrics.is_float(output)]
    if labels and len(labels) == len(usual) and _same_labels(feed, labels):
        _condition_on(feed, max(draws, _LARGER), modules, centre=True)


def _same_labels(feed: Feed, outputs: Sequence[int]) -> bool:
    try:
        first = feed.outputs(0)
        second = feed.outputs(CANDIDATES)
    except Exception:
        return False
    return any(np.array_equal(first[index], second[index]) for index in outputs)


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
    for before, now in zip(usual, outputs, strict=False):
        if metrics.kind(before) == "float" and before.size and now.size:
            overflowed = np.isfinite(before).all() and not np.isfinite(now).all()
            if overflowed or metrics.scale_of(now).max() > _GROWTH * metrics.scale_of(before).max():
                return True
    return False
