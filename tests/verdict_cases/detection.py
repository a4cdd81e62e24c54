import torch
import torch.nn.functional as F
from labels import LITERT, ONNX, TRACE, TWIN, right, wrong
from torch import nn
from torchvision.ops import nms


@right(TRACE, LITERT)
class PeaksOfAHeatMap(nn.Module):
    """Most of the hundred are tied at zero."""

    custom_input_shape = (1, 3, 16, 16)

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1))

    def forward(self, x):
        heat = self.net(x).sigmoid()
        return (heat * (F.max_pool2d(heat, 3, 1, 1) == heat)).flatten(1).topk(100)


@wrong(TWIN)
class PeaksTransposed(PeaksOfAHeatMap):
    def twin(self, x):
        scores, places = type(self).forward(self, x)
        return scores, places % 16 * 16 + places // 16


class _Yolo(nn.Module):
    custom_input_shape, unordered_outputs = (1, 3, 32, 32), True

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 4, 4)

    def forward(self, x):
        y = self.conv(x).flatten(2).sigmoid()
        return torch.cat([y[:, :4] * 640, y[:, 4:]], 1)


@wrong(TWIN)
class FieldsSwapped(_Yolo):
    def twin(self, x):
        return _Yolo.forward(self, x)[:, [1, 0, 3, 2, 7, 6, 5, 4]]


@right(TWIN)
class ColumnsReordered(_Yolo):
    def twin(self, x):
        return _Yolo.forward(self, x).flip(2)


class _Batch(nn.Module):
    custom_input_shape, unordered_outputs = (2, 10, 8), True

    def forward(self, x):
        return x[..., :4] * 2, x[..., 4]


@wrong(TWIN)
class ImagesSwapped(_Batch):
    def twin(self, x):
        return _Batch.forward(self, x.flip(0))


@right(TWIN)
class EachImageInItsOwnOrder(_Batch):
    def twin(self, x):
        return _Batch.forward(self, torch.stack([x[0].flip(0), x[1].roll(3, 0)]))


@wrong(TWIN)
class ScoresShuffled(_Batch):
    def twin(self, x):
        return x[..., :4] * 2, x[..., 4].flip(1)


class _Boxes(nn.Module):
    custom_input_shape = (64, 8)

    def __init__(self):
        super().__init__()
        self.box, self.score = nn.Linear(8, 4), nn.Linear(8, 1)
        self.score.bias.data[0] = -4.6

    def decode(self, x):
        corner, size = self.box(x).sigmoid().chunk(2, 1)
        return torch.cat([corner, corner + size], 1) * 100, self.score(x).sigmoid()[:, 0]


@right(ONNX)
class AboveAThreshold(_Boxes):
    def forward(self, x):
        boxes, scores = self.decode(x)
        return scores, boxes[scores > 0.5]


@wrong(TWIN)
class WrongBoxesThatNeverShow(AboveAThreshold):
    def twin(self, x):
        scores, boxes = type(self).forward(self, x)
        return scores, -boxes


@right(TRACE)
class Suppressed(_Boxes):
    unordered_outputs = True

    def forward(self, x, overlap=0.5):
        boxes, scores = self.decode(x)
        kept = nms(boxes, scores, overlap)
        return boxes[kept], scores[kept]


@wrong(TWIN)
class SuppressedAtAnotherOverlap(Suppressed):
    def twin(self, x):
        return type(self).forward(self, x, 0.45)


@wrong(TRACE)
class CountsItsBoxes(_Boxes):
    def forward(self, x):
        boxes, scores = self.decode(x)
        return boxes[scores.argsort(descending=True)[: int((scores > scores.mean()).sum())]]
