"""Graphs that nobody wrote. `random/7` is the same Python source on every machine."""

import linecache
import re
import textwrap

from ...core.case import ModelRef
from ...core.errors import UsageError
from ..built import Built
from .steps import STEPS, Draft, Unfit, Variable

# Writes a graph as Python source, from a seed.

FEWEST = 5  # lines of a graph
MOST = 30
_TEMPLATE = """\
import torch
import torch.nn.functional as F
from torch import nn


class Graph(nn.Module):
    custom_input_shape = {shapes}

    def __init__(self):
{members}

    def forward(self, {inputs}):
{lines}
"""


def write_graph(seed: int) -> str:
    g = Draft(seed)
    rank = g.pick((2, 3, 3, 4, 4, 4, 4, 4, 5))
    sizes = (4, 5, 6) if rank == 5 else (5, 6, 7, 8, 9)
    shape = (g.pick((1, 1, 2)), g.pick((3, 4, 6)), *(g.pick(sizes) for _ in range(rank - 2)))
    shape = (2, g.pick(sizes)) if rank == 2 else shape
    inputs = [g.input(shape), *(g.input((*shape[:-1], g.pick((1, shape[-1])))) for _ in range(g.pick((0, 0, 1, 2))))]
    steps = [step for step, weight in STEPS.items() for _ in range(weight)]
    # Short graphs are commoner: fewer of them meet a refusal, and they are quicker to shrink.
    length = min(g.pick(range(FEWEST, MOST + 1)) for _ in range(2))
    current = inputs[0]
    while len(g.lines) < length:
        mark = g.mark()
        unread = _unread(g)
        if g.chance(0.2):  # a branch
            current = g.pick([one for one in inputs if one in unread] or g.values)
        try:
            result = g.pick(steps)(g, current)
            if len(g.lines) > MOST:
                raise Unfit
            current = result
        except Unfit:
            g.go_back(mark)
    outputs = [one for one in _unread(g) if one not in inputs]
    if g.chance(0.3):  # an output that other layers read too, which an optimiser must then keep
        outputs = list(dict.fromkeys([*outputs, g.pick(g.values[len(inputs) :])]))
    inputs = [one for one in inputs if one not in _unread(g)]
    return _TEMPLATE.format(
        shapes=[one.shape for one in inputs],
        members=textwrap.indent("\n".join(["super().__init__()", *g.members]), " " * 8),
        inputs=", ".join(map(str, inputs)),
        lines=textwrap.indent("\n".join([*g.lines, f"return {', '.join(map(str, outputs))}"]), " " * 8),
    )


def _unread(g: Draft) -> list[Variable]:
    read = {name for line in g.lines for name in re.findall(r"\b[xv]\d+\b(?! = )", line)}
    return [one for one in g.values if one.name not in read]


def load(model: ModelRef, seed: int, trained: bool) -> Built:
    if model.arguments:
        raise UsageError(f"random/{model.attribute} takes no arguments")
    source = write_graph(int(model.attribute))
    name = f"{model.name}/model.py"
    linecache.cache[name] = (
        len(source),
        None,
        source.splitlines(keepends=True),
        name,
    )  # so that messages quote its lines
    namespace = {"__name__": "graph"}
    exec(compile(source, name, "exec"), namespace)  # our own text, from a number
    return Built(namespace["Graph"](), source=source)  # type: ignore[operator]
