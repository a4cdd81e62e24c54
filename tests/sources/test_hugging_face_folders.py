"""Folders that `save_pretrained` wrote: ordinary ones load, and none leads to code or to another place."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from conftest import QUICK, preload
from scipy.io import wavfile

from converter_tests.core.case import ModelRef
from converter_tests.core.errors import UsageError
from converter_tests.inputs.labels.request import Placement
from converter_tests.sources import HUGGING_FACE, hugging_face
from converter_tests.sources.hugging_face import families

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VISION = {**SMALL, "image_size": 16, "patch_size": 8}
SIZE = {"height": 16, "width": 16}


@pytest.fixture(scope="module", autouse=True)
def loaded_once():
    preload("transformers.models.auto.processing_auto", "transformers.models.bert.modeling_bert")


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def tokenizer(**more):
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "<image>"]
    vocabulary = {word: place for place, word in enumerate(words)}
    return transformers.BertTokenizer(vocabulary, model_input_names=["input_ids", "attention_mask"], **more)


def save(*parts):
    for part in parts:
        part.save_pretrained("net")


def load(arguments=""):
    return hugging_face.load(ModelRef("hf/./net", HUGGING_FACE, "./net", arguments=arguments, trained=True), 0, True)


def edit(name, **settings):
    file = Path("net", name)
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def clip_processor():
    return transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=SIZE)


def save_llava():
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**VISION),
        text_config=transformers.LlamaConfig(**SMALL, vocab_size=8, num_key_value_heads=2),
        image_token_index=7,
        vision_feature_layer=-1,
    )
    processor = transformers.LlavaProcessor(
        clip_processor(),
        tokenizer(extra_special_tokens={"image_token": "<image>"}),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )
    save(transformers.LlavaForConditionalGeneration(config), processor)


@pytest.mark.parametrize(
    "settings",
    [
        {"attn_implementation": {"text_config": "./kernel"}},
        {"text_config": {**SMALL, "model_type": "llama", "_attn_implementation_internal": "./kernel"}},
        {"experts_implementation": {"text_config": "./kernel"}},
        {"text_config": {**SMALL, "model_type": "llama", "quantization_config": {"quant_method": "mxfp4"}}},
        {"vision_config": {"model_type": "timm_wrapper", "architecture": "local-dir:other"}},
        {"vision_config": {"model_type": "timm_wrapper", "model_args": {"checkpoint_path": "other.pt"}}},
        {"vision_config": {"model_type": "timm_backbone", "backbone": "local-dir:other"}},
    ],
)
def test_a_setting_that_leads_elsewhere_is_refused_at_any_depth(settings):
    save_llava()
    edit("config.json", **settings)
    with pytest.raises(UsageError, match=r"in the configuration of \./net is refused"):
        load()


def test_a_preferred_kernel_gives_way_to_the_built_in_one():
    save_llava()
    edit("config.json", attn_implementation={"text_config": "flash_attention_2"})
    assert load().module.config.text_config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    "model",
    [
        "hf/families/bert(attn_implementation='./kernel')",
        "hf/families/clip(text_config={'attn_implementation': 'flash_attention_2'})",
        "hf/./net(_attn_implementation='./kernel')",
    ],
)
def test_keywords_cannot_ask_for_a_kernel(cli, model):
    Path("net").mkdir()
    run = cli("run", model, "--target", QUICK)
    assert (run.status, "never run" in run.text) == (2, True)


def test_keywords_do_not_reach_the_loader():
    save(families.build("bert", {}).module, tokenizer())
    Path("net/other.json").write_text(Path("net/config.json").read_text())
    with pytest.raises(UsageError, match="has no setting _configuration_file"):
        load("(_configuration_file='other.json')")


def test_an_adapter_is_refused():
    save(families.build("bert", {}).module, tokenizer())
    Path("net/adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "./other"}))
    with pytest.raises(UsageError, match="adapter_config"):
        load()


def test_code_beside_a_known_model_is_not_run():
    save_llava()
    Path("net/custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        Path("net", name).write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    own = dict.fromkeys(("AutoConfig", "AutoModel", "AutoProcessor", "AutoImageProcessor"), "own.Own")
    for name in ("config.json", "processor_config.json", "tokenizer_config.json"):
        edit(name, auto_map={**own, "AutoTokenizer": ["own.Own", None]}, trust_remote_code=True)
    load()
    assert not Path("ran").exists()


TEXT_MODELS = {
    "XLNetModel": ({"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16, "vocab_size": 8}, 42),
    "RobertaModel": ({**SMALL, "vocab_size": 8, "max_position_embeddings": 34}, 32),
    "MPNetModel": ({**SMALL, "vocab_size": 8, "max_position_embeddings": 34}, 32),
    "BertModel": ({**SMALL, "vocab_size": 8, "max_position_embeddings": 34}, 34),
    "CLIPModel": ({"text_config": {**SMALL, "max_position_embeddings": 34}, "vision_config": VISION}, 34),
}


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_a_long_line_is_cut_to_the_positions_that_the_model_has(name):
    settings, tokens = TEXT_MODELS[name]
    kind = getattr(transformers, name)
    save(kind(kind.config_class(**settings)), tokenizer(), clip_processor())
    Path("long.txt").write_text("the cat " * 20)
    built = load()
    _, _, (_, arguments) = built.hints.process([Path("long.txt")])[0]
    built.module(**arguments)
    assert arguments["input_ids"].shape == (1, tokens)
    assert [one.data["tokens"] for one in built.hints.cut_inputs()] == ([] if name == "XLNetModel" else [tokens])


def cut_inputs(built, *files):
    built.hints.process(list(map(Path, files)))
    return [(one.code, one.data["inputs"]) for one in built.hints.cut_inputs()]


@pytest.mark.parametrize(
    ("limit", "arguments", "is_cut"),
    [(8, "", False), (7, "", True), (99, "(length=8)", False), (99, "(length=7)", True)],
)
def test_a_text_that_is_cut_is_named(limit, arguments, is_cut):
    save(families.build("bert", {}).module, tokenizer(model_max_length=limit))
    Path("lines.txt").write_text("the cat\nthe cat the cat the cat")
    assert cut_inputs(load(arguments), "lines.txt") == [("text-cut", ["line 2 of lines.txt"])] * is_cut


def test_a_prompt_that_is_cut_is_named():
    save_llava()
    Path("lines.txt").write_text("the cat\nthe cat the cat the cat")
    assert cut_inputs(load("(length=9)"), "lines.txt") == [("text-cut", ["line 2 of lines.txt"])]


def test_a_sound_that_is_cut_is_named():
    config = transformers.ASTConfig(**SMALL, max_length=100)
    save(transformers.ASTModel(config), transformers.ASTFeatureExtractor(max_length=100))
    for name, samples in (("short.wav", 15_000), ("long.wav", 20_000)):
        wavfile.write(name, 16_000, np.sin(np.arange(samples, dtype=np.float32)))
    assert cut_inputs(load(), "short.wav", "long.wav") == [("sound-cut", ["long.wav"])]


@pytest.mark.parametrize(
    ("kind", "how", "first", "corners"),
    [
        ("ViT", {"size": SIZE}, (64, 32), ((0, 0), (16, 16))),
        ("CLIP", {"size": {"shortest_edge": 16}, "crop_size": SIZE}, (64, 32), ((-8, 0), (24, 16))),
        ("Detr", {"size": {"max_height": 16, "max_width": 16}, "pad_size": SIZE}, (32, 32), ((0, 0), (16, 8))),
        ("Detr", {"size": {"shortest_edge": 16, "longest_edge": 64}}, (64, 32), ((0, 0), (32, 16))),
        ("Detr", {"size": {"shortest_edge": 16, "longest_edge": 64}}, (32, 32), ((-8, 0), (24, 16))),
        ("Owlv2", {"size": SIZE}, (64, 32), ((0, 0), (16, 8))),
    ],
)
def test_labels_follow_the_processor(kind, how, first, corners):
    save(transformers.ViTModel(transformers.ViTConfig(**VISION)), getattr(transformers, f"{kind}ImageProcessor")(**how))
    placement = Placement.measured((64, 32), partial(load().hints.process_image, first))
    assert (placement.start, placement.end) == corners


@pytest.mark.parametrize(("channels", "how"), [(1, {}), (1, {"image_mean": [0.1], "image_std": [0.3]}), (4, {})])
def test_pictures_get_the_models_channels(cli, channels, how):
    model = transformers.ViTModel(transformers.ViTConfig(**VISION, num_channels=channels))
    save(model, transformers.ViTImageProcessor(size=SIZE, **how))
    result = cli("run", "hf/./net", "--target", QUICK, "--no-probes").result
    assert (result["status"], result["file_inputs"][0]["shape"]) == ("pass", [1, channels, 16, 16])


def test_the_text_gets_a_placeholder_for_each_patch():
    save_llava()
    Path("lines.txt").write_text("the cat\nthe <image> cat the cat")
    built = load()
    for _, _, (_, arguments) in built.hints.process([Path("lines.txt")]):
        assert (arguments["input_ids"].shape, (arguments["input_ids"] == 7).sum()) == ((1, 10), 4)
        assert torch.isfinite(built.module(**arguments).logits).all()


def test_llava_is_converted_and_compared(cli):
    save_llava()
    result = cli("run", "hf/./net", "--target", QUICK).result
    assert result["status"] == "pass"


def test_weights_that_the_folder_lacks_are_named():
    save(families.build("bert", {}).module, tokenizer())
    assert load().findings == ()
    edit("config.json", num_hidden_layers=3)
    (missing,) = load().findings
    assert missing.code == "weights-missing"
    assert all(".layer.2." in key for key in missing.data["keys"])
