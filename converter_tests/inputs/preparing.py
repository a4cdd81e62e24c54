"""A model with its final weights, and a supply of inputs for it. Every call gives the same."""

import contextlib
import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from ..compare import metrics
from ..compare.tolerance import SAMPLE_FLOOR, Rule
from ..core.case import Case
from ..core.errors import CaseError, UsageError
from ..core.finding import Finding, FindingKind, Severity
from ..core.model_settings import Matching, Weights
from ..model.fingerprint import digest_of, weights_of
from ..model.flat import Tensors, to_numpy
from ..model.loading import load_model
from ..model.weights import (
    condition,
    find_untrained,
    has_batch_norm,
    is_as_initialised,
    require_fixed_weights,
    try_building_again,
)
from ..sources.built import Built
from .feed import CANDIDATES, Feed, make_feed
from .input_size import Shapes, choose_input_size
from .samples import CONDITIONING, calling, choose_style

# Conditions a model on a batch of generated inputs that no verdict uses.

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


CONDITIONED = FindingKind(
    "conditioned",
    Severity.NOTE,
    "its weights change from one build to the next, so they count as untrained and were conditioned",
)
PARTLY_CONDITIONED = FindingKind(
    "partly-conditioned",
    Severity.NOTE,
    "the weights of {modules:4} change from one build to the next, so they count as untrained and were conditioned",
)
NOT_CONDITIONED = FindingKind(
    "not-conditioned",
    Severity.NOTE,
    "its weights are untrained, but stay as they are: PyTorch gives no finite output once they are conditioned",
)


@dataclass(frozen=True)
class Prepared:
    feed: Feed
    rule: Rule
    weights: Weights  # never AUTO
    replaced: str = ""  # a digest of the user's weights that conditioning replaced
    partly: bool = False  # only some layers were conditioned
    source: str = ""  # of a generated model, as Python
    is_plain: bool = False  # only louder input is worth a probe
    is_initial: bool = False  # its weights are known to be as they were initialised
    findings: tuple[Finding, ...] = ()  # on where the weights came from, and what was done to them

    @property
    def has_own_weights(self) -> bool:
        has_weights = next(self.feed.flat.parameters(), None) is not None
        return has_weights and (self.weights is not Weights.CONDITIONED or self.partly)

    @property
    def is_trained(self) -> bool:
        """Weights that are the same in every build count as trained."""
        return self.has_own_weights and self.weights is not Weights.CONDITIONED and not self.is_initial


def prepare(
    case: Case, reserve: Callable[[int], None] = lambda weight_bytes: None, file_shapes: Shapes = ()
) -> Prepared:
    """`reserve` is told the size of the weights before any heavy work, and may wait for the memory.

    `file_shapes` are the readings of the image that a file from elsewhere takes.
    """
    built = load_model(case)
    model = built.module
    size = choose_input_size(case, built)
    feed = make_feed(model, replace(built.hints, shapes=size.shapes), case.recipe, file_shapes)
    materialise(feed)
    reserve(sum(parameter.nbytes for parameter in model.parameters()))
    if not case.procedure.converts and case.weights is Weights.UNTOUCHED and not case.recipe.checkpoint:
        require_fixed_weights(case, model)
    if built.hints.exact:
        feed.styles = [lambda seed: feed.given[0]]
    elif not built.hints.shapes or feed.given:
        choose_style(feed)
    prepared = Prepared(
        feed,
        _rule(case, built),
        case.weights,
        source=built.source,
        is_plain=size.is_plain,
        is_initial=(case.self_contained and not case.recipe.checkpoint) or is_as_initialised(model),
        findings=(*built.findings, *size.findings),
    )
    if case.weights is Weights.AUTO:
        return _conditioned_if_untrained(case, prepared)
    if case.weights is Weights.CONDITIONED:
        if not case.model.in_catalogue and try_building_again(case, model).shared:
            feed.flat.model = copy.deepcopy(model)
        condition_on_generated(feed)
    return prepared


def _rule(case: Case, built: Built) -> Rule:
    criteria = case.criteria
    unordered = criteria.compare is Matching.ROWS
    if criteria.compare is Matching.AUTO:
        unordered = built.hints.unordered or bool(getattr(built.module, "unordered_outputs", False))
    rule = Rule(criteria.rtol, criteria.atol, unordered, row_axes=_row_axes(built.module) if unordered else ())
    return replace(rule, needs_variation=False, floor=SAMPLE_FLOOR) if built.hints.exact else rule


def _row_axes(model: nn.Module) -> tuple[tuple[str, int], ...]:
    declared = getattr(model, "row_axis", None)
    if declared is None:
        return ()
    axes = dict(declared) if isinstance(declared, Mapping) else {"": declared}
    if not all(isinstance(name, str) and type(axis) is int for name, axis in axes.items()):
        raise UsageError(f"row_axis must be an axis, or a dict of axes by output name, not {declared!r}")
    return tuple(axes.items())


def _conditioned_if_untrained(case: Case, prepared: Prepared) -> Prepared:
    model = prepared.feed.flat.model
    found = find_untrained(model, try_building_again(case, model).random)
    if not (found.whole or found.modules):
        return replace(prepared, weights=Weights.UNTOUCHED)
    replaced = digest_of(weights_of(model))
    if not condition_if_sound(prepared.feed, list(model.modules()) if found.whole else found.modules):
        unspoilt = prepare(replace(case, recipe=replace(case.recipe, weights=Weights.UNTOUCHED)))
        return replace(unspoilt, is_initial=True, findings=(*unspoilt.findings, NOT_CONDITIONED()))
    names = [name for name, module in model.named_modules() if module in found.modules]
    finding = CONDITIONED() if found.whole else PARTLY_CONDITIONED(modules=names)
    findings = (*prepared.findings, finding)
    return replace(prepared, weights=Weights.CONDITIONED, replaced=replaced, partly=not found.whole, findings=findings)
