"""Where tools read the same labels in different ways, PyTorch's answers show which way the model was trained."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch
from torchvision.ops import box_iou

from ...compare.average_precision import Boxes
from ...compare.box_forms import CONFIDENT, Outputs
from ...core.errors import UsageError
from ...core.files import shown
from ...core.finding import Finding, FindingKind, Severity
from .request import Request

SAME_OBJECT = 0.5  # IoU
_SURE_LEAD = 30  # answers that only one reading fits, after which no more inputs are run
_LEAST_FIT = 0.4  # of the answers. A wrong numbering fits a few classes too, by chance
_Reading = TypeVar("_Reading")

LABELS_READ_AS = FindingKind(
    "labels-read-as",
    Severity.NOTE,
    "the labels are read {reading}, which fits {fitting} of {answers} answers of PyTorch",
)


def choose(
    request: Request,
    readings: Mapping[str, _Reading],
    fit: Callable[[int, Outputs, _Reading], Sequence[bool] | np.ndarray],
    advice: str,
    is_guess: bool = False,
) -> tuple[_Reading, list[Finding]]:
    """Return the reading that PyTorch clearly bears out, or refuse. Where it has no answer, the first one stands.

    The keys complete "the labels are read ...". `fit` gets an input's number, PyTorch's outputs and a reading, and
    says for each of PyTorch's answers whether that reading agrees. A lone reading is tried only if it `is_guess`.
    """
    values = list(readings.values())
    distinct = {words: one for place, (words, one) in enumerate(readings.items()) if one not in values[:place]}
    if (len(distinct) == 1 and not is_guess) or request.predict is None:
        return values[0], []
    answers = 0
    shared = np.zeros((len(distinct), len(distinct)), int)  # answers that fit both of two readings
    for number in np.random.default_rng(0).permutation(len(request.files)).tolist():  # inputs come sorted by class
        outputs = request.predict(number)
        fits = np.array([fit(number, outputs, reading) for reading in distinct.values()], int)
        answers += fits.shape[1]
        shared += fits @ fits.T
        fitting = shared.diagonal()
        best = int(fitting.argmax())
        lead, against = np.delete([fitting[best] - shared[best], fitting - shared[best]], best, axis=1)
        if (lead >= 2 * against + _SURE_LEAD).all() and fitting[best] >= max(_LEAST_FIT * answers, _SURE_LEAD):
            break
    if fitting[best] < _LEAST_FIT * answers or ((against > 0) & (lead <= 2 * against)).any():
        ways = ", or ".join(f"{words} (fits {count})" for words, count in zip(distinct, fitting, strict=True))
        raise UsageError(
            f"--labels {shown(request.source)} can be read {ways}, and PyTorch's {answers} answers do not settle it. "
            f"{advice}, or check how the inputs are prepared"
        )
    words = list(distinct)[best]
    return distinct[words], [LABELS_READ_AS(reading=words, fitting=int(fitting[best]), answers=answers)]


def detections(request: Request, outputs: Outputs, true: Boxes) -> tuple[Boxes, np.ndarray]:
    """Return the boxes of which PyTorch is sure, and the IoU of each with each label, whatever their classes."""
    assert request.task.box_form is not None
    assert request.size is not None
    found = request.task.box_form.read(outputs, request.size, CONFIDENT)
    return found, box_iou(torch.from_numpy(found.corners), torch.from_numpy(true.corners)).nan_to_num().numpy()
