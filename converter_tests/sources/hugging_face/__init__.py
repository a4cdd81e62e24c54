"""Hugging Face's models: `hf/ORG/NAME[:PART]` from the hub or a folder, and `hf/families`, built small.

Only classes of the `transformers` package are used. A repository's own code is never run.
"""

import os
from typing import Any

from ...core.finding import Finding, FindingKind, Severity

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # it would ask the hub to open a pull request
os.environ["USE_HUB_KERNELS"] = "NO"  # by default, it replaces some layers with code from the hub

import torch
import transformers
from torch import nn
from transformers import dynamic_module_utils
from transformers.utils import find_adapter_config_file

from ...core.case import ModelRef
from ...core.errors import UsageError, describe, some, suggest
from ...core.syntax import parse_arguments
from .. import Listed, Listing
from ..built import Built, Hints, download
from . import families
from .processing import Processor, decoding_steps
from .settings import require_safe_keywords, safe_settings

# Loaders that transformers calls itself would ask on the terminal whether to run a repository's code.
dynamic_module_utils.TIME_OUT_REMOTE_CODE = 0

_STEP = "step"

WEIGHTS_MISSING = FindingKind(
    "weights-missing", Severity.NOTE, "{subject} has no weights for {keys:4}, which are random"
)


def list_models(location: str) -> Listing:
    models = tuple(Listed(f"families/{name}", parameters=families.PARAMETERS) for name in families.FAMILIES)
    return Listing(models, {"families": models})


def load(model: ModelRef, seed: int, trained: bool) -> Built:
    args, kwargs = parse_arguments(model.arguments)
    if args:
        raise UsageError("Hugging Face models take keyword arguments only, as in 'hf/ORG/NAME(use_cache=False)'")
    require_safe_keywords(kwargs)
    if not model.trained:
        return families.build(model.attribute.removeprefix("families/"), kwargs)
    place, _, part = model.attribute.partition(":")
    place = os.path.expanduser(place)
    length = kwargs.pop("length", None)
    without = kwargs.pop("without", ())
    if length is not None and (type(length) is not int or length < 1):
        raise UsageError(f"length must be a positive whole number of tokens, not {length!r}")
    whole, findings = _published(place, kwargs, trained)
    module = _part(whole.eval(), part)
    processor = Processor(place, module, kwargs.get("revision"), length, str(without).split(",") if without else ())
    usual = processor.built_in()
    calls = [call for _, call in usual]
    if part == _STEP:
        hints = Hints(usual_calls=decoding_steps(module, calls))
        return Built(module, hints, findings=findings)
    hints = Hints(
        usual_calls=calls,
        usual_words=[words for words, _ in usual],
        process=processor.read,
        keeps_proportions=processor.keeps_proportions(),
        process_image=processor.pixels,
        reduces_labels=processor.reduces_labels,
        cut_inputs=processor.cut_inputs,
        are_generated=processor.takes_media,
    )
    return Built(module, hints, findings=findings)


def _configuration(place: str, keywords: dict[str, Any]) -> Any:
    """Return the stored configuration with the keywords applied. They are settings, and never reach a loader."""
    revision = keywords.get("revision")
    settings = {key: value for key, value in keywords.items() if key != "revision"}
    try:
        if find_adapter_config_file(place, revision=revision):
            raise UsageError(
                f"{place} has an adapter_config.json, which leads to another model. "
                "Merge the adapter with merge_and_unload(), and save the result with save_pretrained"
            )
        stored, _ = transformers.PreTrainedConfig.get_config_dict(place, revision=revision)
        stored = safe_settings(stored, f"the configuration of {place}")
        kind = type(transformers.AutoConfig.from_pretrained(place, revision=revision, trust_remote_code=False))
        config, rest = kind.from_dict(stored, return_unused_kwargs=True, **settings)
    except UsageError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise UsageError(f"{place} needs its repository's own code, which is never run") from None
        raise UsageError(f"the configuration of {place} could not be downloaded or read: {describe(error)}") from None
    unknown = rest.keys() - {"dtype"}
    if unknown:
        raise UsageError(f"{place} has no setting {min(unknown)}.{suggest(min(unknown), config.to_dict())}")
    return config


def _published(place: str, kwargs: dict[str, Any], trained: bool) -> tuple[Any, tuple[Finding, ...]]:
    """Return the model as the class that its configuration names, and findings on its weights."""
    config = _configuration(place, kwargs)
    kinds = [getattr(transformers, name, None) for name in config.architectures or ()]
    kinds = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)]
    kind: Any = kinds[0] if kinds else transformers.MODEL_MAPPING[type(config)]
    dtype = getattr(torch, str(kwargs.get("dtype", "float32")))
    if not trained:
        return kind(config).to(dtype), ()
    # Its own error for weights of another size would name none of them.
    how = {"revision": kwargs.get("revision", "main"), "output_loading_info": True, "ignore_mismatched_sizes": True}
    module, loading = download(place, lambda: kind.from_pretrained(place, config=config, dtype=dtype, **how))
    unfit = sorted(loading["mismatched_keys"])
    if unfit:
        sizes = (f"{key} is stored as {tuple(stored)}, not {tuple(wanted)}" for key, stored, wanted in unfit)
        raise UsageError(f"the weights of {place} do not fit these settings: {some(sizes, 2)}")
    missing = sorted(loading["missing_keys"])
    return module, (WEIGHTS_MISSING(place, keys=missing),) if missing else ()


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
