"""torchvision's models, each with the kind and size of input that it was made for."""

from typing import Any

from torchvision import models

from ..core.case import ModelRef
from ..core.syntax import parse_arguments
from . import Listed, Listing
from .built import Built, Hints, download
from .torchvision_families import FAMILIES, SECONDS


def list_models(location: str) -> Listing:
    """Every model by its registered name, since a builder's own name can be another's."""
    listed = tuple(
        Listed(name, parameters=_first_weights(name).meta["num_params"], seconds=SECONDS.get(name, 0))
        for name in models.list_models()
    )
    # Nothing shows that the families cover a model that is newer than their choice, so it joins them.
    families = tuple(model for model in listed if model.attribute in FAMILIES or model.attribute not in SECONDS)
    return Listing(listed, {"families": families})


def _first_weights(name: str) -> Any:
    return next(iter(models.get_model_weights(name)))


def _detector_settings(name: str) -> dict[str, int]:
    """Untrained heads score every box highly, and at 800 pixels with 1000 proposals one case takes minutes."""
    if "rcnn" in name:
        return {"min_size": 320, "max_size": 320, "rpn_post_nms_top_n_test": 100, "box_detections_per_img": 20}
    if name.startswith(("retinanet", "fcos")):
        return {"min_size": 320, "max_size": 320, "detections_per_img": 50}
    return {}


def load(model: ModelRef, seed: int, trained: bool) -> Built:
    name = model.attribute
    (args, kwargs) = parse_arguments(model.arguments)
    builder = models.get_model_builder(name)
    task = builder.__module__.split(".")[2]
    weights = _first_weights(name)
    if trained:
        # A quantizable model runs in float here, with the weights that its quantized ones came from.
        default = models.get_model_weights(name).DEFAULT
        weights = default.meta.get("unquantized", default)
        module = download(name, lambda: builder(*args, weights=weights, progress=False, **kwargs))
    else:
        offline = {"weights_backbone": None} if task in ("detection", "segmentation") else {}
        quiet = {"init_weights": True} if name.endswith(("googlenet", "inception_v3")) else {}
        module = builder(*args, **{**offline, **quiet, **_detector_settings(name), **kwargs})
    transforms = weights.transforms()
    if task == "detection":
        return Built(module, Hints(((1, 3, 320, 320),), unit_range=True, unordered=True))
    if task == "optical_flow":
        # Each update unrolls to the same operators again; the default of 12 would only repeat them.
        return Built(module, Hints(((1, 3, 128, 160),) * 2, {"num_flow_updates": 2}, mean=(0.5,), std=(0.5,)))
    side = (transforms.resize_size if task == "segmentation" else transforms.crop_size)[0]
    if task == "video":
        return Built(module, Hints(((1, 3, 16, side, side),)))
    own_side = getattr(module, "image_size", side)  # ViT-H's weights are for a larger image than its default
    crops = own_side == side and task != "segmentation"
    hints = Hints(
        ((1, 3, own_side, own_side),),
        preprocess=transforms if crops else None,
        mean=tuple(transforms.mean),
        std=tuple(transforms.std),
    )
    return Built(module, hints)
