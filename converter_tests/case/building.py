"""The build stage: from a case to its subject, with the model's weights, its samples and PyTorch's outputs."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ..compare.budget import default_budget
from ..compare.tolerance import Rule, usual
from ..core import resources
from ..core.artifact import Precision
from ..core.case import Case
from ..core.errors import CaseError, UsageError, some, suggest
from ..core.finding import Finding, FindingKind, Severity
from ..core.model_settings import Weights
from ..core.sample import Sample, StreamedInput, by_output
from ..core.syntax import require_named
from ..inputs.feed import Feed
from ..inputs.input_size import Shapes
from ..inputs.preparing import Prepared, prepare
from ..inputs.probes import MAX_PROBES, make_probes
from ..inputs.samples import choose_samples, generate_calibration, read_calibration, same
from ..inputs.sequences import find_state, plan_steps, single_steps
from ..inputs.training_statistics import compare_with_training
from ..model import visibility
from ..model.evaluation import Decoder
from ..model.flat import Flat
from ..model.heads import Decoding, end_at
from ..model.randomness import random_lines
from ..model.state import Snapshot
from ..model.subject import Subject, WeightsInUse
from ..model.weights import has_default_layers
from ..verdict.answers import read_in_blocks, with_pytorchs_side
from ..verdict.strict import judge
from . import process
from .evaluating import with_evaluation
from .external import ExternalFile
from .halving import can_be_halved, halved
from .origin import Origin
from .screening import with_samples

_REDUCED_INPUTS = 8  # enough to tell the part of an output that depends on the input from the rest

OUTPUTS_LEFT_OUT = FindingKind("outputs-left-out", Severity.UNCHECKED, "the outputs that --outputs leaves out: {names}")
OUTPUTS_ABSENT = FindingKind("outputs-absent", Severity.UNCHECKED, "the outputs that the file does not have: {names}")
NOT_TENSORS = FindingKind("outputs-not-tensors", Severity.UNCHECKED, "outputs that are not tensors: {names}")
HAS_STATE = FindingKind(
    "has-state", Severity.NOTE, "it keeps state in {names}, so the inputs were compared as consecutive calls"
)
SLOW_STATE = FindingKind(
    "slow-state", Severity.UNCHECKED, "long sequences: each call changes {names}, to no effect in a short one"
)
NO_VALID_PROBE = FindingKind(
    "no-valid-probe", Severity.UNCHECKED, "probes, since PyTorch itself gives no result on any of them"
)
INVALID_PROBES = FindingKind(
    "invalid-probes", Severity.UNCHECKED, "the probes on which PyTorch itself gives no result: {inputs:;}"
)
PROBES_PAST_LIMIT = FindingKind(
    "probes-past-limit", Severity.UNCHECKED, "{count} probes, which are past the limit of {limit} or of 1 GiB"
)
NEVER_VARIED = FindingKind(
    "never-varied", Severity.UNCHECKED, "inputs that never varied: {names}; give examples that differ there"
)
ONE_SIZE = FindingKind("one-size", Severity.UNCHECKED, "dynamic axes that had only one size: {axes}")
BUDGET_IDLE = FindingKind(
    "budget-idle",
    Severity.UNCHECKED,
    "--min-snr and --max-flips, which do not apply: the file got the strict rule instead",
)
TOLERANCES_IDLE = FindingKind(
    "tolerances-idle",
    Severity.UNCHECKED,
    "--rtol and --atol, which do not apply: the file is quantized, so it got a noise limit",
)


def build(case: Case, origin: Origin, defers_probes: bool = False) -> Subject:
    """With `defers_probes`, those and the visibility are left to `Subject.complete`. A wrong file may need neither."""
    prepared = prepare_for(case, _file_shapes(origin))
    task_decides = origin.tools.is_reduced and prepared.is_trained and prepared.feed.are_real
    subject = _ordinary_subject(case, origin, prepared, task_decides)
    # Bad labels and files are refused before the slow steps.
    if task_decides or case.recipe.labels:
        subject = with_evaluation(subject, case, prepared.feed, task_decides)
    is_calibrated = origin.tools.quantizes and origin.tools.precision is Precision.INT8
    shares_inputs = is_calibrated and task_decides and not subject.state and _has_one_set(case, prepared.feed)
    if shares_inputs and can_be_halved(subject):
        subject = halved(subject)
    elif is_calibrated:
        subject = _with_calibration(subject, case, prepared)
    _require_readable(subject, [*prepared.feed.further, *subject.calibration])
    if not task_decides:
        subject = _with_further(subject, case, prepared.feed)
    if prepared.weights is not Weights.CONDITIONED:
        calibration = () if shares_inputs else subject.calibration_calls
        unlike = compare_with_training(prepared.feed, calibration, case.criteria)
        # Beside weights that look untrained, statistics count only if some preparation fits them.
        subject = _adding(subject, (one for one in unlike if prepared.is_trained or one.data.get("flags")))
    reader = prepared.feed.reader
    subject = _adding(subject, [*prepared.feed.findings, *reader.findings, *reader.hints.cut_inputs()])
    complete = functools.partial(_with_probes_and_visibility, subject, case, origin, prepared)
    return replace(subject, complete=complete) if defers_probes and not subject.state else complete()


def _with_probes_and_visibility(subject: Subject, case: Case, origin: Origin, prepared: Prepared) -> Subject:
    if case.recipe.probes and subject.rule.needs_variation:
        subject = _with_probes(subject, case, origin, prepared.is_plain)
    if not (case.only_probe or case.procedure.is_hunt):
        subject = _with_visibility(subject, case, origin, prepared)
    return _adding(subject, _limits(subject, case, origin, prepared))


def _file_shapes(origin: Origin) -> Shapes:
    return origin.image_shapes if isinstance(origin, ExternalFile) else ()


def prepare_for(case: Case, file_shapes: Shapes) -> Prepared:
    """Prepare the model to take the size of a file from elsewhere, and to end where that file does."""
    prepared = prepare(case, functools.partial(_reserve, case), file_shapes)
    if not (case.existing and case.existing.heads):
        return prepared
    feed = prepared.feed
    own = Decoder(*case.recipe.decode) if case.recipe.decode else None
    feed.decoder = Decoding(feed.flat, feed.given[0] if feed.given else feed.draw(0), case.existing.heads, own)
    end_at(feed.flat, case.existing.heads)
    feed.known.clear()
    return replace(prepared, rule=replace(prepared.rule, unordered=False, row_axes=()))


def _has_one_set(case: Case, feed: Feed) -> bool:
    """Whether `convert` has only one set of real inputs, to calibrate on and to judge by."""
    recipe = case.recipe
    return case.is_shipped and (not recipe.calibration or (recipe.calibration == recipe.input and bool(feed.files)))


def _require_readable(subject: Subject, streamed: Sequence[StreamedInput]) -> None:
    for _ in read_in_blocks(subject, process.counted(streamed), process.threads()):
        pass


def _with_further(subject: Subject, case: Case, feed: Feed) -> Subject:
    replayed = [one for one in feed.further if one.id == case.also_held]
    subject = with_samples(subject, next(with_pytorchs_side(subject, replayed, threads=1), []))
    return replace(subject, further=feed.further)


def _adding(subject: Subject, findings: Iterable[Finding]) -> Subject:
    return replace(subject, findings=(*subject.findings, *findings))


def _reserve(case: Case, weight_bytes: int) -> None:
    if not case.procedure.is_hunt:
        process.reserve(resources.memory_for(weight_bytes))


def _ordinary_subject(case: Case, origin: Origin, prepared: Prepared, task_decides: bool) -> Subject:
    """Return the subject with its ordinary samples, and with what the file asks of its tensors."""
    flat = prepared.feed.flat
    rule = prepared.rule
    flat.initial = Snapshot(flat.model)
    count = _REDUCED_INPUTS if origin.tools.is_reduced else 2

    def are_consecutive() -> bool:
        return not task_decides and bool(flat.changed or case.recipe.feedback)

    samples = choose_samples(prepared.feed, rule, count, bool(case.recipe.labels), holds_all=are_consecutive)
    _require_outputs("row_axis", dict(rule.row_axes), flat.output_names)
    samples, left_out = _select_outputs(flat, samples, case, origin)
    if origin.tools.is_reduced:
        _require_outputs("--min-snr", dict(case.criteria.min_snr), flat.output_names)
    if not case.model.in_catalogue:
        _require_repeatable(flat, samples[0], rule)
    samples = find_state(flat, samples, rule)
    steps = plan_steps(flat, samples, case.recipe.feedback) if case.recipe.feedback else None
    if steps:
        samples += single_steps(steps)
    rebuild = functools.partial(_rebuild, case, _file_shapes(origin), flat.state, flat.selected)
    subject = Subject.of(flat, rebuild, samples, rule)
    subject = replace(subject, layouts=origin.layouts((*subject.inputs, *subject.outputs), flat.in_objects))
    subject = replace(
        subject,
        dynamic_axes=origin.dynamic_axes(subject.inputs),
        weights=WeightsInUse(
            prepared.weights,
            prepared.replaced,
            are_trained=prepared.is_trained,
            lack_real_inputs=prepared.has_own_weights and not prepared.feed.are_real,
        ),
        steps=steps,
        preprocessing=prepared.feed.reader.preprocessing,
        source=prepared.source,
        findings=(*prepared.findings, *left_out),
    )
    for sample in samples:
        subject.require_fitting(sample)
    if flat.state:
        return _adding(subject, [HAS_STATE(names=list(flat.state))])
    return _adding(subject, [SLOW_STATE(names=list(flat.changed))] if flat.changed else [])


def _rebuild(case: Case, file_shapes: Shapes, state: tuple[str, ...], selected: Sequence[int] | None) -> Flat:
    flat = prepare_for(case, file_shapes).feed.flat
    flat.initial = Snapshot(flat.model)
    flat.state = state
    if selected is not None:
        flat.select(selected)
    return flat


def _require_outputs(setting: str, given: Iterable[str], names: Sequence[str]) -> None:
    unknown = set(given) - {"", *names}
    if unknown:
        hint = suggest(min(unknown), names) or f" They are: {some(names)}"
        raise UsageError(f"{setting} names no output: {min(unknown)}.{hint}")


def _select_outputs(
    flat: Flat, samples: list[Sample], case: Case, origin: Origin
) -> tuple[list[Sample], list[Finding]]:
    """Keep only the outputs that are to be compared, in the model and in the samples."""
    names = flat.output_names
    chosen = {place for name in case.recipe.outputs for place in require_named(name, names, "--outputs", "output")}
    places = sorted(chosen) or origin.outputs(names, flat.in_objects)
    others = [name for place, name in enumerate(names) if place not in places]
    if not others:
        return samples, []
    flat.select(places)
    samples = [replace(sample, expected=[sample.expected[place] for place in places]) for sample in samples]
    return samples, [OUTPUTS_LEFT_OUT(names=others) if chosen else OUTPUTS_ABSENT(names=others)]


def _require_repeatable(flat: Flat, first: Sample, rule: Rule) -> None:
    strict = replace(rule, rtol=1e-5, atol=None)
    again = judge(flat.output_names, [replace(first, label="")], [flat.evaluate(first.inputs)], strict)
    if again.has_fault:
        lines = [f"the two calls begin to differ at {line}" for line in random_lines(flat, first.inputs)]
        advice = "Look for F.dropout without training=self.training, torch.rand, or a global variable"
        raise CaseError(
            "the model is random even in eval mode, or keeps state outside its modules: PyTorch gives two results for "
            "one input, so no converter is to blame. Make the noise an input, or leave it out in eval mode.\n"
            + "\n".join([*(lines or [advice]), again.findings[0].message])
        )


def _with_probes(subject: Subject, case: Case, origin: Origin, is_plain: bool) -> Subject:
    first = subject.samples[0]

    def wanted(probe: Sample) -> bool:
        if case.only_probe and not subject.state:  # with state, the calls before the one that failed are part of it
            return probe.id == case.only_probe
        if origin.has_float_file or not origin.tools.has_ranges:
            return True
        # Any file must take the sizes that it declares, though its values there may leave its ranges.
        is_resized = any(one.shape != other.shape for one, other in zip(probe.inputs, first.inputs, strict=True))
        return probe.in_range or is_resized

    bounds = origin.largest_sizes(subject.inputs)
    probing = make_probes(subject.model.get(), subject.samples, subject.dynamic_axes, wanted, is_plain, bounds)
    if probing.fixed_axes and case.procedure.converts and not case.only_probe:
        label, error = probing.fixed_axes[0]
        raise UsageError(f"{label} cannot be dynamic: PyTorch itself fails at other sizes: {error}")
    findings = []
    if probing.invalid:
        findings.append(INVALID_PROBES(inputs=probing.invalid) if probing.samples else NO_VALID_PROBE())
    if probing.left_out:
        findings.append(PROBES_PAST_LIMIT(count=probing.left_out, limit=MAX_PROBES))
    return _adding(replace(subject, samples=[*subject.samples, *probing.samples]), findings)


def _with_visibility(subject: Subject, case: Case, origin: Origin, prepared: Prepared) -> Subject:
    """Measure what the comparison can see, and whether other weights could show more."""
    model = subject.model.get()
    rules = [subject.rule] * len(subject.names)
    samples = subject.samples
    if not origin.has_float_file:  # only a fault that is louder than the budget's noise shows
        tools = origin.tools
        budget = dict(case.criteria.min_snr).get("", default_budget(tools.precision, tools.arithmetic))
        samples = subject.ordinary
        levels = [one.varying * 10 ** (-budget / 20) if one else 0.0 for one in map(usual, by_output(samples))]
        rules = [replace(subject.rule, rtol=0.0, atol=level) if level else subject.rule for level in levels]
    sight = visibility.measure(model, samples, rules)
    may_be_conditioned = prepared.has_own_weights and case.recipe.weights is not Weights.UNTOUCHED
    weights = replace(
        subject.weights,
        may_be_conditioned=may_be_conditioned,
        may_be_untrained=may_be_conditioned and case.weights is Weights.AUTO,
        hide_layers=sight.faint or has_default_layers(model),
    )
    return replace(subject, visibility=sight.visibility, weights=weights)


def _with_calibration(subject: Subject, case: Case, prepared: Prepared) -> Subject:
    if case.recipe.calibration:
        samples, findings = read_calibration(prepared.feed, case.recipe.calibration, subject.samples[0])
        return _adding(replace(subject, calibration=samples), findings)
    if prepared.weights is not Weights.CONDITIONED or prepared.partly:
        raise UsageError(
            "int8 needs real data to calibrate trained weights on: give --calibration. "
            "Generated data will do only with --weights conditioned."
        )
    return replace(subject, calibration=generate_calibration(prepared.feed))


def _limits(subject: Subject, case: Case, origin: Origin, prepared: Prepared) -> Iterator[Finding]:
    """Yield what these samples and settings cannot show."""
    first = subject.samples[0].inputs
    names = subject.input_names
    constant = [
        f"`{name}`"
        for index, name in enumerate(names)
        if first[index].numel() and all(same((first[index],), (one.inputs[index],)) for one in subject.samples)
    ]
    if constant:
        yield NEVER_VARIED(names=constant)
    fixed = [
        f"axis {axis} of `{names[index]}`"
        for index, axes in subject.dynamic_axes.items()
        for axis in axes
        if len({sample.inputs[index].shape[axis] for sample in subject.samples}) == 1
    ]
    if fixed:
        yield ONE_SIZE(axes=fixed)
    if prepared.feed.flat.ignored:
        yield NOT_TENSORS(names=list(prepared.feed.flat.ignored))
    criteria = case.criteria
    if not case.procedure.converts and not origin.tools.is_reduced and (criteria.min_snr or criteria.max_flips):
        yield BUDGET_IDLE()
    if not origin.has_float_file and (criteria.rtol is not None or criteria.atol is not None):
        yield TOLERANCES_IDLE()
