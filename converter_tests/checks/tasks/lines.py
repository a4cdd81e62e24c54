"""From a task's measured loss to its findings: a mismatch, a pass with its limit, or too little to go by."""

import math
from typing import Any

from ...core.finding import Finding, FindingKind, Severity
from ...core.task import Chosen, TaskKind, TaskResult, counted
from .judging import Measure


def _figures(subject: str, task: str, metric: str, pytorch: float, converted: float, inputs: int, **more: Any) -> str:
    on = f"on {counted(inputs)}"
    if more["labelled"]:
        return f"output '{subject}' ({task}): its {metric} goes from {pytorch:.4g} to {converted:.4g} {on}"
    return f"output '{subject}' ({task}): its {metric} is {converted:.3g} {on}"


def _share(loss: float, task: str, labelled: bool, **more: Any) -> str:
    if task == TaskKind.VALUES and not labelled and "relative" not in more["metric"]:
        return f"which is {loss:.1%} of what the output varies by"
    return f"a loss of {loss:.1%}"


def _lost(line: float, max_loss: float, worst: list[str], **data: Any) -> str:
    allowed = f"--max-loss allows {max_loss:.1%}" + ("" if data["labelled"] else f", or {line:.1%} without labels")
    return f"{_figures(**data)}, {_share(**data)}; {allowed}. It is worst {'; '.join(worst[:3])}"


def _in_doubt(**data: Any) -> str:
    if data["labelled"]:
        advice = "So few inputs cannot tell that from chance: give more with --input"
    elif data["task"] == TaskKind.VALUES:
        advice = "What that costs depends on the model's own error: give --labels, or accept its noise with --min-snr"
        if data["chosen"] == Chosen.UNKNOWN:
            advice += ". If it is no plain value, give --task or --decode, or leave it out with --outputs"
    else:
        advice = "Only labels can tell what that truly costs: give --labels, or more inputs, or a larger --max-loss"
    return f"{_figures(**data)}, {_share(**data)}. {advice}"


def _unseen(subject: str, most: float, inputs: int, labelled: bool, **more: Any) -> str:
    hidden = f"a loss of up to {min(most, 1):.1%} in '{subject}', which {counted(inputs)} could hide"
    return hidden if labelled else f"{hidden}, and its true metric, which needs --labels"


TASK_LOST = FindingKind("task-lost", Severity.FAULT, _lost)
TASK_IN_DOUBT = FindingKind("task-in-doubt", Severity.BLIND, _in_doubt)
CLASS_LOST = FindingKind(
    "class-lost",
    Severity.FAULT,
    "output '{subject}' has lost {name}: PyTorch gives it on {given} inputs, and the file on {kept} of those"
    "{others}. Calibrate on data that has every class",
)
LOSS_UNSEEN = FindingKind("loss-unseen", Severity.UNCHECKED, _unseen)
NOTHING_TO_MEASURE = FindingKind(
    "nothing-to-measure",
    Severity.BLIND,
    "output '{subject}' ({task}) has no {metric} on these inputs, since PyTorch finds nothing in them or they are all "
    "alike. Give inputs like those that the model is for, and check --mean, --std and --resize",
)
LABELS_MISFIT = FindingKind(
    "labels-misfit",
    Severity.BLIND,
    "output '{subject}' ({task}): PyTorch's own {metric} is {pytorch:.3g}, which is hardly better than a guess, so no "
    "loss could show. Check the labels, whose numbers start at 0, and --classes, --mean, --std and --resize",
)


def finding_of(result: TaskResult, measure: Measure, max_loss: float) -> Finding:
    data: dict[str, Any] = {
        "task": result.task.value,
        "metric": result.metric,
        "pytorch": result.pytorch,
        "converted": result.converted,
        "inputs": result.inputs,
        "loss": result.loss,
        "labelled": result.labelled,
        "chosen": result.chosen.value,
    }
    passes, fails = measure.lines.in_shares(max_loss)
    if measure.is_chance:
        return LABELS_MISFIT(result.output, **data)
    if math.isnan(measure.loss.value):
        return NOTHING_TO_MEASURE(result.output, **data)
    if fails is not None and measure.loss.low > fails:
        worst = [one.input for one in result.worst]
        return TASK_LOST(result.output, line=fails, max_loss=max_loss, worst=worst, **data)
    if result.loss > passes:
        return TASK_IN_DOUBT(result.output, **data)
    return LOSS_UNSEEN(result.output, most=result.most_loss, **data)
