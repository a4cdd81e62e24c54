import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from task_metrics import coco_map

from converter_tests.compare.boxes import Boxes, Ranking, pose_overlaps
from converter_tests.core.errors import UsageError
from converter_tests.core.model_settings import Resize
from converter_tests.inputs.labels import format_of
from converter_tests.inputs.labels.request import LabelRequest
from converter_tests.tasks.boxes import Detections
from converter_tests.tasks.choosing import Chooser
from converter_tests.tasks.keypoints import Keypoints
from converter_tests.tasks.metric import Answer


@pytest.mark.parametrize("seed", range(3))
def test_our_map_of_poses_is_that_of_pycocotools(seed):
    """With keypoints that have no label, and crowds, which have none at all."""
    rng = np.random.default_rng(seed)
    ranking, labels, detections = Ranking(), [], []
    for image in range(30):
        count = rng.integers(1, 4)
        starts = rng.uniform(0, 900, (count, 2))
        points = starts[:, None] + rng.uniform(0, 80, (count, 17, 2))
        seen = (rng.random((count, 17, 1)) < 0.8) & (rng.random((count, 1, 1)) < 0.8)
        boxes = Boxes.of(np.hstack([starts, starts + 80]), np.zeros(count))
        true = replace(boxes, points=np.where(seen, points, np.nan), areas=rng.uniform(2000, 6000, count))
        found = replace(boxes, points=points + rng.normal(0, 4, points.shape), scores=rng.random(count))
        ranking.add_boxes(found, true.as_poses(), pose_overlaps)
        for row in range(count):
            place = {"image_id": image, "category_id": 0}
            numbers = [np.hstack([side[row], 2 * seen[row]]).ravel().tolist() for side in (points, found.points)]
            sizes = {"bbox": [*starts[row], 80, 80], "area": true.areas[row], "num_keypoints": seen[row].sum()}
            labels.append({**place, "keypoints": numbers[0], "iscrowd": int(not seen[row].any()), **sizes})
            detections.append({**place, "keypoints": numbers[1], "score": found.scores[row]})
    assert 0.1 < ranking.mean() < 0.9
    assert ranking.mean() == pytest.approx(coco_map(labels, detections, 30, "keypoints"), abs=1e-6)


POINTS = np.array([[12.0, 14], [28, 26]])  # in an input of 40 by 40, which has half its image's size


def packed(points):
    """As YOLO's poses: a centre and a size, a score, and each keypoint with its visibility."""
    table = np.tile([9, 9, 4, 4, 0.001, 5, 5, 0.1, 6, 6, 0.1], (30, 1))
    table[3] = [20, 20, 19, 19, 0.9, *points[0], 0.9, *points[1], 0.9]
    return {"output": table.T[None]}


def apart(points):
    scores = {"scores": np.array([0.9]), "labels": np.array([0])}
    return {"boxes": np.array([[10.5, 10.5, 29.5, 29.5]]), **scores, "keypoints": points[None]}


def alone(points):
    return {"output": points[None] / 40}


def write_labels(kind, keypoints=(24, 28, 2, 56, 52, 2)):
    for folder in ("images", "labels"):
        Path(folder).mkdir(exist_ok=True)
    Image.new("RGB", (80, 80)).save("images/a.png")
    if kind == "coco.json":
        person = {"image_id": 1, "category_id": 1, "bbox": [21, 21, 38, 38], "keypoints": keypoints}
        lists = {"images": [{"id": 1, "file_name": "a.png"}], "annotations": [person], "categories": [{"id": 1}]}
        Path(kind).write_text(json.dumps(lists))
    else:
        shares = np.reshape(keypoints, (-1, 3)) / [80, 80, 1]
        Path("labels/a.txt").write_text(f"0 0.5 0.5 0.475 0.475 {' '.join(map(str, shares.ravel()))}")
        Path("data.yaml").write_text(f"names: [person]\nkpt_shape: [{len(shares)}, 3]")
    return Path(kind)


def measured(form, source, moved):
    own, found = (list(form(points).values()) for points in (POINTS, POINTS + moved))
    answer = Answer("", [np.zeros((1, 3, 40, 40))], own, found)
    labels = format_of(source)
    (task,) = Chooser(list(form(POINTS)), [answer], ()).choose((), labels.tasks)
    files = [Path("images/a.png")]
    request = LabelRequest(source, files, task, own[0], size=(40, 40), resize=Resize.STRETCH, predict=lambda _: own)
    task = replace(task, labels=labels.read(request)[0])
    metric = (Detections if task.box_form else Keypoints)(task, [answer])
    metric.add(replace(answer, truth=task.labels.truth(0)))
    return {one.metric: (round(one.pytorch, 2), round(one.converted, 2)) for one in metric.measures()}


@pytest.mark.parametrize("kind", ["coco.json", "data.yaml", "labels"])
@pytest.mark.parametrize("form", [packed, apart, alone])
def test_keypoints_that_move_lose_oks_although_their_box_stays(form, kind):
    wanted = {"mean OKS": (1, 0.75)} if form is alone else {"OKS mAP50-95": (1, 0.5), "mAP50-95": (1, 1)}
    assert measured(form, write_labels(kind), moved=1) == wanted


@pytest.mark.parametrize("kind", ["coco.json", "data.yaml"])
@pytest.mark.parametrize("form", [packed, alone])
def test_labels_with_another_number_of_keypoints_are_refused(form, kind):
    with pytest.raises(UsageError, match=r"line 1: it has 5 keypoints"):
        measured(form, write_labels(kind, (24, 28, 2) * 5), moved=0)
