"""Trained MiniLM on a few sentences, for the precision benchmark."""

from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = (
    "The converted model loads and runs.",
    "Rain is expected in the north by Thursday evening, with snow on the hills.",
    "How do I reset my password?",
    "She planted tomatoes, beans and three rows of onions.",
    "Quarterly revenue fell by four percent.",
    "The goalkeeper saved two penalties in the final.",
    "Stir the sauce until it thickens, then add the cheese.",
    "No.",
)


class MiniLm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bert = AutoModel.from_pretrained(NAME, add_pooling_layer=False)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> dict[str, Tensor]:
        return {"last_hidden_state": self.bert(input_ids, attention_mask, token_type_ids).last_hidden_state}

    def example_inputs(self) -> list[dict[str, Tensor]]:
        tokenizer = AutoTokenizer.from_pretrained(NAME)
        return [dict(tokenizer(text, padding="max_length", max_length=20, return_tensors="pt")) for text in TEXTS]
