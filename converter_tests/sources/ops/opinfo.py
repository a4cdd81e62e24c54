"""PyTorch's own table of operators and sample arguments. It is private to torch, so only this module knows it."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..built import seed_everything

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
DTYPES = (torch.float32, torch.int64, torch.bool)


@functools.cache
def _table() -> dict[str, Any]:
    from torch.testing._internal.common_methods_invocations import op_db

    # That import forbids changes to torch.backends, which converters make.
    vars(torch.backends)["__allow_nonbracketed_mutation_flag"] = True
    # These are uninitialised, or belong to training or to another device.
    return {
        op.full_name: op
        for op in op_db
        if not (op.has_nondeterministic_output or "_backward" in op.name or op.name.startswith("jiterator"))
        and op.supported_dtypes("cpu").intersection(DTYPES)
    }


def names() -> list[str]:
    return sorted(_table())


def function(name: str) -> Callable[..., Any]:
    """It may wrap the real operator, and take its arguments in another order."""
    return _table()[name].op


def arguments(name: str, dtype: torch.dtype, seed: int) -> Iterator[Arguments]:
    """Each sample's. Another seed gives the same samples with other values."""
    op = _table()[name]
    if dtype not in op.supported_dtypes("cpu"):
        return
    seed_everything(seed)
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(RuntimeError):
        samples = list(op.sample_inputs_func(op, "cpu", dtype, False))
        yield from (((sample.input, *sample.args), dict(sample.kwargs)) for sample in samples)
