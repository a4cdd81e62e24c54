"""What a source's `load` returns, and the steps that several sources share."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import nn

from ..core.case import ModelRef
from ..core.errors import CaseError, describe
from ..core.finding import Finding
from . import Listing

_Made = TypeVar("_Made")
Call = tuple[tuple[Any, ...], dict[str, Any]]  # a model's positional and keyword arguments


@dataclass(frozen=True)
class Hints:
    """What a source knows about calling a model."""

    shapes: tuple[tuple[int, ...], ...] = ()  # of its usual inputs
    keywords: dict[str, Any] = field(default_factory=dict)  # further arguments of every call
    examples: Any = None  # in any form that ``example_inputs()`` may return. They win over all other inputs
    usual_calls: Sequence[Call] = ()  # its usual inputs, where shapes will not do. The user's replace them
    usual_words: Sequence[str] = ()  # for each of those, as they complete "it differs ..."
    # For a model with a processor of its own: from text, image and WAV files to calls, each with its file and words.
    process: Callable[[Sequence[Path]], list[tuple[Path, str, Call]]] | None = None
    keeps_proportions: bool = False  # that processor gives images of other proportions other sizes
    # The pixels that it makes of an image, given the size of the first one.
    process_image: Callable[[tuple[int, int], Any], torch.Tensor] | None = None
    class_names: Sequence[str] = ()  # as its configuration gives them
    reduces_labels: bool = False  # it takes 0 in a mask for no class, and 1 for the first
    cut_inputs: Callable[[], list[Finding]] = list  # on what it has cut off the files that it has read so far
    are_generated: bool = False  # the usual calls hold made-up pictures or sounds
    unit_range: bool = False  # it takes pixels in [0, 1], and normalises them itself
    unordered: bool = False  # its outputs are rows in no fixed order
    exact: bool = False  # it is defined only on its examples, and may rightly ignore them. It gets no other inputs
    preprocess: Callable[[Any], torch.Tensor] | None = None  # from a PIL image, or a tensor in [0, 1]
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()


@dataclass(frozen=True)
class Built:
    module: nn.Module
    hints: Hints = field(default_factory=Hints)
    source: str = ""  # of a generated model, as Python
    findings: tuple[Finding, ...] = ()  # on where its weights came from


class ModelLoader(Protocol):
    """The module of a `Source`."""

    def load(self, model: ModelRef, seed: int, trained: bool, /) -> Built:
        """Build the model afresh. The generators are seeded with `seed`, and `trained` asks for published weights."""


class ModelLister(Protocol):
    """The module of a source whose models have names that only importing something can tell."""

    def list_models(self, location: str, /) -> Listing:
        """`location` is empty for a catalogue."""


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def download(what: str, build: Callable[[], _Made]) -> _Made:
    try:
        return build()
    except TypeError:
        raise
    except Exception as error:
        raise CaseError(
            f"the trained weights of {what} could not be downloaded or read, so nothing was converted: "
            f"{describe(error)}"
        ) from error
