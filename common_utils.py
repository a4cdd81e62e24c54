"""For plain test scripts in a checkout: the zoo's models and their inputs, without the suite around them."""

from __future__ import annotations

from collections.abc import Callable

import torch

from converter_tests.core.case import Case, ModelRef, TargetSpec
from converter_tests.core.model_settings import Recipe
from converter_tests.inputs.feed import make_feed
from converter_tests.inputs.preparing import prepare
from converter_tests.run.catalogue import Catalogue
from converter_tests.run.settings import is_ci, load_settings
from converter_tests.sources import CUSTOM, TORCHVISION
from converter_tests.sources.built import Hints

__all__ = ["IS_CI", "collect_custom_models", "collect_torchvision_models", "prepare_inputs"]

IS_CI = is_ci()


def _builder(reference: ModelRef) -> Callable[[], torch.nn.Module]:
    def build() -> torch.nn.Module:
        feed = prepare(Case(reference, TargetSpec(""), Recipe(native_size=True))).feed
        vars(feed.flat.model)["_converter_tests_shapes"] = feed.reader.hints.shapes, feed.reader.hints.unit_range
        return feed.flat.model

    build.__name__ = build.__qualname__ = reference.attribute
    return build


def collect_torchvision_models() -> list[Callable[[], torch.nn.Module]]:
    """One builder a model. Each returns it as the suite tests it: conditioned, in eval mode, with no download."""
    return [_builder(reference) for reference in Catalogue(load_settings()).models_of(TORCHVISION)]


def collect_custom_models() -> list[Callable[[], torch.nn.Module]]:
    """The package's own small models, and those of a `models` module in the working directory."""
    return [_builder(reference) for reference in Catalogue(load_settings()).models_of(CUSTOM)]


def prepare_inputs(model: torch.nn.Module) -> list[torch.Tensor]:
    """Seeded inputs, to be passed as ``model(*inputs)``."""
    shapes, unit_range = vars(model).get("_converter_tests_shapes", ((), False))
    feed = make_feed(model, Hints(shapes, unit_range=unit_range), Recipe())
    return list(feed.given[0] if feed.given else feed.draw(0))
