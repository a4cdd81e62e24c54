import numpy as np
import pytest
from scipy import special

from converter_tests.core.errors import UsageError
from converter_tests.core.task import Chosen, TaskKind
from converter_tests.tasks.boxes import Detections
from converter_tests.tasks.choosing import Chooser
from converter_tests.tasks.metric import Answer

IMAGE = [np.zeros((1, 3, 64, 64), np.float32)]
TEXT = [np.ones((1, 12), np.int64)]


def chosen(make, inputs=IMAGE, told=(), labelled=()):
    each = [make(np.random.default_rng(seed)) for seed in range(12)]
    each = [one if isinstance(one, dict) else {"output": one} for one in each]
    first = [Answer("", inputs, list(one.values()), list(one.values())) for one in each]
    return Chooser(list(each[0]), first, ()).choose(told, labelled), first


def logits(rng, *shape):
    return rng.normal(size=shape) + 8 * np.eye(shape[-1])[rng.integers(shape[-1], size=shape[:-1])]


def blobs(rng, classes):
    coarse = np.eye(max(classes, 2))[rng.integers(max(classes, 2), size=(4, 4))][..., -classes:]
    return np.kron(coarse.transpose(2, 0, 1), np.ones((16, 16)))[None] * 10 - 5 + rng.normal(size=(1, classes, 64, 64))


def unit(vector):
    return vector / np.linalg.norm(vector)


@pytest.mark.parametrize(
    ("make", "inputs", "task"),
    [
        (lambda rng: logits(rng, 1, 10), IMAGE, "classes"),
        (lambda rng: logits(rng, 1, 16), IMAGE, "classes"),
        (lambda rng: special.softmax(rng.normal(size=(1, 5))), IMAGE, "classes"),
        (lambda rng: special.expit(rng.choice([-5.0, 5.0], (1, 7))), IMAGE, "classes"),
        (lambda rng: unit(rng.normal(size=(1, 50))), IMAGE, "embedding"),
        (lambda rng: 3 * rng.normal(size=(1, 128)), IMAGE, "embedding"),
        (lambda rng: rng.normal(size=(1, 12, 64)), TEXT, "embedding"),
        (lambda rng: logits(rng, 1, 12, 9), TEXT, "tokens"),
        (lambda rng: blobs(rng, 4), IMAGE, "masks"),
        (lambda rng: blobs(rng, 1), IMAGE, "masks"),
        (lambda rng: blobs(rng, 20) / 3, IMAGE, "masks"),
        (lambda rng: blobs(rng, 20) / 10, IMAGE, None),
        (lambda rng: blobs(rng, 4).argmax(1), IMAGE, "masks"),
        (lambda rng: blobs(rng, 1) + 20, IMAGE, "values"),
        (lambda rng: (blobs(rng, 3) + 10) / 20, IMAGE, "values"),
        (lambda rng: (blobs(rng, 3) + 0) / 10, IMAGE, "values"),
        (lambda rng: rng.uniform(0, 64, (1, 5, 2)), IMAGE, "keypoints"),
        (lambda rng: rng.uniform(0, 64, (1, 6)), IMAGE, None),
        (lambda rng: rng.uniform(0, 1, (1, 6)), IMAGE, None),
        (lambda rng: rng.normal(size=(1, 6)), IMAGE, None),
        (lambda rng: rng.normal(size=(1, 7, 8, 8)), IMAGE, None),
        (lambda rng: rng.uniform(size=(1, 20, 7)), IMAGE, None),
    ],
)
def test_a_task_is_inferred_and_a_doubtful_one_is_not(make, inputs, task):
    (found,), _ = chosen(make, inputs)
    assert (found.kind, found.chosen) == ((task, "inferred") if task else ("values", "unknown"))


CORNERS = np.array([[8.0, 8, 24, 28], [30, 36, 60, 50]])
CENTRED = np.array([[16.0, 18, 16, 20], [45, 43, 30, 14]])


def rows(rng, boxes, low=0.001):
    """Two objects, of classes 2 and 0, among 40 rows."""
    scores = np.full((40, 3), low)
    scores[[3, 17], [2, 0]] = 0.9
    numbers = rng.uniform(1, 30, (40, 4))
    numbers[[3, 17]] = boxes
    return numbers, scores


def yolo_v5(rng):
    numbers, scores = rows(rng, CENTRED)
    return np.hstack([numbers, scores.max(1, keepdims=True), special.softmax(20 * scores, axis=1)])[None]


def detr(rng):
    numbers, scores = rows(rng, CENTRED)
    return {"logits": np.log(np.hstack([scores, 1 - scores.sum(1, keepdims=True)]))[None], "pred": numbers[None] / 64}


def final(rng):
    count = rng.integers(2, 4)
    boxes = np.vstack([CORNERS, [1, 1, 5, 5]])[:count]
    return {"boxes": boxes, "labels": np.array([2, 0, 1])[:count], "scores": np.array([0.9, 0.8, 0.1])[:count]}


@pytest.mark.parametrize(
    "make",
    [
        lambda rng: np.hstack(rows(rng, CENTRED)).T[None],
        lambda rng: np.hstack(rows(rng, CORNERS))[None],
        lambda rng: (np.hstack(rows(rng, CENTRED)) / [64, 64, 64, 64, 1, 1, 1])[None],
        lambda rng: dict(zip("ab", (one[None] for one in rows(rng, CORNERS)), strict=True)),
        lambda rng: {"a": special.logit(rows(rng, CORNERS)[1])[None], "b": rows(rng, CORNERS)[0][None]},
        lambda rng: np.vstack([np.hstack([CORNERS, [[0.9, 2], [0.8, 0]]]), np.zeros((8, 6))])[None],
        lambda rng: (np.hstack(rows(rng, CENTRED)) / [64, 64, 64, 64, 1, 1, 1]).T[None],
        yolo_v5,
        detr,
        final,
    ],
)
def test_every_form_of_boxes_reads_the_same(make):
    (task,), first = chosen(make)
    boxes = task.box_form.read(first[0].expected, (64, 64), 0.3)
    assert (task.kind, boxes.classes.tolist()) == ("boxes", [2, 0])
    assert boxes.corners == pytest.approx(CORNERS)


def test_the_order_of_boxes_never_matters_but_sunken_scores_do():
    (task,), first = chosen(lambda rng: np.hstack(rows(rng, CORNERS))[None])

    def loss(change):
        judge = Detections(task, first)
        for answer in first:
            judge.add(Answer("", IMAGE, answer.expected, [change(answer.expected[0])]))
        return judge.measures()[0].loss.value

    assert loss(lambda table: table[:, ::-1]) == 0
    assert loss(lambda table: table * [1, 1, 1, 1, 0.1, 0.1, 0.1]) == 1


def two(rng):
    return {"first": rng.uniform(0, 9, (1, 6)), "second": logits(rng, 1, 5)}


def test_a_task_that_is_told_goes_to_the_output_that_looks_like_it_unless_one_is_named():
    tasks, _ = chosen(two, told=[("", TaskKind.CLASSES)])
    assert [(one.kind, one.chosen) for one in tasks] == [("values", Chosen.UNKNOWN), ("classes", Chosen.GIVEN)]
    tasks, _ = chosen(two, told=[("first", TaskKind.EMBEDDING)])
    assert [one.kind for one in tasks] == ["embedding", "classes"]


@pytest.mark.parametrize(
    ("told", "words"),
    [(("", TaskKind.BOXES), "fits no output.*--decode"), (("frist", TaskKind.VALUES), "Did you mean first")],
)
def test_a_task_that_does_not_fit_is_refused(told, words):
    with pytest.raises(UsageError, match=words):
        chosen(two, told=[told])
