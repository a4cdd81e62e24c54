"""Architectures of the `transformers` package, built small from their configurations. Nothing is downloaded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from ..built import Built, Call, Hints

PARAMETERS = 100_000  # about, for each
_WORDS = 96
_LENGTH = 12
MakeInputs = Callable[[torch.Generator, int], dict[str, torch.Tensor]]  # for the example with that number


def _text(generator: torch.Generator, number: int) -> dict[str, torch.Tensor]:
    """All but the first are padded."""
    mask = (torch.arange(_LENGTH) < _LENGTH - 4 * number).long()[None]
    return {"input_ids": torch.randint(3, _WORDS, (1, _LENGTH), generator=generator) * mask, "attention_mask": mask}


def _floats(name: str, *shape: int) -> MakeInputs:
    return lambda generator, number: {name: torch.randn(1, *shape, generator=generator)}


def _decoded(generator: torch.Generator, number: int) -> dict[str, torch.Tensor]:
    return {"decoder_input_ids": torch.randint(3, _WORDS, (1, 5), generator=generator)}


@dataclass(frozen=True)
class Family:
    kind: str  # the model's class
    settings: dict[str, Any]
    inputs: tuple[MakeInputs, ...]


_TOKENS = {"vocab_size": _WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# With the usual deviation of 0.02, attention is an even average, which would hide its faults.
_LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
_BLOCKS = {**_LAYERS, "intermediate_size": 48}
_ENCODER = {**_TOKENS, **_BLOCKS}
_DECODER = {**_ENCODER, "num_key_value_heads": 2, "head_dim": 8}
_BOTH = {**_TOKENS, "d_model": 32, "decoder_start_token_id": 1, "init_std": 0.2} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 48))
}
_PATCHES = {**_BLOCKS, "image_size": 32, "patch_size": 8}
_WAVE = {**_ENCODER, "conv_dim": (16, 16), "conv_stride": (5, 4), "conv_kernel": (10, 4), "num_conv_pos_embeddings": 8}
_WAVE |= {"num_conv_pos_embedding_groups": 4, "mask_time_prob": 0.0}
_IMAGE = (_floats("pixel_values", 3, 32, 32),)
_SOUND = (_floats("input_values", 400),)

FAMILIES = {
    "bert": Family("BertModel", _ENCODER, (_text,)),
    "distilbert": Family("DistilBertForSequenceClassification", {**_TOKENS, **_LAYERS, "hidden_dim": 48}, (_text,)),
    "roberta": Family("RobertaForMaskedLM", _ENCODER, (_text,)),
    "albert": Family("AlbertModel", {**_ENCODER, "embedding_size": 16}, (_text,)),
    "mpnet": Family("MPNetModel", _ENCODER, (_text,)),
    "deberta_v2": Family(
        "DebertaV2Model", {**_ENCODER, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]}, (_text,)
    ),
    "modernbert": Family(
        "ModernBertModel", {**_ENCODER, "local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}, (_text,)
    ),
    "gpt2": Family("GPT2LMHeadModel", {**_TOKENS, **_LAYERS}, (_text,)),
    "gpt_neox": Family("GPTNeoXForCausalLM", _ENCODER, (_text,)),
    "llama": Family("LlamaForCausalLM", _DECODER, (_text,)),
    "qwen3": Family("Qwen3ForCausalLM", _DECODER, (_text,)),
    "gemma2": Family("Gemma2ForCausalLM", {**_DECODER, "sliding_window": 6, "query_pre_attn_scalar": 8}, (_text,)),
    "t5": Family(
        "T5ForConditionalGeneration",
        {**_TOKENS, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4},
        (_text, _decoded),
    ),
    "bart": Family("BartForConditionalGeneration", _BOTH, (_text, _decoded)),
    "whisper": Family(
        "WhisperForConditionalGeneration",
        {**_BOTH, "num_mel_bins": 16, "max_source_positions": 10},
        (_floats("input_features", 16, 20), _decoded),
    ),
    "wav2vec2": Family("Wav2Vec2ForCTC", _WAVE, _SOUND),
    "hubert": Family("HubertModel", {**_WAVE, "feat_extract_norm": "layer", "do_stable_layer_norm": True}, _SOUND),
    "ast": Family(
        "ASTForAudioClassification",
        {**_BLOCKS, "max_length": 36, "num_mel_bins": 26},
        (_floats("input_values", 36, 26),),
    ),
    "vit": Family("ViTForImageClassification", _PATCHES, _IMAGE),
    "dinov2": Family("Dinov2Model", {**_LAYERS, "image_size": 32, "patch_size": 8}, _IMAGE),
    "swin": Family(
        "SwinForImageClassification",
        {"image_size": 32, "embed_dim": 16, "depths": [2, 1], "num_heads": [2, 4], "window_size": 4},
        _IMAGE,
    ),
    "convnextv2": Family(
        "ConvNextV2ForImageClassification", {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}, _IMAGE
    ),
    "segformer": Family(
        "SegformerForSemanticSegmentation",
        {"depths": [1] * 4, "hidden_sizes": [8] * 4, "num_attention_heads": [1, 1, 2, 2], "decoder_hidden_size": 16},
        (_floats("pixel_values", 3, 64, 64),),
    ),
    "clip": Family(
        "CLIPModel",
        {"text_config": _ENCODER | {"eos_token_id": 2}, "vision_config": _PATCHES, "projection_dim": 16},
        (_text, *_IMAGE),
    ),
}


def build(name: str, settings: dict[str, Any]) -> Built:
    family = FAMILIES[name]
    generator = torch.Generator().manual_seed(0)
    kind = getattr(transformers, family.kind)
    calls: list[Call] = [
        ((), {key: value for make in family.inputs for key, value in make(generator, number).items()})
        for number in range(2)
    ]
    words = [f"on built-in input {number}" for number in (1, 2)]
    return Built(kind(kind.config_class(**family.settings | settings)), Hints(usual_calls=calls, usual_words=words))
