"""A changed class costs the same, whatever the scale of the scores."""

import numpy as np
import pytest

from converter_tests.core.task import Chosen, TaskKind
from converter_tests.model.evaluation import Task
from converter_tests.tasks import classes
from converter_tests.tasks.masks import Masks
from converter_tests.tasks.metric import Answer


@pytest.mark.parametrize("kind", [TaskKind.CLASSES, TaskKind.MASKS])
@pytest.mark.parametrize("scale", [0.001, 0.1, 10])
def test_small_scores_hide_no_loss(kind, scale):
    rng = np.random.default_rng(0)
    answers = []
    for number in range(100):
        winners = np.moveaxis(np.eye(5)[rng.integers(5, size=(1, 8, 8) if kind is TaskKind.MASKS else 1)], -1, 1)
        scores = scale * (winners + rng.normal(0, 0.1, winners.shape))
        answers.append(Answer("", [], [scores], [scores if number % 5 else np.roll(scores, 1, axis=1)]))
    task = Task(name="output", kind=kind, places=(0,), chosen=next(iter(Chosen)))
    judge = Masks(task, answers) if kind is TaskKind.MASKS else classes.metric_for(task, answers, ())
    for answer in answers:
        judge.add(answer)
    assert 0.18 < judge.measures()[0].loss.value < 0.35  # a fifth of the answers are lost
