"""Each task's true metric, from a model's first output on each input and the true answers. None uses our code."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor
from torchvision.ops import batched_nms, box_convert

Outputs = Sequence[Tensor]


def top_1(outputs: Outputs, answers: Outputs) -> float:
    return float(
        np.mean([int(output.argmax()) == int(answer) for output, answer in zip(outputs, answers, strict=True)])
    )


def recall_at_1(outputs: Outputs, answers: Outputs) -> float:
    vectors = F.normalize(torch.cat(list(outputs)))
    identities = torch.stack(list(answers))
    return float((identities[(vectors @ vectors.T).fill_diagonal_(-2).argmax(1)] == identities).float().mean())


def mean_iou(outputs: Outputs, answers: Outputs) -> float:
    found = torch.cat([output.argmax(1) for output in outputs])
    true = torch.stack(list(answers))
    return float(
        np.mean([((found == k) & (true == k)).sum() / ((found == k) | (true == k)).sum() for k in true.unique()])
    )


def mean_error(outputs: Outputs, answers: Outputs) -> float:
    return float(F.l1_loss(torch.cat(list(outputs)), torch.stack(list(answers))))


def within_a_pixel(outputs: Outputs, answers: Outputs) -> float:
    return float(((torch.cat(list(outputs)) - torch.stack(list(answers))).norm(dim=-1) < 1).float().mean())


def coco_map(labels: list[dict[str, Any]], detections: list[dict[str, Any]], images: int) -> float:
    """Return pycocotools' mAP50-95."""
    if not detections:
        return 0.0
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {
            "info": {},
            "images": [{"id": number} for number in range(images)],
            "categories": [{"id": kind} for kind in {one["category_id"] for one in labels}],
            "annotations": [{"id": number, "area": 1, "iscrowd": 0, **one} for number, one in enumerate(labels, 1)],
        }
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(detections), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[0])


def mean_average_precision(outputs: Outputs, answers: Outputs) -> float:
    labels = []
    detections = []
    for image, (output, rows) in enumerate(zip(outputs, answers, strict=True)):
        for kind, box in zip(rows[:, 0].tolist(), box_convert(rows[:, 1:], "cxcywh", "xywh").tolist(), strict=True):
            labels.append({"image_id": image, "category_id": int(kind), "bbox": box})
        scores, kinds = output[0, 4:].max(0)
        table = output[0, :4].T
        kept = batched_nms(box_convert(table, "cxcywh", "xyxy"), scores, kinds, 0.5)
        for row in kept[scores[kept] >= 0.01].tolist():
            box = box_convert(table[row], "cxcywh", "xywh").tolist()
            detections.append(
                {"image_id": image, "category_id": int(kinds[row]), "bbox": box, "score": float(scores[row])}
            )
    return coco_map(labels, detections, len(outputs))
