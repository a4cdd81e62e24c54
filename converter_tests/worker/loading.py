"""Builds the module that a case names, with the weights that it asks for (conditioning comes later)."""

from __future__ import annotations

import copy
import functools
import importlib
import inspect
import random
import runpy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..core.case import Case, ModelRef, Source, Weights
from ..core.errors import CaseError, UsageError
from ..core.syntax import parse_arguments
from ..sources import user_code
from ..sources.zoo import Profile, build_timm, build_torchvision
from .weights.checkpoint import load_checkpoint


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def load_model(case: Case, seed: int = 0) -> tuple[nn.Module, Profile]:
    """A fresh module on the CPU, in eval mode. The same seed gives the same weights."""
    model = case.model
    if model.problem:
        raise CaseError(model.problem)
    pretrained = case.weights is Weights.PRETRAINED
    args, kwargs = parse_arguments(model.arguments)
    _seed(seed)
    if model.source is Source.TORCHVISION:
        module, profile = build_torchvision(model.attribute, pretrained, args, kwargs)
    elif model.source is Source.TIMM:
        module, profile = build_timm(model.attribute, pretrained, args, kwargs)
    elif pretrained:
        raise UsageError(f"{model.name} has no published weights; give its own with --checkpoint")
    elif model.source is Source.LIVE:
        # Written by `check` a moment ago from the caller's own object; it is no data file.
        module, profile = torch.load(model.location, map_location="cpu", weights_only=False)["model"], Profile()
    else:
        module, profile = _instantiate(model, seed, args, kwargs), Profile()
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    module = getattr(module, "_orig_mod", module)
    if case.recipe.checkpoint:
        load_checkpoint(module, case.recipe.checkpoint)
    module.cpu().eval()
    return module, profile


def _instantiate(model: ModelRef, seed: int, args: list[Any], kwargs: dict[str, Any]) -> nn.Module:
    if model.source is Source.CUSTOM:
        home = importlib.import_module(model.location)
    elif model.source is Source.FILE:
        home = user_code.import_file(Path(model.location))
    else:
        home = user_code.import_module(model.location)
    first, *rest = model.attribute.split(".")
    found = functools.reduce(getattr, rest, getattr(home, first))
    _seed(seed)  # again, since a first import may have drawn numbers
    if isinstance(found, nn.Module):
        if model.arguments:
            raise UsageError(f"{model.attribute} is an instance, so it takes no constructor arguments")
        if seed and home.__file__:  # an instance is built by running its file
            again = runpy.run_module(home.__name__) if home.__package__ else runpy.run_path(home.__file__)
            found = functools.reduce(getattr, rest, again[first])
        return copy.deepcopy(found)
    if not callable(found):
        raise UsageError(f"{model.name} is a {type(found).__name__}, not an nn.Module class, factory or instance")
    try:
        inspect.signature(found).bind(*args, **kwargs)
    except TypeError as error:
        example = f"{model.name.removesuffix(model.arguments)}(name=value)"
        raise UsageError(f"cannot call {model.attribute}: {error}. Give arguments as '{example}'") from None
    module = found(*args, **kwargs)
    if not isinstance(module, nn.Module):
        raise UsageError(f"{model.name} returned a {type(module).__name__}, not an nn.Module")
    return module
