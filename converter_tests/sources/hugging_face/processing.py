"""From sentences, images and sound to a model's arguments, through its own tokenizer and processor."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps

from ...core.errors import UsageError, describe, suggest
from ...core.files import shown
from ...core.finding import Finding, FindingKind, Severity
from ..built import Call
from ..media import read_image, read_sound
from ..sentences import TABLE_SUFFIXES, Text, read_sentences

# What a model says of its inputs: how many tokens fit, and how many channels a picture has.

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


# Built-in sentences, pictures and sounds. Their lengths differ, so that some are padded.


def sentences() -> list[str]:
    return [
        "On 14 March the harbour's old crane lifted 3,200 crates, and nobody thought that it would last the winter.",
        "Is the library open on Sundays?",
        "Stir the flour into the warm milk, then wait until it thickens.",
    ]


def pictures() -> list[Image.Image]:
    """Patches of colour at three scales, with grain."""
    random = np.random.default_rng(0)
    made = []
    for _ in range(2):
        coarse = (random.integers(0, 256, (cells, cells, 3), np.uint8) for cells in (3, 12, 60))
        layers = [np.asarray(Image.fromarray(one).resize((320, 240), Image.Resampling.BICUBIC)) for one in coarse]
        pixels = np.average(layers, axis=0, weights=(4, 3, 1)) + random.normal(0, 4, (240, 320, 3))
        made.append(Image.fromarray((1.5 * pixels - 64).clip(0, 255).astype(np.uint8)))
    return made


def sounds(rate: int) -> list[np.ndarray]:
    """A gliding voice-like tone in syllables, over faint noise."""
    random = np.random.default_rng(0)
    made = []
    for seconds, pitch in ((2.0, 120), (1.2, 210)):
        time = np.arange(int(seconds * rate)) / rate
        phase = 2 * np.pi * pitch * (time + 0.1 * time**2)
        voice = sum(np.sin(order * phase) / order for order in range(1, 16)) * np.sin(2 * np.pi * 2 * time) ** 2
        made.append((0.2 * voice + random.normal(0, 0.005, time.shape)).astype(np.float32))
    return made


# Inputs for a model such as LLaVA, whose text holds a placeholder token for each patch of a picture or a sound.

# By the processor's argument: the setting with the placeholder's id, and where a processor keeps its mark in the text.
_PLACEHOLDERS = {
    "images": ("image_token_id", ("image_token", "boi_token")),
    "audio": ("audio_token_id", ("audio_token", "boa_token")),
}


def placeholder_id(config: Any, argument: str) -> int | None:
    """Return the token that stands for the processor's `argument` in the model's text, if there is one."""
    return getattr(config, _PLACEHOLDERS[argument][0], None)


class Prompter:
    """Gives a sentence and its media to the model's processor together, since only that knows how many tokens."""

    def __init__(self, processor: Any, config: Any) -> None:
        self._processor = processor
        self._config = config

    def tensors(
        self, sentences: Sequence[str], media: Sequence[Mapping[str, Any]], length: int | None, most: int | None
    ) -> tuple[list[dict[str, torch.Tensor]], list[str]]:
        """Return an example for each sentence, and the sentences that were cut.

        All have `length` tokens, or else as many as the longest but `most`.
        """
        marks = [self._mark(argument, item) for argument, item in media[0].items()]
        texts = ["".join(mark for mark in marks if mark not in sentence) + sentence for sentence in sentences]
        pairs = list(zip(texts, media, strict=True))
        try:
            lengths = [self._process(text, items, truncation=False)["input_ids"].shape[1] for text, items in pairs]
            length = length or min(max(lengths), most or max(lengths))
            examples = [
                self._process(text, items, padding="max_length", truncation=True, max_length=length)
                for text, items in pairs
            ]
        except ValueError as error:
            raise UsageError(f"the model's processor cannot fit the text to its media: {describe(error)}") from None
        return examples, [sentence for sentence, own in zip(sentences, lengths, strict=True) if own > length]

    def _process(self, text: str, items: Mapping[str, Any], **how: Any) -> dict[str, torch.Tensor]:
        media = {argument: [item] for argument, item in items.items()}
        return dict(self._processor(text=[text], **media, **how, return_tensors="pt"))

    def _mark(self, argument: str, item: Any) -> str:
        """Return what a sentence must hold to get its placeholders. Some processors add those unasked."""
        tokens = [getattr(self._processor, name, None) for name in _PLACEHOLDERS[argument][1]]
        for mark in ("", *(str(token) for token in tokens if token)):
            with contextlib.suppress(ValueError):  # it is how a processor says that the mark is missing
                if placeholder_id(self._config, argument) in self._process(f"{mark}a", {argument: item})["input_ids"]:
                    return mark
        raise UsageError(
            f"{type(self._processor).__name__} puts no placeholder for {argument} in the text. "
            "Save the model's own processor beside it, with processor.save_pretrained"
        )


_TEXT = "text"
_IMAGE = "images"
_SOUND = "sound"
MAX_EXAMPLES = {_TEXT: 100_000, _IMAGE: 5000, _SOUND: 5000}
_KINDS = {".wav": _SOUND, **dict.fromkeys((".txt", *TABLE_SUFFIXES), _TEXT)}  # any other file is an image
_ARGUMENTS = {"input_ids": _TEXT, "pixel_values": _IMAGE, "input_features": _SOUND, "input_values": _SOUND}
_LOADERS = {_TEXT: "AutoTokenizer", _IMAGE: "AutoImageProcessor", _SOUND: "AutoFeatureExtractor"}
_MEDIA = {_IMAGE: "images", _SOUND: "audio"}  # as a processor names its arguments
_UNLIMITED = 10**9  # a tokenizer that has no limit states a larger one
_DECODED = 4  # tokens that a decoder is given
_SOUND_END = 0.1  # seconds, which is more than an extractor's last window may drop
NamedTensors = dict[str, torch.Tensor]

TEXT_CUT = FindingKind(
    "text-cut", Severity.UNCHECKED, "the end of {count} of the texts, cut to {tokens} tokens: {inputs:3}"
)
SOUND_CUT = FindingKind(
    "sound-cut", Severity.UNCHECKED, "the end of {count} of the sounds, cut by the model's processor: {inputs:3}"
)


class Processor:
    """Every example is a batch of one. All get one size, since a converted file mostly has one."""

    def __init__(
        self, place: str, module: Any, revision: str | None, length: int | None, without: Sequence[str]
    ) -> None:
        """`without` names arguments that the model is not to get, though its processor makes them."""
        self._module = module
        self._length = length
        self._shapes: dict[tuple[int, int], torch.Size] = {}  # of the pixels, by an image's size
        self._cut: dict[str, dict[str, None]] = {_TEXT: {}, _SOUND: {}}  # the user's inputs, in words
        self._arguments = list(inspect.signature(module.forward).parameters)
        unknown = set(without) - set(self._arguments)
        if unknown:
            raise UsageError(f"without names no argument: {min(unknown)}.{suggest(min(unknown), self._arguments)}")
        self._arguments = [name for name in self._arguments if name not in without]
        kinds = dict.fromkeys(kind for name, kind in _ARGUMENTS.items() if name in self._arguments)
        if not kinds:
            raise UsageError(f"{type(module).__name__} takes no text, image or sound. Call it from a .py file")
        if length and _TEXT not in kinds:
            raise UsageError(f"length counts tokens, and {type(module).__name__} takes no text")
        if length and length > (most_tokens(module) or length):
            raise UsageError(f"length is {length}, but the model has positions for {most_tokens(module)} tokens")
        self._tools = {kind: _load(_LOADERS[kind], kind, place, revision) for kind in kinds}
        # Where its files are missing, transformers makes a tokenizer that knows no word.
        if _TEXT in kinds and len(self._tools[_TEXT]) <= len(self._tools[_TEXT].all_special_ids) + 1:
            raise UsageError(f"{place} has no tokenizer; save it there too, with tokenizer.save_pretrained")
        media = [kind for kind in kinds if kind in _MEDIA and _TEXT in kinds]
        self._in_text = [kind for kind in media if placeholder_id(module.config, _MEDIA[kind]) is not None]
        if self._in_text:
            processor = _load("AutoProcessor", f"text with {self._in_text[0]}", place, revision)
            self._tools[_TEXT] = getattr(processor, "tokenizer", self._tools[_TEXT])
            self._prompter = Prompter(processor, module.config)
        if _TEXT in kinds:
            tokenizer = self._tools[_TEXT]
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token

    @property
    def takes_media(self) -> bool:
        return bool(self._tools.keys() & _MEDIA.keys())

    @property
    def reduces_labels(self) -> bool:
        return bool(getattr(self._tools.get(_IMAGE), "do_reduce_labels", False))

    def keeps_proportions(self) -> bool:
        return _IMAGE in self._tools and self._shape((96, 64)) != self._shape((64, 96))

    def pixels(self, first: tuple[int, int], image: Image.Image) -> torch.Tensor:
        """Return what the model gets of an image, among inputs whose first image has the size `first`."""
        (tensors,) = self._pixels([self._like_first(first, image)])
        return tensors["pixel_values"]

    def cut_inputs(self) -> list[Finding]:
        texts, sounds = list(self._cut[_TEXT]), list(self._cut[_SOUND])
        findings = [SOUND_CUT(count=len(sounds), inputs=sounds[:50])] if sounds else []
        if texts:
            findings.append(TEXT_CUT(count=len(texts), tokens=self._length or self._most_tokens(), inputs=texts[:50]))
        return findings

    def built_in(self) -> list[tuple[str, Call]]:
        calls, _ = self._calls({})
        return [(f"on built-in input {number}", call) for number, call in enumerate(calls, 1)]

    def read(self, files: Sequence[Path]) -> list[tuple[Path, str, Call]]:
        """A kind of input that the files lack gets the built-in ones."""
        items: dict[str, list[Any]] = {}
        origins: dict[str, list[tuple[Path, str]]] = {}
        for file in files:
            kind = _KINDS.get(file.suffix.lower(), _IMAGE)
            if kind not in self._tools:
                raise UsageError(f"the model takes {' and '.join(self._tools)}, and {shown(file)} holds {kind}")
            found: dict[str, Any]
            if kind == _TEXT:
                found = {f"line {number} of {shown(file)}": line for number, line in read_sentences(file).items()}
            else:
                item = read_image(file) if kind == _IMAGE else read_sound(file, self._tools[kind].sampling_rate)
                found = {shown(file): item}
            items.setdefault(kind, []).extend(found.values())
            origins.setdefault(kind, []).extend((file, words) for words in found)
            if len(items[kind]) > MAX_EXAMPLES[kind]:
                raise UsageError(f"{shown(file)} takes the inputs past the limit of {MAX_EXAMPLES[kind]} examples")
        calls, cut = self._calls(items)
        if _TEXT in items:  # what is read later, such as calibration data, must fit the same file
            self._length = calls[0][1]["input_ids"].shape[1]
        for kind, is_cut in ((_TEXT, cut.__contains__), (_SOUND, self._loses_end)):
            read = zip(origins.get(kind, ()), items.get(kind, ()), strict=True)
            self._cut[kind] |= dict.fromkeys(words for (_, words), item in read if is_cut(item))
        longest = max(origins.values(), key=len)
        return [(file, f"on {words}", call) for (file, words), call in zip(longest, calls, strict=False)]

    def _calls(self, given: dict[str, list[Any]]) -> tuple[list[Call], set[Text]]:
        """Return the calls, and the sentences that were cut."""
        items = {kind: given.get(kind) or self._samples(kind) for kind in self._tools}
        if _IMAGE in items:
            items[_IMAGE] = [self._like_first(items[_IMAGE][0].size, image) for image in items[_IMAGE]]
        columns: list[list[NamedTensors]] = []
        cut: Sequence[Text] = []
        if _TEXT in items:
            sentences, media = items.pop(_TEXT), {kind: items.pop(kind) for kind in self._in_text}
            texts, cut = self._prompts(sentences, media) if media else self._tokens(sentences)
            columns.append(texts)
        steps: dict[str, Callable[[list[Any]], Iterable[NamedTensors]]] = {_IMAGE: self._pixels, _SOUND: self._features}
        columns += [list(steps[kind](items[kind])) for kind in items]
        merged = [
            {key: value for part in (*row, self._decoder_ids()) for key, value in part.items()}
            for row in _side_by_side(columns)
        ]
        return [((), {name: one[name] for name in self._arguments if name in one}) for one in merged], set(cut)

    def _samples(self, kind: str) -> list[Any]:
        if kind == _SOUND:
            return sounds(self._tools[_SOUND].sampling_rate)
        return sentences() if kind == _TEXT else pictures()

    def _most_tokens(self) -> int | None:
        stated = self._tools[_TEXT].model_max_length
        limits = (most_tokens(self._module), stated if 0 < stated < _UNLIMITED else None)
        return min((int(limit) for limit in limits if limit), default=None)

    def _tokens(self, sentences: list[Text]) -> tuple[list[NamedTensors], Sequence[Text]]:
        length = self._length or self._most_tokens()
        padding = "max_length" if self._length else "longest"
        tokenizer = self._tools[_TEXT]
        whole = tokenizer(sentences, truncation=False, verbose=False)["input_ids"]
        cut = [sentence for sentence, ids in zip(sentences, whole, strict=True) if length and len(ids) > length]
        batch = tokenizer(sentences, padding=padding, truncation=bool(length), max_length=length, return_tensors="pt")
        return _rows(batch), cut

    def _prompts(self, sentences: list[Text], media: dict[str, list[Any]]) -> tuple[list[NamedTensors], Sequence[Text]]:
        if not all(isinstance(sentence, str) for sentence in sentences):
            raise UsageError(f"beside {' and '.join(media)}, the model takes single sentences, and no pairs")
        rows = _side_by_side([sentences, *media.values()])
        arguments = [_MEDIA[kind] for kind in media]
        items = [dict(zip(arguments, row[1:], strict=True)) for row in rows]
        return self._prompter.tensors([row[0] for row in rows], items, self._length, self._most_tokens())

    def _like_first(self, first: tuple[int, int], image: Image.Image) -> Image.Image:
        """Return the image with the model's channels, and at the first one's size if it would get another shape."""
        image = image.convert(image_mode(self._module))
        return image if self._shape(image.size) == self._shape(first) else ImageOps.fit(image, first)

    def _shape(self, size: tuple[int, int]) -> torch.Size:
        if size not in self._shapes:
            (tensors,) = self._pixels([Image.new(image_mode(self._module), size)])
            self._shapes[size] = tensors["pixel_values"].shape
        return self._shapes[size]

    def _pixels(self, images: list[Image.Image]) -> Iterable[NamedTensors]:
        processor = self._tools[_IMAGE]
        how: dict[str, Any] = {}
        if images[0].mode != "RGB":
            how["do_convert_rgb"] = False
            for name in ("image_mean", "image_std"):
                # A processor's defaults repeat one number for three channels, whatever the model takes.
                values = np.unique(getattr(processor, name, None) or [])
                if len(values) == 1:
                    how[name] = values.tolist() * len(images[0].getbands())
        return (dict(processor(images=image, **how, return_tensors="pt")) for image in images)

    def _features(self, sounds: list[np.ndarray]) -> Iterable[NamedTensors]:
        extractor = self._tools[_SOUND]
        # Some extractors always pad to a length that the model needs, and asking them to pad would shorten that.
        alone = [dict(extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="pt")) for sound in sounds]
        if len({tuple(tensor.shape for tensor in one.values()) for one in alone}) == 1:
            return alone
        return _rows(extractor(sounds, sampling_rate=extractor.sampling_rate, padding=True, return_tensors="pt"))

    def _loses_end(self, sound: np.ndarray) -> bool:
        """Extractors state their limits in many ways, so see whether another ending changes anything."""
        other = sound.copy()
        end = other[-int(_SOUND_END * self._tools[_SOUND].sampling_rate) :]
        end += np.random.default_rng(0).uniform(-0.5, 0.5, end.shape)
        own, changed = self._features([sound, other])
        return all(torch.equal(own[name], changed[name]) for name in own)

    def _decoder_ids(self) -> NamedTensors:
        if "decoder_input_ids" not in self._arguments:
            return {}
        config = self._module.config
        owners = config, getattr(self._module, "generation_config", None), getattr(config, "decoder", None)
        starts = (getattr(owner, "decoder_start_token_id", None) for owner in owners)
        start = next((one for one in starts if one is not None), 0)
        return {"decoder_input_ids": torch.tensor([[start, *range(20, 19 + _DECODED)]])}


def _load(loader: str, what: str, place: str, revision: str | None) -> Any:
    try:
        return getattr(transformers, loader).from_pretrained(place, revision=revision, trust_remote_code=False)
    except Exception as error:
        raise UsageError(f"the processor of {place} for {what} cannot be loaded: {describe(error)}") from None


def _side_by_side(columns: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
    """Return a row for each item of the longest column. The shorter ones start again."""
    return list(itertools.islice(zip(*map(itertools.cycle, columns), strict=False), max(map(len, columns))))


def _rows(batch: Any) -> list[NamedTensors]:
    count = len(next(iter(batch.values())))
    return [{name: tensor[row : row + 1] for name, tensor in batch.items()} for row in range(count)]


@torch.no_grad()
def decoding_steps(module: Any, prompts: Sequence[Call]) -> list[Call]:
    """For each prompt, the call that takes one more token and the cache of those before it."""
    if module.config.is_encoder_decoder or not module.can_generate() or "input_ids" not in prompts[0][1]:
        raise UsageError(f":step is for a language model that is only a decoder, which {type(module).__name__} is not")
    texts = [kwargs["input_ids"][:, kwargs["attention_mask"][0].bool()] for _, kwargs in prompts]
    size = min(text.shape[1] for text in texts) - 1
    caches = [module(text[:, :size], use_cache=True).past_key_values for text in texts]
    return [
        ((), {"input_ids": text[:, size : size + 1], "past_key_values": cache, "use_cache": True})
        for text, cache in zip(texts, caches, strict=True)
    ]
