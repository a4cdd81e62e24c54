import numpy as np
import pytest
import torch

from converter_tests.core.task import Chosen, TaskKind
from converter_tests.model.evaluation import Labels, Task
from converter_tests.tasks.metric import Answer
from converter_tests.tasks.tokens import Tokens

RNG = np.random.default_rng(0)
IDS = RNG.integers(20, size=(1, 8))
MASK = np.array([[1, 1, 1, 1, 1, 0, 0, 0]])
SCORES = RNG.normal(size=(1, 8, 20)).astype(np.float32)


def measures(actual, labels=None):
    answer = Answer("", [IDS, MASK], [SCORES], [actual])
    task = Task(TaskKind.TOKENS, (0,), "logits", Chosen.INFERRED, labels=labels)
    judge = Tokens(task, [answer], ["input_ids", "attention_mask"])
    judge.add(answer)
    return judge.measures()


def test_padded_positions_do_not_count():
    perplexity, top = measures(np.where(MASK[..., None], SCORES, -SCORES))
    assert (perplexity.loss.value, top.loss.value) == (0, 0)
    assert measures(-SCORES)[0].loss.value > 1


def test_perplexity_is_that_of_the_next_tokens():
    perplexity, _ = measures(2 * SCORES, Labels(lambda number: None, "next"))
    for found, scores in ((perplexity.pytorch, SCORES), (perplexity.converted, 2 * SCORES)):
        wanted = torch.nn.functional.cross_entropy(torch.tensor(scores[0, :4]), torch.tensor(IDS[0, 1:5])).exp()
        assert found == pytest.approx(float(wanted), rel=1e-5)
