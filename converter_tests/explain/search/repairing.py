"""For a trained model that reduced precision harms, the answer is no single layer, but a file that works."""

import shlex
from dataclasses import replace
from pathlib import Path

from ... import targets
from ...core.artifact import Precision
from ...core.case import Case
from ...core.result import Culprit, Result, Stage, Status
from ...run.next_step import command_for
from ..part import Part
from .searcher import Searcher

# These show that the quantizer is wrong, and not merely coarse. The search for the smallest failing part takes them.
_WRONG_CONVERSION = ("layer-arithmetic", "weights-not-rounded", "output-count", "output-shape", "output-dtype")
_OF_THE_TASK = ("task-lost", "task-in-doubt", "noise-in-doubt")
_OVERFLOW = "bias-overflow"  # the quantizer is wrong, but its cause is known and has a remedy


def is_repairable(case: Case, whole: Result) -> bool:
    options = dict(case.target.options)
    codes = {finding.code for finding in whole.findings}
    can_change = "keep_float" in targets.flow_of(case.target).options and "recipe" not in options
    is_quantized = options.get("precision", Precision.FP32) != Precision.FP32
    is_sound = whole.quantization is not None and not whole.quantization.float_failed
    is_noisy = whole.status is Status.MISMATCH and (codes.isdisjoint(_WRONG_CONVERSION) or _OVERFLOW in codes)
    is_lossy = whole.stage is Stage.COMPARE and (is_noisy or not codes.isdisjoint(_OF_THE_TASK))
    raises = whole.status is Status.ERROR and whole.stage is Stage.RUN  # as when a divisor is rounded to zero
    has_data = bool(case.recipe.input) or _OVERFLOW in codes
    # With rewrites the converter was given another model, which only `convert` can make again.
    return can_change and is_quantized and (raises or (is_sound and is_lossy)) and has_data and not whole.rewrites


def repaired(searcher: Searcher, whole: Result, seconds: float, out: Path) -> Culprit | None:
    """Return None for a model whose file the search cannot judge."""
    case = searcher.job.case
    searcher.say("searching for a quantized file that works")
    searcher.use_every_core()
    outcome = searcher.ask("repair", Part(), failure=whole, seconds=seconds)
    if whole.stage is Stage.RUN and not (outcome.value and outcome.value.passes):
        return None
    if outcome.failure:
        return Culprit("", error=whole.message, complete=False, notes=(f"the search failed: {outcome.detail}",))
    repair = outcome.value
    if repair is None:
        return None
    name = f"model{Path(str(whole.artifact)).suffix}"
    words = shlex.split(command_for("convert", case, out))
    repair = replace(repair, command=shlex.join([*words[:3], name, *words[3:]]))
    culprit = Culprit("", error=whole.message, blame="precision", complete=repair.is_complete, repair=repair)
    if overflow := next((finding for finding in whole.findings if finding.code == _OVERFLOW), None):
        culprit = replace(culprit, module=overflow.subject, blame="converter", cause=_OVERFLOW)
    elif repair.layers:
        worst = repair.layers[0]
        culprit = replace(culprit, module=worst.name, ops=worst.ops, source=worst.source)
    if not repair.passes:
        return culprit
    return replace(culprit, fix=f"make the file with {repair.command}", fixes_model=True, fixed_file=repair.file)
