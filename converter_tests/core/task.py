"""What a trained model's output is for, and how well a file does that job."""

from dataclasses import dataclass
from enum import StrEnum

DEFAULT_MAX_LOSS = 0.02
RELATIVE = "relative "  # it begins the name of a metric that is known only as a share of PyTorch's
_SLIGHT = 0.001  # a loss that would be printed as 0
_NOTICEABLE = 0.005  # by which a loss differs from the one that its two figures give


class TaskKind(StrEnum):
    CLASSES = "classes"
    BOXES = "boxes"
    MASKS = "masks"
    EMBEDDING = "embedding"
    TOKENS = "tokens"
    KEYPOINTS = "keypoints"
    PICTURE = "picture"
    SOUND = "sound"
    VALUES = "values"


class Chosen(StrEnum):
    """Where a task came from."""

    GIVEN = "given"  # by --task
    LABELS = "labels"  # only this task fits their format
    INFERRED = "inferred"
    UNKNOWN = "unknown"  # nothing fits, so the output is compared as plain values


@dataclass(frozen=True)
class Side:
    """What PyTorch or the file made of one input."""

    words: str = ""
    picture: str = ""  # a JPEG file in base64, on its way from a worker. It is never written to results.json
    picture_file: str = ""


@dataclass(frozen=True)
class WorstInput:
    input: str
    pytorch: Side
    converted: Side


@dataclass(frozen=True)
class TaskResult:
    """One metric of one output. A loss is a share of PyTorch's true metric, which without labels is estimated."""

    output: str
    task: TaskKind
    metric: str
    pytorch: float
    converted: float
    inputs: int
    loss: float = 0.0
    least_loss: float = 0.0  # the true loss is no lower than this, with 95% confidence
    most_loss: float = 0.0  # and likewise no higher than this
    labelled: bool = False
    lower_is_better: bool = False
    chosen: Chosen = Chosen.INFERRED
    worst: tuple[WorstInput, ...] = ()


def counted(inputs: int) -> str:
    return f"{inputs} input{'s' * (inputs != 1)}"


def loss_words(task: TaskResult) -> str:
    """Return a sentence, without its subject's name, that says what the file loses and how that is known."""
    on = f"on {counted(task.inputs)}"
    most = task.most_loss if task.lower_is_better else min(task.most_loss, 1)
    span = f"{max(task.least_loss, 0):.1%} to {max(most, 0):.1%}"
    is_slight = most < _SLIGHT
    if task.task is TaskKind.VALUES and not task.labelled:
        cost = f"costs under {_SLIGHT:.1%}" if is_slight else f"may cost from {span}"
        return f"its {task.metric} is {task.converted:.3g} {on}, which {cost}"
    loss = f"under {_SLIGHT:.1%}" if is_slight else f"about {max(task.loss, 0):.1%} ({span})"
    if task.metric.startswith(RELATIVE):
        change = "grows by" if task.lower_is_better else "loses"
        return f"its {task.metric.removeprefix(RELATIVE)} {change} {loss}, as estimated {on} without labels"
    words = f"its {task.metric} goes from {task.pytorch:.4g} to {task.converted:.4g} {on}"
    growth = task.converted / task.pytorch - 1 if task.pytorch else 0
    if abs((growth if task.lower_is_better else -growth) - task.loss) > _NOTICEABLE:
        return f"{words}. So few labels are a rough measure, and with a steadier estimate its loss is {loss}"
    return f"{words}, and its loss is {loss}"
