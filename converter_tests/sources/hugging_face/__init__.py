"""Hugging Face's models: `hf/ORG/NAME[:PART]` from the hub or a folder, and the small `hf/families`."""

import os
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import nn
from transformers import dynamic_module_utils
from transformers.utils import find_adapter_config_file

from ...core.case import ModelRef
from ...core.errors import UsageError, describe, some, suggest
from ...core.finding import Finding, FindingKind, Severity
from ...core.syntax import parse_arguments
from .. import Listed, Listing
from ..built import Built, Hints, download
from . import families
from .processing import Processor, decoding_steps

# Keeps a configuration, from a file or from keywords, from leading to code or to another repository.

# The implementations that are plain PyTorch. Any other is a kernel, which transformers fetches from the hub.
_BUILT_IN = {
    "attn_implementation": ("eager", "sdpa"),
    "experts_implementation": ("eager", "batched_mm", "grouped_mm", "auto"),
}
_OWN_CODE = ("auto_map", "trust_remote_code", "weights_only")
_TIMM_NAMES = ("backbone", "architecture")  # timm reads `hf-hub:ORG/NAME` and `local-dir:FOLDER` as places
_TIMM_FILES = ("checkpoint_path", "pretrained_cfg_overlay", "pretrained_path")


def require_safe_keywords(keywords: Mapping[str, Any]) -> None:
    """Refuse keywords that ask for code. Unlike a file's settings, they are never passed over."""
    for key, value in keywords.items():
        if safe_settings({key: value}, "the model's name") != {key: value}:
            choices = _choices(key)
            advice = f" It can be {' or '.join(choices)}" if choices else ""
            raise UsageError(f"{key}={value!r} cannot be set: code from a repository is never run.{advice}")


def safe_settings(settings: Any, origin: str) -> Any:
    """Return the settings without the kernels and classes that they prefer, at any depth.

    transformers has its own for those. A setting that names another repository, or that the model cannot do without,
    is refused.
    """
    if isinstance(settings, list | tuple):
        return type(settings)(safe_settings(item, origin) for item in settings)
    if not isinstance(settings, Mapping):
        return settings
    kept = {}
    for key, value in settings.items():
        reason = _reason_to_refuse(key, value, settings)
        if reason:
            raise UsageError(f"`{key}` in {origin} is refused: {reason}")
        choices = _choices(key)
        prefers_kernel = choices and any(name not in (None, *choices) for name in _names(value))
        if key not in _OWN_CODE and not prefers_kernel:
            kept[key] = safe_settings(value, origin)
    return kept


def _choices(key: object) -> tuple[str, ...]:
    """Return the built-in implementations, for a key that chooses one under any of its spellings."""
    return _BUILT_IN.get(str(key).removeprefix("_").removesuffix("_internal"), ())


def _names(value: Any) -> list[Any]:
    """Return the implementations that a setting names. It may name one for each inner model."""
    return [name for inner in value.values() for name in _names(inner)] if isinstance(value, Mapping) else [value]


def _reason_to_refuse(key: object, value: Any, beside: Mapping[Any, Any]) -> str:
    if _choices(key) and any("/" in str(name) for name in _names(value)):
        return f"{value!r} names a repository's code, which is never run"
    if key == "quantization_config" and value is not None:
        return "a quantizer's kernels are never run. Name the float model, and let the target quantize it"
    is_place = key in _TIMM_NAMES and isinstance(value, str) and ("/" in value or ":" in value)
    is_described = key == "backbone" and beside.get("backbone_config") and beside.get("model_type") != "timm_backbone"
    if (is_place and not is_described) or (key in _TIMM_FILES and value):
        return f"{value!r} lies outside the model. Save the whole model with save_pretrained"
    return ""


# Hugging Face's models: `hf/ORG/NAME[:PART]` from the hub or a folder, and `hf/families`, built small.
#
# Only classes of the `transformers` package are used. A repository's own code is never run.

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # it would ask the hub to open a pull request
os.environ["USE_HUB_KERNELS"] = "NO"  # by default, it replaces some layers with code from the hub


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
        class_names=_class_names(module.config),
        reduces_labels=processor.reduces_labels,
        cut_inputs=processor.cut_inputs,
        are_generated=processor.takes_media,
    )
    return Built(module, hints, findings=findings)


def _class_names(config: Any) -> list[str]:
    """Return none where they are placeholders, or numbers, which a label would take for an index."""
    names = [str(name) for _, name in sorted((getattr(config, "id2label", None) or {}).items())]
    return [] if any(name.removeprefix("LABEL_").isdecimal() for name in names) else names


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
