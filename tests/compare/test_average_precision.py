import numpy as np
import pytest
from task_metrics import coco_map

from converter_tests.compare.boxes import Boxes, Ranking
from converter_tests.compare.intervals import GROUPS, Tally, interval, unseen_share


def coco(image, boxes, row):
    left, top, right, bottom = boxes.corners[row].tolist()
    return {"image_id": image, "category_id": int(boxes.classes[row]), "bbox": [left, top, right - left, bottom - top]}


@pytest.mark.parametrize("seed", range(8))
def test_our_map_is_that_of_pycocotools(seed):
    """With crowds, doubles, strays, tied scores, empty images, and a class that has no label."""
    rng = np.random.default_rng(seed)
    ranking, labels, detections = Ranking(), [], []
    for image in range(40):
        count = rng.integers(0, 8)
        starts = rng.uniform(0, 60, (count, 2))
        corners = np.hstack([starts, starts + rng.uniform(10, 50, (count, 2))])
        true = Boxes(corners, rng.integers(0, 3, count), np.ones(count), rng.random(count) < 0.15)
        near = rng.integers(0, max(count, 1), 2 * count)
        kinds = np.where(rng.random(len(near)) < 0.8, true.classes[near], rng.integers(0, 4, len(near)))
        moved = corners[near] + rng.normal(0, 1.5, (len(near), 4))
        found = Boxes.of(moved, kinds, rng.integers(1, 32, len(near)) / 32)
        ranking.add_boxes(found, true)
        labels += [{**coco(image, true, row), "iscrowd": int(true.crowds[row])} for row in range(count)]
        detections += [{**coco(image, found, row), "score": found.scores[row]} for row in range(len(near))]
    assert 0.1 < ranking.mean() < 0.9
    assert ranking.mean() == pytest.approx(coco_map(labels, detections, 40), abs=1e-6)


@pytest.mark.parametrize(("inputs", "true"), [(10, 0.1), (100, 0.02), (100, 0.2), (1000, 0.05)])
def test_an_interval_holds_the_true_loss(inputs, true):
    rng = np.random.default_rng(0)
    missed = []
    for _ in range(200):
        tally = Tally()
        for lost in rng.random(inputs) < true:
            tally.add([1, lost])
        found = interval(inputs, lambda without, tally=tally: np.divide(*tally.total(without)[::-1]))
        missed.append((found.low > true, found.high + unseen_share(inputs) < true))
    assert (np.mean(missed, axis=0) < 0.09).all()


def test_a_sample_without_a_loss_still_says_what_it_could_hide():
    assert unseen_share(100) == pytest.approx(0.03, abs=1e-3)
    assert interval(1, lambda without: 1.0).low == 0
    assert interval(5 * GROUPS, lambda without: 0.3).low == pytest.approx(0.3)
