"""timm's models, with the input size and preprocessing of their configurations."""

import timm

from ..core.case import ModelRef
from ..core.errors import UsageError
from ..core.syntax import parse_arguments
from . import Listed, Listing
from .built import Built, Hints, download
from .timm_families import FAMILIES


def list_models(location: str) -> Listing:
    names = timm.list_models()
    absent = f"timm {timm.__version__} does not have this model"
    families = tuple(Listed(name, "", size, "" if name in names else absent) for name, size in FAMILIES.items())
    return Listing(tuple(map(Listed, names)), {"families": families}, tuple(timm.list_pretrained()))


def load(model: ModelRef, seed: int, trained: bool) -> Built:
    name = model.attribute
    (args, kwargs) = parse_arguments(model.arguments)
    if args:
        raise UsageError("timm models take keyword arguments only, as in timm/resnet18(num_classes=10)")
    if trained:
        module = download(f"timm/{name}", lambda: timm.create_model(name, pretrained=True, **kwargs))
    else:
        module = timm.create_model(name, **kwargs)
    config = timm.data.resolve_model_data_config(module)
    channels, height, width = config["input_size"]
    size = kwargs.get("img_size", (height, width))
    shape = (kwargs.get("in_chans", channels), *((size, size) if isinstance(size, int) else size))
    preprocess = timm.data.create_transform(**config) if shape == (3, height, width) else None
    hints = Hints(((1, *shape),), preprocess=preprocess, mean=tuple(config["mean"]), std=tuple(config["std"]))
    return Built(module, hints)
