"""The module that `check` was given, with its inputs."""

import io
from dataclasses import replace

import torch

from ..core.case import ModelRef
from .built import Built
from .programs import as_built


def load(model: ModelRef, seed: int, trained: bool) -> Built:
    # Written by `check` a moment ago from the caller's own objects; it is no data file.
    saved = torch.load(model.location, map_location="cpu", weights_only=False)
    if "program" not in saved:
        built = Built(saved["model"])
    elif saved["scripted"]:
        built = Built(torch.jit.load(io.BytesIO(saved["program"]), map_location="cpu"))
    else:
        built = as_built(torch.export.load(io.BytesIO(saved["program"])))
    return replace(built, hints=replace(built.hints, examples=saved["inputs"]))
