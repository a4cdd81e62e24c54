"""The search: down the tree of module calls, then among the operators of the last module that fails."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from ..part import CallTree, Part
from .searcher import Searcher

_DOMINANT = 0.6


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


def narrow(searcher: Searcher, tree: CallTree, attempts: int) -> Iterator[Part]:
    """Ever smaller parts that fail as the whole does."""
    while True:
        first, later = candidates(tree)
        trees = {one.part: one for one in (*first, *later)}
        quick = searcher.first_failing([one.part for one in first], 1)
        # One by one, innermost first: whichever ended first would otherwise win.
        quick = quick or next(filter(None, (searcher.first_failing([one.part], 1) for one in later)), None)
        found = quick or searcher.first_failing(list(trees), attempts)
        if found is None:
            break
        tree = trees[found]
        yield found
    operators = searcher.operators(tree.part)
    if len(operators) > 1:
        yield from _minimise(searcher, tree.part, operators, attempts)


def _minimise(searcher: Searcher, module: Part, nodes: tuple[str, ...], attempts: int) -> Iterator[Part]:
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
        found = searcher.first_failing(parts, attempts if finest or searcher.intermittent else 1)
        if found:
            count = 2 if found.nodes in pieces else max(count - 1, 2)
            nodes = found.nodes
            yield found
        elif finest:
            return
        else:
            count = min(2 * count, len(nodes))
