"""For a trained model that reduced precision harms, the answer is no single layer, but a file that works."""

from dataclasses import replace
from pathlib import Path

from ... import targets
from ...core.artifact import Precision
from ...core.case import Case
from ...core.files import shown
from ...core.result import Culprit, Result, Stage, Status
from ...run.next_step import command_for
from ..part import Part
from .searcher import Searcher

# These show that the quantizer is wrong, and not merely coarse. The search for the smallest failing part takes them.
_WRONG_CONVERSION = ("layer-arithmetic", "weights-not-rounded", "output-count", "output-shape", "output-dtype")
_OF_THE_TASK = ("task-lost", "task-in-doubt", "noise-in-doubt")


def is_repairable(case: Case, whole: Result) -> bool:
    options = dict(case.target.options)
    codes = {finding.code for finding in whole.findings}
    can_change = "keep_float" in targets.flow_of(case.target).options and "recipe" not in options
    is_quantized = options.get("precision", Precision.FP32) != Precision.FP32
    is_sound = whole.quantization is not None and not whole.quantization.float_failed
    is_noisy = whole.status is Status.MISMATCH and codes.isdisjoint(_WRONG_CONVERSION)
    is_lossy = whole.stage is Stage.COMPARE and (is_noisy or not codes.isdisjoint(_OF_THE_TASK))
    raises = whole.status is Status.ERROR and whole.stage is Stage.RUN  # as when a divisor is rounded to zero
    return can_change and is_quantized and (raises or (is_sound and is_lossy)) and bool(case.recipe.input)


def repaired(searcher: Searcher, whole: Result, seconds: float, out: Path) -> Culprit | None:
    """Return None for a model whose file the search cannot judge."""
    case = searcher.job.case
    searcher.say("measuring what each layer costs, and searching for the fewest to keep in float")
    searcher.use_every_core()
    outcome = searcher.ask("repair", Part(), failure=whole, seconds=seconds, lasting=out / "kept")
    if whole.stage is Stage.RUN and not (outcome.value and outcome.value.passes):
        return None
    if outcome.failure:
        return Culprit("", error=whole.message, complete=False, notes=(f"the search failed: {outcome.detail}",))
    repair = outcome.value
    if repair is None:
        return None
    options = targets.flow_of(case.target).normalise({**dict(case.target.options), **repair.options})
    target = targets.make_spec(case.target.name, options, case.target.typed)
    if repair.calibration:
        case = replace(case, recipe=replace(case.recipe, calibration=(Path(repair.calibration),)))
    repair = replace(repair, command=command_for("run", replace(case, target=target), out, "--keep"))
    also = f" --calibration {shown(repair.calibration)}" if repair.calibration else ""
    worst = repair.layers[0] if repair.layers else None
    return Culprit(
        worst.name if worst else "",
        ops=worst.ops if worst else (),
        source=worst.source if worst else "",
        error=whole.message,
        blame="precision",
        complete=repair.is_complete,
        fix=f"convert with --target {target.label}{also}" if repair.passes else "",
        fixes_model=True if repair.passes else None,
        fixed_file=repair.file if repair.passes else None,
        repair=repair,
    )
