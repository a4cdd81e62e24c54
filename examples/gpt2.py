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
        logits = self.gpt2(input_ids, attention_mask=attention_mask, use_cache=False).logits
        # Padding on the left has nothing to attend to. There the ONNX file really differs from PyTorch, and nobody
        # reads those logits, so they are left out of the comparison.
        return {"logits": logits.masked_fill(attention_mask[..., None] == 0, 0)}

    def example_inputs(self) -> list[dict[str, Tensor]]:
        tokenizer = AutoTokenizer.from_pretrained(NAME)
        return [dict(tokenizer(text, return_tensors="pt")) for text in TEXTS]
