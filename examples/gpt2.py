"""GPT-2 with a dynamic sequence length: exported on one text, and also checked on a longer one.

converter-tests run examples/gpt2.py:Gpt2 --target 'onnx:dynamic=[1]'
"""

from __future__ import annotations

from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
TEXTS = ("The converted model", "A file that loads and runs can still compute something else entirely.")


class Gpt2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gpt2 = AutoModelForCausalLM.from_pretrained(NAME)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        return {"logits": self.gpt2(input_ids, attention_mask=attention_mask, use_cache=False).logits}

    def example_inputs(self) -> list[dict[str, Tensor]]:
        tokenizer = AutoTokenizer.from_pretrained(NAME)
        return [dict(tokenizer(text, return_tensors="pt")) for text in TEXTS]
