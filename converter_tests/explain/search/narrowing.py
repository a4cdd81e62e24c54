"""The search: down the tree of module calls, then among the operators of the last module that fails.

It is handed a test, and knows nothing of workers or converters.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto

from ..part import CallTree, Part

_DOMINANT = 0.6


class Effort(Enum):
    """How often a part is tried before it counts as sound, since some faults show only now and then."""

    ONCE = auto()
    AS_NEEDED = auto()  # repeatedly, if some part has been seen both to fail and to pass
    REPEATEDLY = auto()


PartTest = Callable[[Sequence[Part], Effort], Part | None]  # it returns the first of the parts that fails, if any does


def candidates(tree: CallTree) -> tuple[list[CallTree], list[CallTree]]:
    """The calls to try first, and those to try if none of them fails.

    A child that is most of its parent, such as `features`, costs as much as the parent did and says little, so
    its own children go first.
    """
    first: list[CallTree] = []
    later: list[CallTree] = []
    for child in tree.children:
        if child.children and child.size > _DOMINANT * tree.size:
            inner, passed_over = candidates(child)
            first = first + inner
            later = [*later, *passed_over, child]
        else:
            first.append(child)
    return first, later


def narrow(tree: CallTree, first_failing: PartTest, operators_of: Callable[[Part], tuple[str, ...]]) -> Iterator[Part]:
    """Ever smaller parts that fail as the whole does."""
    while True:
        first, later = candidates(tree)
        trees = {one.part: one for one in (*first, *later)}
        quick = first_failing([one.part for one in first], Effort.ONCE)
        # One by one, innermost first: whichever ended first would otherwise win.
        quick = quick or next(filter(None, (first_failing([one.part], Effort.ONCE) for one in later)), None)
        found = quick or first_failing(list(trees), Effort.REPEATEDLY)
        if found is None:
            break
        tree = trees[found]
        yield found
    yield from _minimise(tree.part, operators_of(tree.part), first_failing)


def _minimise(module: Part, nodes: tuple[str, ...], first_failing: PartTest) -> Iterator[Part]:
    """Delta debugging: try pieces, then all but a piece, with ever smaller pieces.

    What remains fails, and fails no more without any one operator, so a fault that takes several is kept whole.
    """
    count = 2
    while len(nodes) > 1:
        bounds = [len(nodes) * index // count for index in range(count + 1)]
        pieces = [nodes[start:end] for start, end in itertools.pairwise(bounds)]
        rests = [nodes[:start] + nodes[end:] for start, end in itertools.pairwise(bounds)]
        parts = [replace(module, nodes=subset) for subset in dict.fromkeys((*pieces, *rests))]
        finest = count >= len(nodes)
        found = first_failing(parts, Effort.REPEATEDLY if finest else Effort.AS_NEEDED)
        if found:
            count = 2 if found.nodes in pieces else max(count - 1, 2)
            nodes = found.nodes
            yield found
        elif finest:
            return
        else:
            count = min(2 * count, len(nodes))
