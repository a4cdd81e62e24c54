"""Which of an operator's samples are tried: by default, a few that cover its distinct arguments."""

import contextlib
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch.utils import _pytree as pytree

from ...core.recording import tensors_of
from . import calls
from .calls import LeftOut, OperatorCall, real_call, require_answer, with_tensors

# The most samples of each kind. A layer's weights are constants in a model, so those get most.
_AS_INPUTS = 8
_AS_WEIGHTS = 6
_AS_CONSTANTS = 2
_OF_TYPE = {torch.int64: 2, torch.bool: 1}
# Operators whose answer is not unique: a factorisation's signs, a cast out of range, or the order among equal integers.
_AMBIGUOUS = {"svd", "linalg.svd", "linalg.eig", "linalg.eigh", "linalg.eigvals", "linalg.qr", "qr", "geqrf", "byte"}
_TIED = {"argsort", "kthvalue", "median", "mode", "nanmedian", "sort", "topk"}


@dataclass(frozen=True)
class Candidate:
    number: int  # among all of the operator's, whichever are chosen
    dtype: torch.dtype
    only_input: int | None  # the place of the one tensor that is no constant. None if all are inputs
    arguments: calls.Arguments
    again: calls.Arguments | None  # with other values


@functools.lru_cache(maxsize=1)
def _candidates(name: str) -> list[Candidate]:
    candidates: list[Candidate] = []
    for dtype in calls.DTYPES:
        first, second = (list(calls.arguments(name, dtype, seed)) for seed in (0, 1))
        for has_constants in (False, True) if dtype is torch.float32 else (False,):
            for arguments, again in zip(first, [*second, *[None] * len(first)], strict=False):
                if not has_constants:
                    candidates.append(Candidate(len(candidates), dtype, None, arguments, again))
                elif (tensors := len(tensors_of(arguments))) > 1:
                    # A layer takes its input first. Elsewhere a constant may stand anywhere, as in `c - x`.
                    place = 0 if name.startswith("nn.") else len(candidates) % tensors
                    candidates.append(Candidate(len(candidates), dtype, place, arguments, again))
    return candidates


def count(name: str) -> int:
    return len(_candidates(name))


def call_of(name: str, number: int) -> OperatorCall:
    """Raises LeftOut for a sample that has no one right answer."""
    candidate = _candidates(name)[number]
    args, kwargs = candidate.arguments
    unsorted = name == "topk" and not kwargs.get("sorted", [*args[4:], True][0])
    if name in _AMBIGUOUS or unsorted or (name in _TIED and candidate.dtype is not torch.float32):
        raise LeftOut("has several right answers")
    function, arguments = real_call(calls.function(name), candidate.arguments)
    tensors = tensors_of(arguments)
    call = OperatorCall(
        function, arguments, tuple(candidate.only_input not in (None, place) for place in range(len(tensors)))
    )
    if not call.inputs:
        raise LeftOut("takes only constants")
    require_answer(function, arguments, call.constant)
    # A second input shows a converter that took the first for a constant.
    with contextlib.suppress(LeftOut):
        others = tensors_of(real_call(calls.function(name), candidate.again)[1]) if candidate.again else []
        if [(x.shape, x.dtype) for x in others] == [(x.shape, x.dtype) for x in tensors]:
            mixed = [old if held else new for old, new, held in zip(tensors, others, call.constant, strict=True)]
            require_answer(function, with_tensors(arguments, mixed), call.constant)
            return replace(call, other_values=replace(call, arguments=with_tensors(arguments, mixed)).inputs)
    return call


def choose(name: str, everything: bool) -> tuple[dict[int, OperatorCall], Counter[str]]:
    """The calls by number, and why samples that would have been taken were left out."""
    groups = defaultdict(list)
    left_out = Counter[str]()
    chosen = {}
    for candidate in _candidates(name):
        groups[candidate.dtype, candidate.only_input is not None].append(candidate)
    for (dtype, has_constants), waiting in groups.items():
        most = _OF_TYPE.get(dtype, _AS_INPUTS)
        if has_constants:
            most = _AS_WEIGHTS if name.startswith("nn.") else _AS_CONSTANTS
        features = {candidate.number: {candidate.only_input, *_features(candidate.arguments)} for candidate in waiting}
        covered = set[object]()
        taken = 0
        on_scalars = {
            candidate.number for candidate in waiting if not any(x.ndim for x in tensors_of(candidate.arguments))
        }
        while features and (everything or taken < most):
            # A call on scalars alone comes last, since models seldom make one.
            gains = {number: len(distinct - covered) for number, distinct in features.items()}
            number = max(gains, key=lambda key: (gains[key] > 0, key not in on_scalars, gains[key]))
            new = features.pop(number) - covered
            if taken and not new and not everything:
                break
            try:
                chosen[number] = call_of(name, number)
            except LeftOut as reason:
                left_out[str(reason)] += 1
            else:
                covered = covered | new
                taken = taken + 1
    return dict(sorted(chosen.items())), left_out


def _features(arguments: calls.Arguments) -> Iterator[object]:
    """What makes a sample distinct: each tensor's rank and type, and the plain arguments, singly and in pairs."""
    args, kwargs = arguments
    yield len(args), tuple(kwargs), len({x.shape for x in tensors_of(arguments)}) > 1
    plain = []
    for place, value in (*enumerate(args), *kwargs.items()):
        feature = (place, repr(pytree.tree_map_only(torch.Tensor, lambda x: (x.ndim, x.dtype), value)))
        yield feature
        if not tensors_of(value):
            plain.append(feature)
    yield from itertools.combinations(plain, 2)
