import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from conftest import QUICK, finding, preload
from PIL import Image
from scipy.io import wavfile

from converter_tests.core.errors import UsageError
from converter_tests.inputs.validity import Invalid, evaluate_if_valid
from converter_tests.model.flat import Flat
from converter_tests.sources.hugging_face import families
from converter_tests.sources.media import read_sound
from converter_tests.sources.sentences import read_sentences

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture(scope="module", autouse=True)
def loaded_once():
    preload("transformers.models.auto.processing_auto", "transformers.models.bert.modeling_bert")


def saved(family, *processors):
    for one in (families.build(family, {}).module, *processors):
        one.save_pretrained("net")
    return "hf/./net"


def tokenizer():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat", "café", "on", "a"]
    return transformers.BertTokenizer({word: place for place, word in enumerate(words)})


@pytest.mark.parametrize("name", families.FAMILIES)
def test_each_family_takes_its_inputs(name):
    built = families.build(name, {})
    flat = Flat(built.module.eval(), built.hints.usual_calls[0])
    first, second = (evaluate_if_valid(flat, flat.flatten(call)) for call in built.hints.usual_calls)
    assert not np.array_equal(first[0], second[0])


def test_an_undefined_cast_makes_an_input_invalid_only_where_it_reaches_an_output():
    class Bucket(torch.nn.Module):
        def forward(self, x, guarded):
            bucket = x.log().long().clamp(0, 5)
            return torch.where(x > 0, bucket, 3) if guarded else bucket

    sample = (torch.tensor([0.0, 9.0]),)
    assert evaluate_if_valid(Flat(Bucket(), ((*sample, True), {})), sample)[0].tolist() == [3, 2]
    with pytest.raises(Invalid):
        evaluate_if_valid(Flat(Bucket(), ((*sample, False), {})), sample)


def test_sentences_go_through_the_tokenizer_and_are_padded(cli):
    Path("lines.txt").write_text("the cat sat on a cat\r\n\r\ncafé\r\n", "utf-16")
    result = cli("run", saved("distilbert", tokenizer()), "--input", "lines.txt", "--target", QUICK).result
    assert (result["status"], result["weights"]) == ("pass", "pretrained")
    assert [(one["name"], one["shape"]) for one in result["file_inputs"]] == [
        ("input_ids", [1, 8]),
        ("attention_mask", [1, 8]),
    ]
    assert read_sentences(Path("lines.txt")) == {1: "the cat sat on a cat", 3: "café"}


def test_a_table_is_both_input_and_labels_and_other_sentences_calibrate(cli):
    settings = {
        "vocab_size": 16,
        "dim": 16,
        "n_layers": 1,
        "n_heads": 2,
        "hidden_dim": 16,
        "id2label": {0: "no", 1: "yes"},
    }
    transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**settings)).save_pretrained("net")
    tokenizer().save_pretrained("net")
    Path("dev.tsv").write_text("the cat sat\tyes\na cat\tno\non a cat\tyes\nthe cat\tno\n")
    Path("train.tsv").write_text("the cat sat on a cat\t1\na cat sat\t0\n")
    flags = ("--input", "dev.tsv", "--labels", "dev.tsv", "--calibration", "train.tsv", "--no-probes")
    result = cli("run", "hf/./net", *flags, "--target", f"{QUICK},precision=int8").result
    assert (finding(result, "table-read")["count"], result["tasks"][0]["inputs"]) == (4, 4)
    assert result["file_inputs"][0]["shape"] == [1, 5]


def test_images_go_through_the_processor_and_sound_is_refused(cli):
    model = saved("vit", transformers.ViTImageProcessor(size={"height": 32, "width": 32}))
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)).save("a.png")
    wavfile.write("a.wav", 8000, np.ones(80, np.int16))
    assert cli("run", model, "--input", "a.png", "--target", QUICK).result["file_inputs"][0]["shape"] == [1, 3, 32, 32]
    run = cli("run", model, "--input", "a.wav", "--target", QUICK)
    assert (run.status, "takes images, and a.wav holds sound" in run.text) == (2, True)


def test_a_folder_without_its_tokenizer_is_refused(cli):
    run = cli("run", saved("bert"), "--target", QUICK)
    assert (run.status, "has no tokenizer" in run.text) == (2, True)


def test_a_setting_that_the_stored_weights_do_not_fit_is_refused(cli):
    run = cli("run", saved("bert", tokenizer()) + "(type_vocab_size=5)", "--target", QUICK)
    assert (run.status, "token_type_embeddings.weight is stored as (2, " in run.text) == (2, True)


def test_a_file_without_an_input_that_only_the_tokenizer_adds(cli, converted):
    model = saved("bert", tokenizer())
    file = converted(f'{model}(without="token_type_ids")', QUICK, "--no-probes")
    assert '(without="token_type_ids")' in cli("verify", model, file, "--no-probes").result["hints"][0]
    run = cli("verify", f'{model}(without="token_type_ids")', file, "--image-size", "8")
    assert (run.status, "a processor of its own" in run.text) == (0, True)


def test_a_decoding_step_runs_on_its_own_cache(cli):
    model, target = saved("gpt2", tokenizer()) + ":step", "onnx:dynamic=[past_key_values:2]"
    result = cli("run", model, "--target", target, "--feedback", "cache=past_key_values", "--no-probes").result
    assert (result["status"], len(result["drift"]), len(result["outputs"])) == ("pass", 16, 5)


def test_a_repositorys_own_code_is_never_run(cli):
    Path("net").mkdir()
    Path("net/own.py").write_text("open('ran', 'w')")
    Path("net/config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    for model in ("hf/./net", "hf/./net(trust_remote_code=True)"):
        run = cli("run", model, "--target", QUICK)
        assert (run.status, "never run" in run.text, Path("ran").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("dtype", "scale", "zero"), [("i2", 2**15, 0), ("i4", 2**31, 0), ("u1", 128, 128), ("f4", 1, 0)]
)
def test_sound_of_any_type_and_rate_reads_alike(dtype, scale, zero):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 300 * np.arange(rate // 10) / rate)

    wavfile.write("a.wav", 44100, (np.stack([tone(44100)] * 2, 1) * scale + zero).astype(dtype))
    assert np.abs(read_sound(Path("a.wav"), 16000) - tone(16000))[50:-50].max() < 0.01
    Path("a.wav").write_text("no sound")
    with pytest.raises(UsageError, match="not a readable WAV"):
        read_sound(Path("a.wav"), 16000)
