"""`verify` for a file that ends at a detector's raw heads, where the model goes on to decode them.

Such a file first fails as any other. If its values show where it ends, the case runs again with the model ending
there too, and with every check.
"""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..core.artifact import NHWC, Artifact, Port, TensorInfo
from ..core.case import Case, Head, Job, ResultPlace
from ..core.errors import UsageError
from ..core.finding import FindingKind, Severity
from ..core.recording import CodeLine, source_line
from ..core.result import Result, Stage, Status, not_compared
from ..core.status import concluded, with_findings
from ..model.flat import to_numpy
from ..model.heads import Decoding, Survey, survey, values_at
from ..targets.wiring import bare_name, connect, from_file
from ..verdict import run_checks
from .building import prepare_for
from .external import ExternalFile, pair_inputs
from .pipeline import Compare, JobAnswer, measured, run_case
from .stages import Stages

ASKED = ("raw-heads",)  # as --outputs
_NEAR = 0.1  # the error's share of a head's variance, up to which the file is taken to end there

RAW_HEADS = FindingKind(
    "raw-heads", Severity.NOTE, "the file has raw heads, so it was compared where it ends: {heads:;}"
)
DECODING_LEFT_OUT = FindingKind(
    "decoding-left-out", Severity.UNCHECKED, "the model's decoding of its raw heads, which your app must do{start}"
)
DECODING_ABSENT = FindingKind(
    "decoding-absent",
    Severity.FAULT,
    "the file has raw heads, and lacks the model's decoding. No fault was found up to there, but a converter "
    "that lost those steps would give the same file. If your app decodes the heads itself, give --outputs raw-heads",
)


@dataclass(frozen=True)
class Ending:
    """Where in the model a file ends."""

    heads: tuple[Head, ...]  # in the file's order
    names_in_file: tuple[str, ...]
    decoding: str  # a line that decodes them, if the model has one
    looks_decoded: bool  # one of them has the size of one of the model's outputs, so an app could take it for that


def verify_file(job: Job) -> JobAnswer:
    """The worker's entry for `verify`."""
    return measured(lambda: run_where_it_ends(job))


def run_where_it_ends(job: Job, compare: Compare = run_checks) -> Result:
    if job.case.recipe.outputs == ASKED:
        return _as_asked(job, compare)
    result = run_case(job, compare=compare)
    is_unpaired = result.wrong_call and result.stage is Stage.LOAD
    if job.case.recipe.outputs or not (result.status is Status.MISMATCH or is_unpaired):
        return result
    try:
        ending = find_ending(job.case, is_asked=False)
    except Exception:  # the failure stands
        traceback.print_exc()
        return result
    return _run_up_to(ending, job, compare, is_accepted=not ending.looks_decoded) if ending else result


def _as_asked(job: Job, compare: Compare) -> Result:
    ending = None
    stages = Stages(not_compared(*job.case.key))
    with stages.until_one_fails(), stages(Stage.BUILD):
        ending = find_ending(job.case, is_asked=True)
        if ending is None:
            raise UsageError(
                "--outputs raw-heads: the file's outputs are not all that the model's last layers give, "
                "before any decoding. Without that flag, it is compared with the model's own outputs"
            )
    return _run_up_to(ending, job, compare, is_accepted=True) if ending else stages.result


def _run_up_to(ending: Ending, job: Job, compare: Compare, is_accepted: bool) -> Result:
    case = job.case
    assert case.existing is not None
    existing = replace(case.existing, heads=ending.heads, output_order=ending.names_in_file)
    case = replace(case, existing=existing, recipe=replace(case.recipe, outputs=()))
    result = run_case(replace(job, case=case, save_data=job.save_data and is_accepted), compare=compare)
    heads = [
        f"`{head.name}` is the {head.place.operator.strip('_')} at {_words(head.place.line)}" for head in ending.heads
    ]
    start = f", as at {ending.decoding}" if ending.decoding else ""
    result = with_findings(result, [RAW_HEADS(heads=heads), DECODING_LEFT_OUT(start=start)])
    if is_accepted or result.status not in (Status.PASS, Status.BLIND):
        return result
    return concluded(with_findings(result, [DECODING_ABSENT()]))


def _words(line: CodeLine | None) -> str:
    return source_line(*line) if line else "a line that is not known"


def find_ending(case: Case, is_asked: bool) -> Ending | None:
    """Unless the user says that the file has raw heads, the model must decode them, and the values must be near."""
    file = ExternalFile.of(case)
    feed = prepare_for(case, file.image_shapes).feed
    flat = feed.flat
    inputs = feed.given[0] if feed.given else feed.draw(0)
    found = survey(flat, inputs)
    if not (found.raw and (found.decoding or is_asked)):
        return None
    tensors, actual = _run_once(file, dict(zip(flat.input_names, map(to_numpy, inputs), strict=True)))
    values = values_at(flat, inputs, found.raw)
    places = [_nearest(output, values, np.inf if is_asked else _NEAR) for output in actual]
    heads = tuple(Head(bare_name(one), place) for one, place in zip(tensors, places, strict=True) if place)
    if len(heads) < len(actual) or not _cover_last_layers(heads, found, values):
        return None
    # Nothing else of the input may reach the outputs, or the file lacks something that the app would need.
    expected = flat.evaluate(inputs)
    decoded = Decoding(flat, feed.draw(1), heads)([values[head.place] for head in heads])
    if not all(np.array_equal(*pair, equal_nan=True) for pair in zip(expected, decoded, strict=True)):
        return None
    looks_decoded = not {output.size for output in actual}.isdisjoint(output.size for output in expected)
    decoding = next((source_line(*line) for line in found.decoding if line), "")
    return Ending(heads, tuple(tensor.name for tensor in tensors), decoding, looks_decoded)


def _run_once(file: ExternalFile, inputs: dict[str, np.ndarray]) -> tuple[Sequence[TensorInfo], list[np.ndarray]]:
    """Return the file's outputs and their values, in its own order and layouts."""
    layouts = dict(file.told.layouts)
    ports = [Port(name, x.shape, layouts.get(name, ""), dtype=str(x.dtype)) for name, x in inputs.items()]
    with file.tools.on_cpu.open(Artifact(file.told.path)) as opened:
        runner = connect(opened, Artifact(file.told.path, pair_inputs(ports, opened, file.told), in_order=False))
        return runner.outputs, [np.array(output) for output in runner.run(list(inputs.values()))]


def _nearest(output: np.ndarray, values: dict[ResultPlace, np.ndarray], limit: float) -> ResultPlace | None:
    """Of results with equal values it is the first, from which all later ones follow."""
    errors: dict[ResultPlace, float] = {}
    for place, value in values.items():
        for held in (output, from_file(output, NHWC)):
            if held.shape == value.shape and value.size:
                error = np.square(held - value, dtype=np.float64).mean() / max(value.var(), np.finfo(np.float32).tiny)
                errors[place] = min(error, errors.get(place, np.inf))
    return min((place for place, error in errors.items() if error < limit), key=errors.__getitem__, default=None)


def _cover_last_layers(heads: Sequence[Head], found: Survey, values: dict[ResultPlace, np.ndarray]) -> bool:
    """Whether the file has something of each last layer, and as many values as they give."""
    places = {head.place for head in heads}
    layers = {layer for place in places for layer in found.raw[place]}
    size = sum(values[place].size for place in places)
    return bool(places) and layers == found.last_layers.keys() and size >= sum(found.last_layers.values())
