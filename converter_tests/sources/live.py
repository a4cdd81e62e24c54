"""The module that `check` was given, with its inputs."""

import io
from dataclasses import replace

import torch

from ..core.case import ModelRef
from .built import Built
from .programs import read_program


def load(model: ModelRef, seed: int, trained: bool) -> Built:
    # Written by `check` a moment ago from the caller's own objects; it is no data file.
    saved = torch.load(model.location, map_location="cpu", weights_only=False)
    built = (
        read_program(io.BytesIO(saved["program"]), saved["scripted"]) if "program" in saved else Built(saved["model"])
    )
    return replace(built, hints=replace(built.hints, examples=saved["inputs"]))
