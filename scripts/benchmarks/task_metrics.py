"""Each task's true metric, by its field's own tool. None of it uses our code.

A metric gets the model's outputs on each input, one input at a time, and the right answers as arrays.
"""

import contextlib
import io
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor
from torchvision.ops import batched_nms, box_convert

Outputs = Iterable[Sequence[Tensor]]
Answers = Sequence[Any]
_VOID = 255


def top_1(outputs: Outputs, answers: Answers) -> float:
    from sklearn.metrics import accuracy_score

    return float(accuracy_score(list(map(int, answers)), [int(one[0].argmax()) for one in outputs]))


def recall_at_1(outputs: Outputs, answers: Answers) -> float:
    from sklearn.neighbors import NearestNeighbors

    identities = np.array(answers)
    index = NearestNeighbors(n_neighbors=1, metric="cosine").fit(torch.cat([one[0] for one in outputs]))
    return float(np.mean(identities[index.kneighbors(return_distance=False)[:, 0]] == identities))


def mean_iou(outputs: Outputs, answers: Answers) -> float:
    from torchmetrics.functional.classification import multiclass_confusion_matrix

    counts = torch.tensor(0)
    for (scores,), label in zip(outputs, answers, strict=True):
        found, true = torch.from_numpy(scores[0].numpy().argmax(0)), torch.from_numpy(label).long()
        counts = counts + multiclass_confusion_matrix(found, true, scores.shape[1], None, _VOID, validate_args=False)
    overlaps = counts.diagonal() / (counts.sum(0) + counts.sum(1) - counts.diagonal())
    return float(overlaps[counts.sum(1) > 0].mean())


def psnr(outputs: Outputs, answers: Answers) -> float:
    from skimage.metrics import peak_signal_noise_ratio

    pairs = zip(answers, outputs, strict=True)
    each = [peak_signal_noise_ratio(label, one[0].clamp(0, 1).numpy(), data_range=1) for label, one in pairs]
    return float(np.mean(each))


def si_sdr(outputs: Outputs, answers: Answers) -> float:
    from torchmetrics.functional.audio import scale_invariant_signal_distortion_ratio

    clean = torch.from_numpy(np.concatenate(answers))
    return float(scale_invariant_signal_distortion_ratio(torch.cat([one[0] for one in outputs]), clean).mean())


def coco_map(labels: list[dict[str, Any]], detections: list[dict[str, Any]], images: int, of: str = "bbox") -> float:
    """Return pycocotools' mAP50-95, of boxes or of keypoints."""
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
        evaluation = COCOeval(truth, truth.loadRes(detections), of)
        evaluation.params.areaRng = evaluation.params.areaRng[:1]
        evaluation.params.maxDets = evaluation.params.maxDets[-1:]
        evaluation.evaluate()
        evaluation.accumulate()
    return float(evaluation.eval["precision"].mean())


def mean_average_precision(outputs: Outputs, answers: Answers) -> float:
    """The outputs are corners in shares of the image, and each box's score for each class."""
    true = []
    found = []
    for image, ((corners, class_scores), label) in enumerate(zip(outputs, answers, strict=True)):
        rows = torch.from_numpy(label).view(-1, 5)
        for kind, box in zip(rows[:, 0].tolist(), box_convert(rows[:, 1:], "cxcywh", "xywh").tolist(), strict=True):
            true.append({"image_id": image, "category_id": int(kind), "bbox": box})
        scores, kinds = class_scores.max(1)
        corners, kinds, scores = (one[scores >= 0.01] for one in (corners, kinds, scores))
        kept = batched_nms(corners, scores, kinds, 0.5)[:100]
        columns = (box_convert(corners, "xyxy", "xywh"), kinds, scores)
        for box, kind, score in zip(*(one[kept].tolist() for one in columns), strict=True):
            found.append({"image_id": image, "category_id": kind, "bbox": box, "score": score})
    return coco_map(true, found, len(answers))


METRICS = {
    "classes": top_1,
    "boxes": mean_average_precision,
    "masks": mean_iou,
    "embedding": recall_at_1,
    "picture": psnr,
    "sound": si_sdr,
}
