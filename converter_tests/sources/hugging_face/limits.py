"""What a model says of its inputs: how many tokens fit, and how many channels a picture has."""

from typing import Any

_POSITIONS = ("max_position_embeddings", "max_encoder_position_embeddings", "max_seq_len")


def most_tokens(module: Any) -> int | None:
    """Return the length of the longest text that the model has positions for, or None if it has no limit."""
    reader = module.get_encoder() if module.config.is_encoder_decoder else module
    config = getattr(reader, "config", module.config).get_text_config()
    stated = [getattr(config, name, None) for name in _POSITIONS]
    limits = [size for size in stated if isinstance(size, int) and size > 0]  # XLNet says -1 for none
    for part in reader.modules():
        # RoBERTa and its kin count positions from just after the padding index, so the first rows are never used.
        table = getattr(part, "position_embeddings", None)
        if getattr(table, "padding_idx", None) is not None and hasattr(part, "padding_idx"):
            limits.append(len(part.position_embeddings.weight) - part.padding_idx - 1)
    return min(limits, default=None)


def image_mode(module: Any) -> str:
    """Return Pillow's name for the channels that the model, or the vision model inside it, takes."""
    for part in module.modules():
        config = getattr(part, "config", None)
        channels = getattr(config, "num_channels", None)
        if isinstance(channels, int):
            return {1: "L", 2: "LA", 4: "RGBA"}.get(channels, "RGB")
    return "RGB"
