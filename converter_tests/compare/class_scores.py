"""What an output's name says, whether it holds class scores, and whether a file picks PyTorch's class."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from ..core.task import TaskKind
from . import metrics

# What the words of an output's name say that it holds.

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_MEANINGS = {
    TaskKind.CLASSES: r"logits?|class(es|ifier|ification)?|scores?|(log)?prob(a|s|ability|abilities)?",
    TaskKind.MASKS: r"masks?|(sem)?seg(s|map|mask|ments?|mentation)?",
    TaskKind.EMBEDDING: r"emb(eds?|eddings?)?|feat(ure)?s?|hiddens?|pool(ed|er|ing)?|latents?|descriptors?",
    TaskKind.VALUES: r"depth(s|map)?|disp(arity)?|(key)?points?|landmarks?|coord(inate)?s?|audio|wave(form)?|flows?",
    TaskKind.BOXES: r"b?box(es)?|offsets?",
}


def words_of(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def tasks_named(name: str) -> list[TaskKind]:
    """Return the task of each word that has one. The last says most: `audio_logits` are logits."""
    return [kind for word in words_of(name) for kind, pattern in _MEANINGS.items() if re.fullmatch(pattern, word)]


# Outputs that look like class scores, and whether a file picks PyTorch's class.

_SURE = 0.75  # of the way from a guess to certainty
_FLIP_MARGIN = 3.0  # in units of the noise that the budget allows
_TIED_APART = 0.5  # in units of the scores' spread: classes so far apart in PyTorch do not tie by rounding


@dataclass(frozen=True)
class TopClasses:
    top1: float  # the share of rows with PyTorch's top class
    top5: float  # the mean overlap of the top five
    changed: tuple[int, ...]  # for each of the other rows, its input
    flipped: tuple[int, ...]  # for each row whose clear winner lost, its input
    clipped: tuple[int, ...]  # for each row whose winner lost in a tie that PyTorch does not have, its input


def are_rows(expected: Sequence[np.ndarray]) -> bool:
    return all(one.ndim == 2 and one.size and one.shape[1] == expected[0].shape[1] > 1 for one in expected)


def are_probabilities(rows: np.ndarray) -> bool:
    return bool(rows.min() >= 0 and np.allclose(rows.sum(axis=1), 1, atol=1e-2))


def are_named_or_normalised(name: str, rows: np.ndarray) -> bool:
    """Whether rows are class scores for certain: probabilities, their logarithms, or named so."""
    are_normalised = rows.shape[1] > 1 and (are_probabilities(rows) or are_probabilities(np.exp(rows.clip(max=1))))
    return are_normalised or TaskKind.CLASSES in tasks_named(name)


def is_width_of_features(width: int) -> bool:
    """Sets of classes seldom have such a round size."""
    return width % 64 == 0 or width in (16, 32)


def look_like_class_scores(name: str, expected: Sequence[np.ndarray]) -> bool:
    """Logits cannot be told from other rows for certain, so rows count unless their name or values say otherwise."""
    if not are_rows(expected):
        return False
    rows = metrics.unmasked(np.concatenate(expected))
    if are_named_or_normalised(name, rows):
        return True
    lengths = np.linalg.norm(rows, axis=1)
    normalised = len(rows) > 1 and np.ptp(lengths) < 0.01 * lengths.max()
    is_named_otherwise = bool(tasks_named(name) or {"state", "states"} & set(words_of(name)))
    return not (is_named_otherwise or normalised or is_width_of_features(rows.shape[1]))


def rank(expected: Sequence[np.ndarray], actual: Sequence[np.ndarray], budget: float) -> TopClasses:
    """What counts as a clear winner depends on PyTorch's scores and the budget, and never on the file's noise."""
    inputs = np.repeat(np.arange(len(expected)), [len(one) for one in expected])
    wanted = metrics.wide(np.concatenate(expected))
    found = metrics.wide(np.concatenate(actual))
    best, chosen = (np.argsort(-scores, axis=1, kind="stable")[:, :5] for scores in (wanted, found))
    overlap = np.mean([len(set(a) & set(b)) / len(a) for a, b in zip(best, chosen, strict=True)])
    if are_probabilities(wanted):
        wanted = np.log(wanted.clip(1e-12))
        wanted -= wanted.mean(axis=1, keepdims=True)
    spread = math.sqrt(metrics.power(metrics.centred(list(metrics.unmasked(wanted)))) / wanted.size)
    top = wanted.max(axis=1)
    each = np.arange(len(wanted))
    lost = best[:, 0] != chosen[:, 0]
    # A winner that still shares the top score has not lost to the other class: both were clipped.
    tied = found[each, best[:, 0]] == found[each, chosen[:, 0]]
    flipped = ~tied & (top - wanted[each, chosen[:, 0]] > _FLIP_MARGIN * spread * 10 ** (-budget / 20))
    lowest_tied = np.where(found == found.max(axis=1, keepdims=True), wanted, np.inf).min(axis=1)
    clipped = lost & tied & (top - lowest_tied > _TIED_APART * spread)
    changed, flips, ties = (tuple(inputs[rows].tolist()) for rows in (lost, flipped, clipped))
    return TopClasses(round(float(1 - lost.mean()), 4), round(float(overlap), 4), changed, flips, ties)


def sharpening(logits: np.ndarray) -> float:
    """Return the factor that makes these rows as sure as a useful classifier is. It is 1 if they are already.

    Cosines and margins have no scale of their own. Read as logits, they would make every change of class look cheap.
    """
    wanted = _SURE + (1 - _SURE) / logits.shape[1]
    factors = (2 ** (step / 4) for step in range(80))
    enough = (one for one in factors if scipy.special.softmax(one * logits, axis=1).max(axis=1).mean() >= wanted)
    return next(enough, 1.0)


def as_logits(scores: np.ndarray, are_logits: bool) -> np.ndarray:
    return scores.astype(float) if are_logits else np.log(scores.astype(float).clip(1e-30))
