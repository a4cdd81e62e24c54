"""The module that `check` was given, with its inputs."""

import torch

from ..core.case import ModelRef
from .built import Built, Hints


def load(model: ModelRef, seed: int, trained: bool) -> Built:
    # Written by `check` a moment ago from the caller's own objects; it is no data file.
    saved = torch.load(model.location, map_location="cpu", weights_only=False)
    return Built(saved["model"], Hints(examples=saved["inputs"]))
