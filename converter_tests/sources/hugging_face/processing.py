"""From sentences, images and sound to a model's arguments, through its own tokenizer and processors."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps

from ...core.errors import UsageError, describe, suggest
from ...core.files import shown
from ..built import Call
from ..media import read_image, read_sentences, read_sound
from . import samples

MAX_EXAMPLES = 5000
_TEXT, _IMAGE, _SOUND = "text", "images", "sound"
_ARGUMENTS = {"input_ids": _TEXT, "pixel_values": _IMAGE, "input_features": _SOUND, "input_values": _SOUND}
_LOADERS = {_TEXT: "AutoTokenizer", _IMAGE: "AutoImageProcessor", _SOUND: "AutoFeatureExtractor"}
_DECODED = 4  # tokens that a decoder is given
Tensors = dict[str, torch.Tensor]


class Processor:
    """Every example is a batch of one. All get one size, since a converted file mostly has one."""

    def __init__(
        self, place: str, module: Any, revision: str | None, length: int | None, without: Sequence[str]
    ) -> None:
        """`without` names arguments that the model is not to get, though its processor makes them."""
        self._module, self._length = module, length
        self._arguments = list(inspect.signature(module.forward).parameters)
        if unknown := set(without) - set(self._arguments):
            raise UsageError(f"without names no argument: {min(unknown)}.{suggest(min(unknown), self._arguments)}")
        self._arguments = [name for name in self._arguments if name not in without]
        kinds = dict.fromkeys(kind for name, kind in _ARGUMENTS.items() if name in self._arguments)
        if not kinds:
            raise UsageError(f"{type(module).__name__} takes no text, image or sound. Call it from a .py file")
        if length and _TEXT not in kinds:
            raise UsageError(f"length counts tokens, and {type(module).__name__} takes no text")
        self._tools: dict[str, Any] = {}
        for kind in kinds:
            try:
                loader = getattr(transformers, _LOADERS[kind])
                self._tools[kind] = loader.from_pretrained(place, revision=revision, trust_remote_code=False)
            except Exception as error:
                raise UsageError(f"the processor of {place} for {kind} cannot be loaded: {describe(error)}") from None
        # Where its files are missing, transformers makes a tokenizer that knows no word.
        if _TEXT in kinds and len(self._tools[_TEXT]) <= len(self._tools[_TEXT].all_special_ids) + 1:
            raise UsageError(f"{place} has no tokenizer; save it there too, with tokenizer.save_pretrained")

    def built_in(self) -> list[tuple[str, Call]]:
        calls = self._calls({})
        return [(f"on built-in input {number}", call) for number, call in enumerate(calls, 1)]

    def read(self, files: Sequence[Path]) -> list[tuple[Path, str, Call]]:
        """A kind of input that the files lack gets the built-in ones."""
        items: dict[str, list[Any]] = {}
        origins: dict[str, list[tuple[Path, str]]] = {}
        for file in files:
            kind = {".txt": _TEXT, ".wav": _SOUND}.get(file.suffix.lower(), _IMAGE)
            if kind not in self._tools:
                raise UsageError(f"the model takes {' and '.join(self._tools)}, and {shown(file)} holds {kind}")
            found: dict[str, Any]
            if kind == _TEXT:
                found = {f"line {number} of {shown(file)}": line for number, line in read_sentences(file).items()}
            else:
                item = read_image(file) if kind == _IMAGE else read_sound(file, self._tools[kind].sampling_rate)
                found = {shown(file): item}
            items.setdefault(kind, []).extend(found.values())
            origins.setdefault(kind, []).extend((file, f"on {words}") for words in found)
            if len(items[kind]) > MAX_EXAMPLES:
                raise UsageError(f"{shown(file)} takes the inputs past the limit of {MAX_EXAMPLES} examples")
        longest = max(origins.values(), key=len)
        pairs = zip(longest, self._calls(items), strict=False)
        return [(file, words, call) for (file, words), call in pairs]

    def _calls(self, items: dict[str, list[Any]]) -> list[Call]:
        steps: dict[str, tuple[Callable[[], list[Any]], Callable[[list[Any]], Iterable[Tensors]]]] = {
            _TEXT: (samples.sentences, self._tokens),
            _IMAGE: (samples.pictures, self._pixels),
            _SOUND: (lambda: samples.sounds(self._tools[_SOUND].sampling_rate), self._features),
        }
        columns = [list(steps[kind][1](items.get(kind) or steps[kind][0]())) for kind in self._tools]
        rows = itertools.islice(zip(*map(itertools.cycle, columns), strict=False), max(map(len, columns)))
        merged = [{key: value for part in (*row, self._decoder_ids()) for key, value in part.items()} for row in rows]
        return [((), {name: one[name] for name in self._arguments if name in one}) for one in merged]

    def _tokens(self, sentences: list[str]) -> Iterable[Tensors]:
        tokenizer = self._tools[_TEXT]
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
        most = min(tokenizer.model_max_length, getattr(self._module.config, "max_position_embeddings", None) or 10**9)
        padding, length = ("max_length", self._length) if self._length else ("longest", min(most, 10**9))
        return _rows(tokenizer(sentences, padding=padding, truncation=True, max_length=length, return_tensors="pt"))

    def _pixels(self, images: list[Image.Image]) -> Iterable[Tensors]:
        def process(image: Image.Image) -> Tensors:
            return dict(self._tools[_IMAGE](images=image.convert("RGB"), return_tensors="pt"))

        done = list(map(process, images))
        if len({one["pixel_values"].shape for one in done}) == 1:
            return done
        return [process(ImageOps.fit(image, images[0].size)) for image in images]  # it keeps each one's proportions

    def _features(self, sounds: list[np.ndarray]) -> Iterable[Tensors]:
        extractor = self._tools[_SOUND]
        # Some extractors always pad to a length that the model needs, and asking them to pad would shorten that.
        alone = [dict(extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="pt")) for sound in sounds]
        if len({tuple(tensor.shape for tensor in one.values()) for one in alone}) == 1:
            return alone
        return _rows(extractor(sounds, sampling_rate=extractor.sampling_rate, padding=True, return_tensors="pt"))

    def _decoder_ids(self) -> Tensors:
        if "decoder_input_ids" not in self._arguments:
            return {}
        config = self._module.config
        owners = config, getattr(self._module, "generation_config", None), getattr(config, "decoder", None)
        starts = (getattr(owner, "decoder_start_token_id", None) for owner in owners)
        start = next((one for one in starts if one is not None), 0)
        return {"decoder_input_ids": torch.tensor([[start, *range(20, 19 + _DECODED)]])}


def _rows(batch: Any) -> list[Tensors]:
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
