"""Faults that are planted in a copy of a model before it is converted, so that the wrong layer is known for any file.

A fault is given a module, and returns a wrong one in its place, or None where it does not apply.
"""

from __future__ import annotations

import copy
from collections.abc import Callable

import torch
from torch import nn

Fault = Callable[[nn.Module], nn.Module | None]
_ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.Hardswish, nn.SiLU, nn.GELU)


def _changing(name: str, change: Callable[[torch.Tensor], torch.Tensor], *kinds: type) -> Fault:
    def fault(module: nn.Module) -> nn.Module | None:
        if not isinstance(module, kinds or (nn.Conv2d, nn.Linear)) or getattr(module, name) is None:
            return None
        wrong = copy.deepcopy(module)
        setattr(wrong, name, nn.Parameter(change(getattr(wrong, name).detach()).contiguous()))
        return wrong

    return fault


def _negate_one(weights: torch.Tensor) -> torch.Tensor:
    weights[len(weights) // 3] *= -1
    return weights


def _shuffle(weights: torch.Tensor) -> torch.Tensor:
    return weights.flatten()[torch.randperm(weights.numel(), generator=torch.Generator().manual_seed(0))].view_as(
        weights
    )


def _shift_padding(module: nn.Module) -> nn.Module | None:
    if not isinstance(module, nn.Conv2d) or isinstance(module.padding, str) or not all(module.padding):
        return None
    rows, columns = module.padding
    unpadded = copy.deepcopy(module)
    unpadded.padding = (0, 0)
    return nn.Sequential(nn.ZeroPad2d((columns - 1, columns + 1, rows - 1, rows + 1)), unpadded)


def _other_pooling(module: nn.Module) -> nn.Module | None:
    if isinstance(module, nn.MaxPool2d) and not module.ceil_mode:
        return nn.AvgPool2d(module.kernel_size, module.stride, module.padding)
    return None


FAULTS: dict[str, Fault] = {
    "gain": _changing("weight", lambda weights: 1.5 * weights, nn.Conv2d, nn.Linear, nn.LayerNorm),
    "missing bias": _changing("bias", torch.zeros_like, nn.Conv2d, nn.Linear, nn.BatchNorm2d),
    "swapped channels": _changing("weight", lambda weights: weights.flip(0)),
    "negated filter": _changing("weight", _negate_one),
    "other weights": _changing("weight", _shuffle),
    "shifted padding": _shift_padding,
    "other activation": lambda module: nn.Tanh() if isinstance(module, _ACTIVATIONS) else None,
    "missing activation": lambda module: nn.Identity() if isinstance(module, _ACTIVATIONS) else None,
    "other pooling": _other_pooling,
}


def sites(model: nn.Module, fault: Fault) -> list[str]:
    return [name for name, module in model.named_modules() if name and fault(module) is not None]


def planted(model: nn.Module, fault: Fault, site: str) -> nn.Module:
    wrong = copy.deepcopy(model)
    replacement = fault(wrong.get_submodule(site))
    assert replacement is not None
    wrong.set_submodule(site, replacement.eval())
    return wrong
