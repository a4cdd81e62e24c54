import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from converter_tests.compare import metrics
from converter_tests.compare.class_scores import tasks_named
from converter_tests.tasks.metric import KeptClasses


def lost_among(classes, is_lost, lead):
    kept = KeptClasses()
    for kind, lost in zip(classes, is_lost, strict=True):
        kept.add(np.array([kind]), np.array([lost]), lead)
    return list(kept.lost())


@pytest.mark.parametrize(
    ("given", "lost", "lead", "counts"),
    [
        (6, 6, 0.9, True),
        (6, 5, 0.9, True),
        (3, 3, 0.9, True),
        (2, 2, 0.9, False),
        (6, 6, 0.01, False),
        (6, 2, 1, False),
    ],
)
def test_a_class_is_lost_if_chance_does_not_explain_it(given, lost, lead, counts):
    classes = [0] * 200 + [1] * given
    assert lost_among(classes, [False] * (len(classes) - lost) + [True] * lost, lead) == [1] * counts


@given(st.integers(0, 999), st.sampled_from([2, 10, 200]))
def test_a_file_that_loses_a_few_answers_at_random_has_lost_no_class(seed, count):
    rng = np.random.default_rng(seed)
    assert lost_among(rng.integers(count, size=400), rng.random(400) < 0.02, 0.5) == []


def test_a_class_in_a_mask_is_kept_while_a_part_of_it_is():
    kept = KeptClasses()
    classes = np.repeat([0, 1, 2], [80, 10, 10])
    for _ in range(5):
        kept.add(classes, np.arange(100) >= 85, 0.9)
    assert list(kept.lost()) == [2]


@pytest.mark.parametrize(
    ("large", "is_mask"),
    [
        ([1e9], True),
        ([10_003.5, 9998.0, 20_001.0], True),
        ([1.4433757e8, 1.4433757e8], True),
        ([65504.0, 3.4e38], True),
        ([53_211.7], False),
        ([21_000.0, 34_567.0, 90_123.0], False),
    ],
)
def test_a_mask_is_a_constant_and_a_large_measurement_is_not(large, is_mask):
    assert metrics.countable(np.array([0.5, 4.0, *large])).tolist() == [True, True, *[not is_mask] * len(large)]


@pytest.mark.parametrize(
    ("name", "tasks"),
    [
        ("flower_logits", ["classes"]),
        ("dispatch", []),
        ("problem_features", ["embedding"]),
        ("audioLogits", ["values", "classes"]),
        ("optical_flow.0", ["values"]),
    ],
)
def test_names_are_read_as_words(name, tasks):
    assert tasks_named(name) == tasks
