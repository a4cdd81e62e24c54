"""Keeps a configuration, from a file or from keywords, from leading to code or to another repository."""

from collections.abc import Mapping
from typing import Any

from ...core.errors import UsageError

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
