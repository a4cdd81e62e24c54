"""Which of PyTorch's classes a file has lost. A mean over all the inputs hides a rare one, such as a defect."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from scipy import special

_KEPT = 0.25  # of a class's pixels, boxes or tokens in one input
_FLIPS = 0.1  # a sound file loses at most this share of PyTorch's clear answers, and up to half of its ties
_CHANCE = 0.01  # of blaming any class of such a file


@dataclass
class ClassCount:
    given: int = 0  # inputs in which PyTorch gives the class
    lost: int = 0  # those of them in which the file does not
    leads: float = 0.0  # the sum of PyTorch's leads there

    @property
    def chance(self) -> float:
        """That a sound file loses it so often."""
        flips = max(0.5 - self.leads / self.lost, _FLIPS)
        return float(special.bdtrc(self.lost - 1, self.given, flips))


class KeptClasses:
    def __init__(self) -> None:
        self._counts: dict[int, ClassCount] = defaultdict(ClassCount)

    def add(self, classes: np.ndarray, is_lost: np.ndarray, leads: np.ndarray | float) -> None:
        """Take one input: PyTorch's class for each of its answers, and whether the file has another there.

        `leads` holds, for each lost answer, the probability by which PyTorch prefers its own. A class counts once for
        each input, since the answers within one go wrong together.
        """
        lost = classes[is_lost]
        leads = np.broadcast_to(leads, lost.shape)
        for kind, given in zip(*np.unique(classes, return_counts=True), strict=True):
            count = self._counts[int(kind)]
            count.given += 1
            if (lost == kind).sum() > (1 - _KEPT) * given:
                count.lost += 1
                count.leads += float(leads[lost == kind].mean())

    def lost(self) -> dict[int, ClassCount]:
        """Return the classes that the file mostly lacks, and more often than chance explains."""
        return {
            kind: count
            for kind, count in sorted(self._counts.items())
            if 2 * count.lost > count.given and count.chance * len(self._counts) < _CHANCE
        }
