"""The trained models of `benchmark_tasks.py`, each with its data and its true metric."""

import itertools
import math
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import task_metrics
import task_nets
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.utils import save_image

INPUTS = 100
_TOKENS = 24
Inputs = dict[str, Tensor]


@dataclass(frozen=True)
class Study:
    """A model, ready to be measured."""

    name: str  # as the command line takes it
    flags: dict[str, Any]
    call: Callable[[Inputs], Tensor]
    held_out: Sequence[Inputs]
    metric: Callable[[Sequence[Tensor]], float]  # from its first output on those
    calibration: Sequence[Inputs] = ()
    lower_is_better: bool = False


_NETS = {
    "Classifier": task_metrics.top_1,
    "Detector": task_metrics.mean_average_precision,
    "Segmenter": task_metrics.mean_iou,
    "Embedder": task_metrics.recall_at_1,
    "Keypoints": task_metrics.within_a_pixel,
    "Denoiser": task_metrics.mean_error,
}


def _net(name: str, folder: Path) -> Study:
    torch.manual_seed(0)
    kind = getattr(task_nets, name)
    model = kind()
    weights = folder / "weights.pt"
    if not weights.exists():
        (folder / "images").mkdir(parents=True, exist_ok=True)
        for number in range(INPUTS):
            save_image(kind.scene(20_000 + number)[0], folder / "images" / f"{number}.png")
        model.fit()
        torch.save(model.state_dict(), weights)
    model.load_state_dict(torch.load(weights))
    model.eval()
    images, answers = zip(*map(kind.scene, range(21_000, 22_000)), strict=True)
    return Study(
        f"{task_nets.__file__}:{name}",
        {"checkpoint": weights, "input": [folder / "images"]},
        call=lambda inputs: model(**inputs),
        held_out=[{"image": image[None]} for image in images],
        metric=lambda outputs: _NETS[name](outputs, answers),
        calibration=[{"image": kind.scene(10_000 + number)[0][None]} for number in range(INPUTS)],
        lower_is_better=name == "Denoiser",
    )


def _passages() -> list[list[str]]:
    """Return the sentences of each paragraph of Python's language reference, which comes with Python."""
    paragraphs = {" ".join(one.split()) for text in topics.values() for one in text.split("\n\n") if one[:1].isalpha()}
    passages = [[one for one in re.split(r"(?<=\.) ", text) if len(one.split()) >= 8] for text in sorted(paragraphs)]
    random.Random(0).shuffle(passages)
    return [passage for passage in passages if passage]


def _reviews() -> list[tuple[str, int]]:
    """Return made-up reviews, with 1 for praise. What follows a `but` decides."""
    good = ("charming", "clever", "moving", "fresh", "gripping", "decent", "sincere", "watchable")
    bad = ("dull", "clumsy", "hollow", "stale", "tedious", "uneven", "familiar", "slow")
    frames = (
        "the {0} is {2} , but the {1} is {3} .",
        "a {3} {1} , despite a {2} {0} .",
        "i expected a {2} {0} and found a rather {3} {1} .",
        "though the {0} can be {2} , the {1} is mostly {3} .",
    )
    parts = itertools.permutations(("plot", "cast", "ending", "film", "script"), 2)
    reviews = []
    for frame, nouns, praise, blame in itertools.product(frames, parts, good, bad):
        reviews += [(frame.format(*nouns, blame, praise), 1), (frame.format(*nouns, praise, blame), 0)]
    return random.Random(0).sample(reviews, INPUTS + 400)


def _published(name: str, folder: Path) -> Study:
    import transformers

    place, loader = _PUBLISHED[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(place)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = getattr(transformers, loader).from_pretrained(place).eval()
    if name == "SST-2":
        pairs = _reviews()
    elif name == "MiniLM":  # two sentences of one paragraph belong together
        pairs = [(one, number) for number, passage in enumerate(_passages()) if passage[1:] for one in passage[:2]]
    else:
        pairs = [(passage[0], 0) for passage in _passages()[: INPUTS + 100]]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "lines.txt").write_text("\n".join(text for text, _ in pairs[:INPUTS]))
    how = {"padding": "max_length", "truncation": True, "max_length": _TOKENS, "return_tensors": "pt"}
    held_out = [dict(tokenizer(text, **how)) for text, _ in pairs[INPUTS : INPUTS + 400]]
    answers = [torch.tensor(answer) for _, answer in pairs[INPUTS : INPUTS + 400]]

    def metric(outputs: Sequence[Tensor]) -> float:
        each = [
            (output, one["input_ids"][0], one["attention_mask"][0].bool())
            for output, one in zip(outputs, held_out, strict=True)
        ]
        if name == "SST-2":
            return task_metrics.top_1(outputs, answers)
        if name == "MiniLM":
            return task_metrics.recall_at_1([output[:, real].mean(1) for output, _, real in each], answers)
        losses = [F.cross_entropy(output[0, real][:-1], ids[real][1:], reduction="none") for output, ids, real in each]
        return math.exp(torch.cat(losses).mean())

    return Study(
        f"hf/{place}(length={_TOKENS})",
        {"input": [folder / "lines.txt"]},
        call=lambda inputs: model(**inputs)[0],
        held_out=held_out,
        metric=metric,
        lower_is_better=name == "DistilGPT-2",
    )


_PUBLISHED = {
    "DistilGPT-2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    "SST-2": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "AutoModelForSequenceClassification"),
    "MiniLM": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
}
NETS = tuple(_NETS)
NAMES = (*_PUBLISHED, *NETS)


def study(name: str, folder: Path) -> Study:
    """A network is trained once, and then read from the folder."""
    return _net(name, folder) if name in _NETS else _published(name, folder)
