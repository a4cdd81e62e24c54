"""Hugging Face's models: `hf/ORG/NAME[:PART]` from the hub or a folder, and `hf/families`, built small.

Only classes of the `transformers` package are used. A repository's own code is never run.
"""

import os
from typing import Any

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # it would ask the hub to open a pull request

import torch
import transformers
from torch import nn

from ...core.case import ModelRef
from ...core.errors import UsageError, describe, some, suggest
from ...core.syntax import parse_arguments
from .. import Listed, Listing
from ..built import Built, Hints, download
from . import families
from .processing import Processor, decoding_steps

_STEP = "step"


def list_models(location: str) -> Listing:
    models = tuple(Listed(f"families/{name}", parameters=families.PARAMETERS) for name in families.FAMILIES)
    return Listing(models, {"families": models})


def load(model: ModelRef, seed: int, trained: bool) -> Built:
    args, kwargs = parse_arguments(model.arguments)
    if args:
        raise UsageError("Hugging Face models take keyword arguments only, as in 'hf/ORG/NAME(use_cache=False)'")
    if refused := kwargs.keys() & {"trust_remote_code", "weights_only"}:
        raise UsageError(f"{min(refused)} cannot be set: a repository's own code is never run")
    if not model.trained:
        return families.build(model.attribute.removeprefix("families/"), kwargs)
    place, _, part = model.attribute.partition(":")
    place, length = os.path.expanduser(place), kwargs.pop("length", None)
    without = kwargs.pop("without", ())
    if length is not None and (type(length) is not int or length < 1):
        raise UsageError(f"length must be a positive whole number of tokens, not {length!r}")
    whole, notes = _published(place, kwargs, trained)
    module = _part(whole.eval(), part)
    processor = Processor(place, module, kwargs.get("revision"), length, str(without).split(",") if without else ())
    usual = processor.built_in()
    calls = [call for _, call in usual]
    if part == _STEP:
        hints = Hints(usual_calls=decoding_steps(module, calls))
        return Built(module, hints, notes=notes)
    return Built(
        module, Hints(usual_calls=calls, usual_words=[w for w, _ in usual], process=processor.read), notes=notes
    )


def _published(place: str, kwargs: dict[str, Any], trained: bool) -> tuple[Any, tuple[str, ...]]:
    """The model as the class that its configuration names, and notes on its weights."""
    attention = kwargs.get("attn_implementation", "eager")
    if attention not in ("eager", "sdpa"):  # others name code on the hub
        raise UsageError(f"attn_implementation can be eager or sdpa, not {attention!r}")
    try:
        config, rest = transformers.AutoConfig.from_pretrained(
            place, trust_remote_code=False, return_unused_kwargs=True, **kwargs
        )
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise UsageError(f"{place} needs its repository's own code, which is never run") from None
        raise UsageError(f"the configuration of {place} could not be downloaded or read: {describe(error)}") from None
    if unknown := rest.keys() - {"revision", "dtype", "attn_implementation", "name_or_path"}:
        raise UsageError(f"{place} has no setting {min(unknown)}.{suggest(min(unknown), config.to_dict())}")
    if config._attn_implementation not in (None, "eager", "sdpa"):
        config._attn_implementation = None
    kinds = [getattr(transformers, name, None) for name in config.architectures or ()]
    kinds = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)]
    kind: Any = kinds[0] if kinds else transformers.MODEL_MAPPING[type(config)]
    dtype = getattr(torch, str(kwargs.get("dtype", "float32")))
    if not trained:
        return kind(config).to(dtype), ()
    # Its own error for weights of another size would name none of them.
    how = {"revision": kwargs.get("revision", "main"), "output_loading_info": True, "ignore_mismatched_sizes": True}
    module, loading = download(place, lambda: kind.from_pretrained(place, config=config, dtype=dtype, **how))
    if unfit := sorted(loading["mismatched_keys"]):
        sizes = (f"{key} is stored as {tuple(stored)}, not {tuple(wanted)}" for key, stored, wanted in unfit)
        raise UsageError(f"the weights of {place} do not fit these settings: {some(sizes, 2)}")
    missing = sorted(loading["missing_keys"])
    return module, (f"{place} has no weights for {some(missing, 4)}, which are random",) if missing else ()


def _part(whole: Any, name: str) -> nn.Module:
    if name in ("", _STEP):
        return whole
    modules = dict(whole.named_modules())
    if name == "encoder" and whole.config.is_encoder_decoder:
        return whole.get_encoder()
    parts = [key for key, module in modules.items() if key and isinstance(module, transformers.PreTrainedModel)]
    if name not in parts:
        known = [*(["encoder"] if whole.config.is_encoder_decoder else []), *parts, _STEP]
        raise UsageError(f"{type(whole).__name__} has no part {name!r} that takes its inputs. Try {some(known)}")
    return modules[name]
