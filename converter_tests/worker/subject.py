"""The build stage: a model ready to convert, the inputs to compare on, and what PyTorch returns for them."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import nn

from ..compare.tolerance import SAMPLE_FLOOR, Rule, usual
from ..compare.verdict import Origin, judge
from ..core import resources
from ..core.artifact import Port
from ..core.case import Case, Mode, Weights
from ..core.errors import CaseError, UsageError, some, suggest
from ..core.files import shown
from ..core.result import Status, Visibility
from ..targets.interface import Model
from . import process
from .feedback import Steps, plan_steps
from .fingerprint import digest_of, fingerprint, weights_of
from .flat import Flat, Tensors, positional_names, tensors_in, to_numpy
from .inputs import labels
from .inputs.feed import Feed, make_feed
from .inputs.probes import MAX_PROBES, add_probes
from .inputs.samples import CALIBRATION, Samples, choose_samples, choose_style, same
from .inputs.sequences import find_state
from .loading import load_model
from .needs import Axes, Needs
from .state import Snapshot
from .toolchain import Toolchain
from .weights import untrained, visibility

_REDUCED_INPUTS = 8  # enough to tell the part of an output that depends on the input from the rest
_CALIBRATION_INPUTS = 16


@dataclass
class Subject:
    flat: Flat | None  # None once released
    names: tuple[str, ...]
    samples: list[Tensors]  # ordinary ones, then probes. The first is the one that the converter traces
    expected: list[list[np.ndarray]]
    origins: list[Origin]
    rule: Rule
    input_names: tuple[str, ...] = ()
    state: tuple[str, ...] = ()  # what the model remembers. If anything, the samples are consecutive calls
    weights: Weights = Weights.UNTOUCHED
    replaced_weights: str = ""  # a digest of a user's own, where they were conditioned
    visibility: Visibility | None = None
    may_be_untrained: bool = False  # it has weights that were not conditioned, and nothing vouches for them
    hides_layers: bool = False  # those weights would let a fault pass
    calibration: list[Tensors] = field(default_factory=list)
    calibration_order: list[str] = field(default_factory=list)
    dynamic_axes: Axes = field(default_factory=dict)
    labels: list[set[int]] = field(default_factory=list)  # the right classes of the first samples
    notes: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    source: str = ""  # of a generated model, as Python
    selected: tuple[int, ...] | None = None  # the places of the model's outputs that are compared, if not all
    layouts: dict[str, str] = field(default_factory=dict)  # of the tensors that have their own, by name
    steps: Steps | None = None

    @classmethod
    def of(cls, flat: Flat, samples: Samples, rule: Rule, **more: Any) -> Subject:
        lists = samples.inputs, samples.expected, samples.origins
        return cls(flat, flat.output_names, *lists, rule, flat.input_names, flat.state, **more)

    @property
    def model(self) -> Flat:
        assert self.flat is not None
        return self.flat

    @property
    def ordinary(self) -> int:
        """How many of the samples are not probes."""
        return sum(not origin.probe for origin in self.origins)

    @property
    def inputs(self) -> tuple[Port, ...]:
        return self._ports(self.input_names, self.samples[0])

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self._ports(self.names, self.expected[0])

    def _ports(self, names: Iterable[str], tensors: Iterable[Any]) -> tuple[Port, ...]:
        return tuple(
            Port(name, tuple(x.shape), self.layouts.get(name, ""), dtype=str(x.dtype).removeprefix("torch."))
            for name, x in zip(names, tensors, strict=True)
        )

    def to_convert(self) -> Model:
        """With a copy of the first input to trace."""
        example = tuple(tensor.clone() for tensor in self.samples[0])
        return Model(self.model, example, self.inputs, self.outputs, self.dynamic_axes, self.calibration)

    def arrays(self, sample: int) -> list[np.ndarray]:
        return [to_numpy(tensor) for tensor in self.samples[sample]]

    def fingerprint(self) -> str:
        return fingerprint(
            self.model, [*self.samples, *self.calibration], self.expected, (self.rule, self.replaced_weights)
        )


@dataclass(frozen=True)
class Prepared:
    feed: Feed
    rule: Rule
    weights: Weights  # never AUTO
    replaced: str = ""  # a digest of the user's weights that conditioning replaced
    note: str = ""  # on what was done to a user's weights
    partly: bool = False  # only some layers were conditioned
    source: str = ""
    origin_notes: tuple[str, ...] = ()  # on where the weights came from


def prepare(case: Case) -> Prepared:
    """The model with its final weights. Every call gives the same."""
    built = load_model(case)
    model, hints = built.module, built.hints
    feed = make_feed(model, hints, case.recipe)
    untrained.materialise(feed)
    if not case.model.source.hunts:
        process.reserve(resources.memory_for(sum(parameter.nbytes for parameter in model.parameters())))
    if case.existing and case.weights is Weights.UNTOUCHED and not case.recipe.checkpoint:
        untrained.require_fixed(case, model)
    if hints.exact:
        feed.styles = [lambda seed: feed.given[0]]
    elif not hints.shapes or feed.given:
        choose_style(feed)
    criteria = case.criteria
    declared = hints.unordered or bool(getattr(model, "unordered_outputs", False))
    unordered = declared if criteria.compare is Mode.AUTO else criteria.compare is Mode.ROWS
    rule = Rule(criteria.rtol, criteria.atol, unordered, row_axes=_row_axes(model) if unordered else ())
    if hints.exact:
        rule = replace(rule, stored=True, floor=SAMPLE_FLOOR)
    prepared = Prepared(feed, rule, case.weights, source=built.source, origin_notes=built.notes)
    if case.weights is Weights.AUTO:
        return _condition_if_untrained(case, prepared)
    if case.weights is Weights.CONDITIONED:
        if not case.model.in_catalogue and untrained.try_building_again(case, model).shared:
            feed.flat.model = copy.deepcopy(model)
        untrained.condition_on_generated(feed)
    return prepared


def _condition_if_untrained(case: Case, prepared: Prepared) -> Prepared:
    feed, model = prepared.feed, prepared.feed.flat.model
    modules = untrained.untrained_modules(model, untrained.try_building_again(case, model).random)
    if modules == []:
        return replace(prepared, weights=Weights.UNTOUCHED)
    replaced = digest_of(weights_of(model))
    if not untrained.condition_if_sound(feed, modules):
        note = (
            "its weights are untrained, but stay as they are: PyTorch gives no finite output once they are conditioned"
        )
        return replace(prepare(replace(case, recipe=replace(case.recipe, weights=Weights.UNTOUCHED))), note=note)
    names = [name for name, module in model.named_modules() if modules and module in modules]
    which = f"the weights of {some(names, 4)}" if modules else "its weights"
    note = f"{which} change from one build to the next, so they count as untrained and were conditioned"
    return replace(prepared, weights=Weights.CONDITIONED, replaced=replaced, note=note, partly=bool(modules))


def _row_axes(model: nn.Module) -> tuple[tuple[str, int], ...]:
    declared = getattr(model, "row_axis", None)
    axes = dict(declared) if isinstance(declared, Mapping) else {} if declared is None else {"": declared}
    if not all(isinstance(name, str) and type(axis) is int for name, axis in axes.items()):
        raise UsageError(f"row_axis must be an axis, or a dict of axes by output name, not {declared!r}")
    return tuple(axes.items())


def build(case: Case, tools: Toolchain) -> Subject:
    prepared, needs = prepare(case), Needs(case, tools)
    feed, rule, flat = prepared.feed, prepared.rule, prepared.feed.flat
    flat.initial = Snapshot(flat.model)
    samples = choose_samples(feed, rule, _REDUCED_INPUTS if needs.reduced else 2, bool(case.recipe.labels))
    if unknown := {name for name, _ in rule.row_axes} - {"", *flat.output_names}:
        hint = suggest(min(unknown), flat.output_names) or f" They are: {some(flat.output_names)}"
        raise UsageError(f"row_axis names no output: {min(unknown)}.{hint}")
    left_out = _select_outputs(flat, samples, needs)
    if not case.model.in_catalogue:
        _require_repeatable(flat, samples, rule)
    samples = find_state(flat, samples, rule)
    steps = plan_steps(flat, samples, case.recipe.feedback) if case.recipe.feedback else None
    subject = Subject.of(flat, samples, rule, weights=prepared.weights, replaced_weights=prepared.replaced)
    subject.notes += filter(None, [*prepared.origin_notes, prepared.note])
    subject.unchecked += left_out
    subject.source, subject.selected, subject.steps = prepared.source, flat.selected, steps
    subject.layouts = needs.layouts((*subject.inputs, *subject.outputs), flat.in_objects)
    if flat.state:
        subject.notes.append(f"it keeps state in {some(flat.state)}, so the inputs were compared as consecutive calls")
    elif flat.changed:
        subject.unchecked.append(f"long sequences: each call changes {some(flat.changed)}, to no effect in a short one")
    axes = subject.dynamic_axes = needs.dynamic_axes(subject.inputs)
    _require_fixed_sizes(samples, axes, flat.input_names)
    if case.recipe.probes and needs.budget is not None:
        subject.unchecked.append("probes, since without its float file a quantized one is sound only within its ranges")
    elif case.recipe.probes and not rule.stored:
        _probe(subject, samples, axes, case)
    subject.unchecked += _never_varied(subject, axes)
    if flat.ignored:
        subject.unchecked.append(f"outputs that are not tensors: {some(flat.ignored)}")
    if not case.only_probe and not case.model.source.hunts:
        _look(subject, samples, case, needs, prepared)
    has_weights = next(flat.parameters(), None) is not None
    if needs.reduced and has_weights and not feed.given and prepared.weights is not Weights.CONDITIONED:
        subject.notes.append("generated inputs say little about trained weights in reduced precision: give --input")
    if needs.calibration:
        _add_calibration(subject, case, feed, prepared.weights is Weights.CONDITIONED and not prepared.partly)
    subject.notes += feed.reader.notes
    subject.unchecked += feed.reader.passed_over
    if case.existing and not needs.reduced and (case.criteria.min_snr or case.criteria.max_flips):
        subject.unchecked.append("--min-snr and --max-flips, which do not apply: the file got the strict rule instead")
    if needs.budget is not None and (rule.rtol, rule.atol) != (None, None):
        subject.unchecked.append("--rtol and --atol, which do not apply: the file is quantized, so it got a budget")
    if case.recipe.labels:
        count = labels.class_count(subject.expected[0][0])
        subject.labels = labels.read_labels(case.recipe, feed.files, count, subject.unchecked)
    return subject


def rebuild(case: Case, subject: Subject) -> Flat:
    """The subject's model anew, since the converter may have changed it and it has been freed."""
    flat = prepare(case).feed.flat
    flat.initial, flat.state = Snapshot(flat.model), subject.state
    if subject.selected is not None:
        flat.select(subject.selected)
    return flat


def _select_outputs(flat: Flat, samples: Samples, needs: Needs) -> list[str]:
    """Keep those that are to be compared. Returns a line on the others, if there are any."""
    places, words = needs.outputs(flat.output_names, flat.in_objects)
    if not (others := [name for place, name in enumerate(flat.output_names) if place not in places]):
        return []
    flat.select(places)
    samples.expected[:] = [[outputs[place] for place in places] for outputs in samples.expected]
    return [f"the outputs {words}: {some(others)}"]


def _require_repeatable(flat: Flat, samples: Samples, rule: Rule) -> None:
    strict = replace(rule, rtol=1e-5, atol=None, stored=True)
    again = judge(flat.output_names, samples.expected[:1], [flat.evaluate(samples.inputs[0])], strict)
    if again.status is not Status.PASS:
        raise CaseError(
            "the model is random even in eval mode, or keeps state outside its modules: PyTorch gives two results for "
            "one input, so no converter is to blame. Look for F.dropout without training=self.training, torch.rand, "
            f"or a global variable.\n{again.message.splitlines()[0]}"
        )


def _require_fixed_sizes(samples: Samples, axes: Axes, names: Sequence[str]) -> None:
    first = samples.inputs[0]
    for sample, origin in zip(samples.inputs[1:], samples.origins[1:], strict=True):
        for index, (traced, other) in enumerate(zip(first, sample, strict=True)):
            differing = {axis for axis, (a, b) in enumerate(zip(traced.shape, other.shape, strict=False)) if a != b}
            if traced.ndim != other.ndim or differing - axes.get(index, {}).keys():
                raise UsageError(
                    f"the inputs differ in shape, {tuple(traced.shape)} {samples.origins[0].words} and "
                    f"{tuple(other.shape)} {origin.words}, on an axis that the target does not export as dynamic. "
                    f"On onnx and litert, add the option dynamic=[{names[index]}:{min(differing, default=0)}]"
                )


def _probe(subject: Subject, samples: Samples, axes: Axes, case: Case) -> None:
    probing = add_probes(samples, subject.model, axes, case.only_probe)
    if probing.fixed_axes and not case.existing:
        label, error = probing.fixed_axes[0]
        raise UsageError(f"{label} cannot be dynamic: PyTorch itself fails at other sizes: {error}")
    if probing.invalid:
        print(f"not probed, since PyTorch itself gives no result there: {'; '.join(probing.invalid)}")
    if probing.invalid and subject.ordinary == len(samples.inputs):
        subject.unchecked.append("probes, since PyTorch itself gives no result on any of them")
    if probing.left_out:
        subject.unchecked.append(f"{probing.left_out} probes, which are past the limit of {MAX_PROBES} or of 1 GiB")


def _never_varied(subject: Subject, axes: Axes) -> list[str]:
    first, names = subject.samples[0], subject.input_names
    values = [
        f"`{name}`"
        for index, name in enumerate(names)
        if first[index].numel() and all(same(first[index : index + 1], s[index : index + 1]) for s in subject.samples)
    ]
    sizes = [
        f"axis {axis} of `{names[index]}`"
        for index in axes
        for axis in axes[index]
        if len({sample[index].shape[axis] for sample in subject.samples}) == 1
    ]
    lines = [f"inputs that never varied: {some(values)}; give examples that differ there"] if values else []
    return [*lines, f"dynamic axes that had only one size: {some(sizes)}"] if sizes else lines


def _look(subject: Subject, samples: Samples, case: Case, needs: Needs, prepared: Prepared) -> None:
    """Measure what the comparison can see, and decide whether that is enough."""
    rules = [subject.rule] * len(subject.names)
    if needs.budget is not None:
        outputs = map(usual, zip(*samples.expected, strict=True))
        noise = [one.varying * 10 ** (-needs.budget / 20) if one else 0.0 for one in outputs]
        rules = [replace(subject.rule, rtol=0.0, atol=level) if level else subject.rule for level in noise]
    sight = visibility.measure(subject.model, samples, rules)
    subject.visibility = sight.visibility
    own_weights = prepared.weights is not Weights.CONDITIONED or prepared.partly
    if case.weights is Weights.AUTO and own_weights and not needs.reduced:
        subject.may_be_untrained = next(subject.model.parameters(), None) is not None
        subject.hides_layers = sight.faint or untrained.has_default_layers(subject.model)


def _add_calibration(subject: Subject, case: Case, feed: Feed, may_generate: bool) -> None:
    if case.recipe.calibration:
        read = feed.reader.read(case.recipe.calibration, "--calibration")
        for file, _, (args, kwargs) in read:
            named = {**dict(zip(positional_names(feed.flat.model), args, strict=False)), **kwargs}
            by_name = named.keys() == set(feed.flat.input_names)
            sample = tuple(named[name] for name in feed.flat.input_names) if by_name else tensors_in((args, kwargs))
            if [tensor.shape for tensor in sample] != [tensor.shape for tensor in subject.samples[0]]:
                raise UsageError(
                    f"the calibration data in {shown(file)} does not have the shapes of the model's inputs"
                )
            subject.calibration.append(sample)
        subject.calibration_order = [shown(file) for file, _, _ in read]
        if shared := {file for file, _, _ in read} & set(feed.files):
            subject.notes.append(f"{len(shared)} inputs were also calibrated on, which flatters the figures")
    elif may_generate:
        seeds = range(CALIBRATION, CALIBRATION + _CALIBRATION_INPUTS)
        subject.calibration = [feed.draw(seed) for seed in seeds]
        subject.calibration_order = [f"generated, seeds {seeds[0]} to {seeds[-1]}"]
    else:
        raise UsageError(
            "int8 needs real data to calibrate trained weights on: give --calibration. "
            "Generated data will do only with --weights conditioned."
        )
