"""Inputs for a model such as LLaVA, whose text holds a placeholder token for each patch of a picture or a sound."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...core.errors import UsageError, describe

# By the processor's argument: the setting with the placeholder's id, and where a processor keeps its mark in the text.
_MEDIA = {
    "images": ("image_token_id", ("image_token", "boi_token")),
    "audio": ("audio_token_id", ("audio_token", "boa_token")),
}


def placeholder_id(config: Any, argument: str) -> int | None:
    """Return the token that stands for the processor's `argument` in the model's text, if there is one."""
    return getattr(config, _MEDIA[argument][0], None)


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
        tokens = [getattr(self._processor, name, None) for name in _MEDIA[argument][1]]
        for mark in ("", *(str(token) for token in tokens if token)):
            with contextlib.suppress(ValueError):  # it is how a processor says that the mark is missing
                if placeholder_id(self._config, argument) in self._process(f"{mark}a", {argument: item})["input_ids"]:
                    return mark
        raise UsageError(
            f"{type(self._processor).__name__} puts no placeholder for {argument} in the text. "
            "Save the model's own processor beside it, with processor.save_pretrained"
        )
