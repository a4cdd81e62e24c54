"""A segmentation model's output, as a class for each pixel."""

import numpy as np

from . import metrics
from .class_scores import as_logits

IGNORED = -1  # in a label, a pixel that does not count


def planes(output: np.ndarray) -> np.ndarray:
    """Return one image's output as channels, rows and columns."""
    return output.reshape(-1, *output.shape[-2:])


def class_count(output: np.ndarray) -> int | None:
    """It is unknown for an output that holds the class numbers themselves."""
    return max(len(planes(output)), 2) if metrics.is_float(output) or output.dtype == bool else None


def classes_of(output: np.ndarray, are_logits: bool) -> np.ndarray:
    scores = planes(output)
    if not metrics.is_float(output):
        return scores[0].astype(np.int64)
    if len(scores) > 1:
        return np.asarray(scores.argmax(axis=0))
    return (scores[0] > (0 if are_logits else 0.5)).astype(np.int64)


def logits_of(scores: np.ndarray, are_logits: bool) -> np.ndarray:
    """From a column for each pixel to a row for each. A single channel stands for the second of two classes."""
    if len(scores) == 1:
        scores = np.concatenate([np.zeros_like(scores) if are_logits else 1 - scores, scores])
    return as_logits(scores.T, are_logits)


def nearest(labels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return a map of classes at another size."""
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(labels.shape, shape, strict=True)
    )
    return labels if labels.shape == shape else labels[np.ix_(rows, columns)]
