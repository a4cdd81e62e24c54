"""What a trained model's output is for, and how well a file does that job."""

from dataclasses import dataclass
from enum import StrEnum

DEFAULT_MAX_LOSS = 0.02


class TaskKind(StrEnum):
    CLASSES = "classes"
    BOXES = "boxes"
    MASKS = "masks"
    EMBEDDING = "embedding"
    TOKENS = "tokens"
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
    """One metric of one output. A loss is a share: of PyTorch's metric, or without labels of full agreement."""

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
