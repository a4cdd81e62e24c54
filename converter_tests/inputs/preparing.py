"""A model with its final weights, and a supply of inputs for it. Every call gives the same."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from torch import nn

from ..compare.tolerance import SAMPLE_FLOOR, Rule
from ..core.case import Case
from ..core.errors import UsageError
from ..core.finding import Finding, FindingKind, Severity
from ..core.model_settings import Matching, Weights
from ..model import untrained
from ..model.fingerprint import digest_of, weights_of
from ..model.loading import load_model
from ..sources.built import Built
from .conditioning_batch import condition_if_sound, condition_on_generated, materialise
from .feed import Feed, make_feed
from .input_size import choose_input_size
from .samples import choose_style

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


def prepare(case: Case, reserve: Callable[[int], None] = lambda weight_bytes: None) -> Prepared:
    """`reserve` is told the size of the weights before any heavy work, and may wait for the memory."""
    built = load_model(case)
    model = built.module
    size = choose_input_size(case, built)
    feed = make_feed(model, replace(built.hints, shapes=size.shapes), case.recipe)
    materialise(feed)
    reserve(sum(parameter.nbytes for parameter in model.parameters()))
    if not case.procedure.converts and case.weights is Weights.UNTOUCHED and not case.recipe.checkpoint:
        untrained.require_fixed_weights(case, model)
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
        is_initial=(case.self_contained and not case.recipe.checkpoint) or untrained.is_as_initialised(model),
        findings=(*built.findings, *size.findings),
    )
    if case.weights is Weights.AUTO:
        return _conditioned_if_untrained(case, prepared)
    if case.weights is Weights.CONDITIONED:
        if not case.model.in_catalogue and untrained.try_building_again(case, model).shared:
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
    found = untrained.find_untrained(model, untrained.try_building_again(case, model).random)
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
