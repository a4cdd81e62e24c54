"""torchvision's and timm's models, each with the kind and size of input that it was made for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..core.errors import CaseError, UsageError, describe

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Profile:
    """What a catalogue knows about calling a model."""

    shapes: tuple[tuple[int, ...], ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)
    unit_range: bool = False  # it takes pixels in [0, 1], and normalises them itself
    unordered: bool = False
    preprocess: Callable[[Any], torch.Tensor] | None = None  # from a PIL image
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()


def torchvision_sizes() -> dict[str, int]:
    """Every model by its registered name (a builder's own name can be another's), with its parameter count."""
    from torchvision import models

    return {name: _first_weights(name).meta["num_params"] for name in models.list_models()}


def _first_weights(name: str) -> Any:
    from torchvision import models

    return next(iter(models.get_model_weights(name)))


def _download(what: str, build: Callable[[], nn.Module]) -> nn.Module:
    try:
        return build()
    except TypeError:
        raise
    except Exception as error:
        raise CaseError(
            f"the trained weights of {what} could not be downloaded or read, so nothing was converted: "
            f"{describe(error)}"
        ) from error


def _detector_settings(name: str) -> dict[str, int]:
    """Untrained heads score every box highly, and at 800 pixels with 1000 proposals one case takes minutes."""
    if "rcnn" in name:
        return {"min_size": 320, "max_size": 320, "rpn_post_nms_top_n_test": 100, "box_detections_per_img": 20}
    if name.startswith(("retinanet", "fcos")):
        return {"min_size": 320, "max_size": 320, "detections_per_img": 50}
    return {}


def build_torchvision(
    name: str, pretrained: bool, args: list[Any], kwargs: dict[str, Any]
) -> tuple[nn.Module, Profile]:
    from torchvision import models

    builder = models.get_model_builder(name)
    task = builder.__module__.split(".")[2]
    weights = _first_weights(name)
    if pretrained:
        # A quantizable model runs in float here, with the weights that its quantized ones came from.
        default = models.get_model_weights(name).DEFAULT
        weights = default.meta.get("unquantized", default)
        model = _download(name, lambda: builder(*args, weights=weights, progress=False, **kwargs))
    else:
        offline = {"weights_backbone": None} if task in ("detection", "segmentation") else {}
        quiet = {"init_weights": True} if name.endswith(("googlenet", "inception_v3")) else {}
        model = builder(*args, **{**offline, **quiet, **_detector_settings(name), **kwargs})
    transforms = weights.transforms()
    if task == "detection":
        return model, Profile(((1, 3, 320, 320),), unit_range=True, unordered=True)
    if task == "optical_flow":
        # Each update unrolls to the same operators again; the default of 12 would only repeat them.
        return model, Profile(((1, 3, 128, 160),) * 2, {"num_flow_updates": 2}, mean=(0.5,), std=(0.5,))
    side = (transforms.resize_size if task == "segmentation" else transforms.crop_size)[0]
    if task == "video":
        return model, Profile(((1, 3, 16, side, side),))
    own_side = getattr(model, "image_size", side)  # ViT-H's weights are for a larger image than its default
    crops = own_side == side and task != "segmentation"
    return model, Profile(
        ((1, 3, own_side, own_side),),
        preprocess=transforms if crops else None,
        mean=tuple(transforms.mean),
        std=tuple(transforms.std),
    )


def build_timm(name: str, pretrained: bool, args: list[Any], kwargs: dict[str, Any]) -> tuple[nn.Module, Profile]:
    import timm

    if args:
        raise UsageError("timm models take keyword arguments only, as in timm/resnet18(num_classes=10)")
    if pretrained:
        model = _download(f"timm/{name}", lambda: timm.create_model(name, pretrained=True, **kwargs))
    else:
        model = timm.create_model(name, **kwargs)
    config = timm.data.resolve_model_data_config(model)
    channels, height, width = config["input_size"]
    size = kwargs.get("img_size", (height, width))
    shape = (kwargs.get("in_chans", channels), *((size, size) if isinstance(size, int) else size))
    preprocess = timm.data.create_transform(**config) if shape == (3, height, width) else None
    return model, Profile(((1, *shape),), preprocess=preprocess, mean=tuple(config["mean"]), std=tuple(config["std"]))
