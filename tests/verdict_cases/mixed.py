"""More cases from vision, text, audio, detection and streaming. The labels are model-labelled."""

import math

import torch
from labels import LITERT, ONNX, TRACE, TWIN, right, wrong
from torch import nn
from torch.nn import functional as F


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=seeded(seed))


def uniform(*shape, seed=0):
    return torch.rand(*shape, generator=seeded(seed))


def tokens(low, high, *shape):
    return torch.randint(low, high, shape, generator=seeded())


# Vision


@wrong(TRACE)
class AdapterAddedThroughView(nn.Module):
    """The trace loses an in-place update made through a view, and the update is zero until the adapter is trained."""

    custom_input_shape = (1, 3, 8, 8)

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, padding=1)
        self.adapter = nn.Conv2d(3, 4, 1, bias=False)
        nn.init.zeros_(self.adapter.weight)

    def forward(self, image):
        features = self.stem(image)
        features.flatten(2).add_(self.adapter(image).flatten(2))
        return features.relu()


@wrong(TRACE)
class GuessesPixelRange(nn.Module):
    """Images in 0..255 are rescaled first, but the trace keeps only the branch for images in 0..1."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def example_inputs(self):
        return (uniform(1, 3, 12, 12),)

    def forward(self, image):
        if image.max() > 20:
            image = image / 255
        return self.conv(image).relu().mean((2, 3))


@wrong(TRACE)
class GreyscaleRoute(nn.Module):
    """A photo whose three channels are equal has its own stem, which the trace leaves out."""

    def __init__(self):
        super().__init__()
        self.colour = nn.Conv2d(3, 4, 3)
        self.grey = nn.Conv2d(1, 4, 3)

    def example_inputs(self):
        return (uniform(1, 3, 10, 10),)

    def forward(self, image):
        if image.std(1).max() < 1e-3 < image.std():
            return self.grey(image[:, :1])
        return self.colour(image)


@wrong(TWIN)
class NormEpsilonFromKeras(nn.Module):
    """The file's batch norm has an epsilon of 1e-3, which matters once training has made the variances small."""

    custom_input_shape = (1, 3, 12, 12)

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 6, 3)
        self.norm = nn.BatchNorm2d(6)

    def forward(self, image):
        return self.norm(self.conv(image)).relu()

    def twin(self, image):
        norm = self.norm
        return F.batch_norm(
            self.conv(image), norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=1e-3
        ).relu()


@wrong(TWIN)
class LayerScaledBranchTransposed(nn.Module):
    """The file transposes the depthwise kernel of a branch that a layer scale of 1e-6 hides until it is trained."""

    custom_input_shape = (1, 4, 10, 10)

    def __init__(self):
        super().__init__()
        self.depthwise = nn.Conv2d(4, 4, 3, padding=1, groups=4)
        self.gamma = nn.Parameter(torch.full((4, 1, 1), 1e-6))

    def forward(self, x):
        return x + self.gamma * F.gelu(self.depthwise(x))

    def twin(self, x):
        branch = F.conv2d(x, self.depthwise.weight.mT, self.depthwise.bias, padding=1, groups=4)
        return x + self.gamma * F.gelu(branch)


@right(TRACE, LITERT)
class ThermalContrast(nn.Module):
    """Temperatures near 300 K are standardised per image, so rounding of the mean is large beside their spread."""

    def example_inputs(self):
        return (300 + 0.3 * noise(1, 2, 24, 24),)

    def forward(self, kelvin):
        centred = kelvin - kelvin.mean((2, 3), keepdim=True)
        return centred / (centred.square().mean((2, 3), keepdim=True) + 1e-3).sqrt()


@right(ONNX)
class SegmentationLabels(nn.Module):
    """An 8-bit image gives a map of labels, which can flip only where two logits tie up to rounding."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 6, 1))

    def example_inputs(self):
        return (tokens(0, 256, 1, 24, 24, 3).to(torch.uint8),)

    def forward(self, image):
        logits = self.net(image.permute(0, 3, 1, 2).float() / 127.5 - 1)
        return F.interpolate(logits, scale_factor=4, mode="bilinear").argmax(1)


@right(TRACE)
class UpscalerToBytes(nn.Module):
    """The picture is rounded to 8 bits, so float rounding moves an occasional pixel by one level."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 24, 3, padding=1), nn.GELU(), nn.Conv2d(24, 12, 3, padding=1))

    def example_inputs(self):
        return (uniform(1, 3, 64, 64),)

    def forward(self, image):
        large = F.pixel_shuffle(self.net(image), 2) + F.interpolate(image, scale_factor=2, mode="bilinear")
        return (large.clamp(0, 1) * 255).round().to(torch.uint8)


@right(TWIN)
class MergedBranchesResidual(nn.Module):
    """The file merges parallel convolutions into one, which changes only the rounding, here at a large scale."""

    def __init__(self):
        super().__init__()
        self.wide = nn.Conv2d(4, 4, 3, padding=1)
        self.point = nn.Conv2d(4, 4, 1)

    def example_inputs(self):
        return (4095 * uniform(1, 4, 16, 16),)

    def forward(self, raw):
        return (self.wide(raw) + self.point(raw) + raw).relu()

    def twin(self, raw):
        centre = self.point.weight + torch.eye(4)[:, :, None, None]
        kernel = self.wide.weight + F.pad(centre, (1, 1, 1, 1))
        return F.conv2d(raw, kernel, self.wide.bias + self.point.bias, padding=1).relu()


# Text


@wrong(f"{TRACE},dynamic=[1]")
class WindowOnLongPrompts(nn.Module):
    """Attention is limited to a window once a prompt is longer than 96 tokens, a branch that the trace leaves out."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 8)

    def example_inputs(self):
        return (tokens(0, 50, 1, 12),)

    def forward(self, ids):
        x = self.embed(ids)
        position = torch.arange(ids.shape[1])
        distance = position[:, None] - position[None]
        hidden = distance < 0
        if ids.shape[1] > 96:
            hidden = hidden | (distance >= 96)
        return (x @ x.transpose(1, 2) / 8).masked_fill(hidden, -1e4).softmax(-1) @ x


@wrong(TRACE)
class MaskSkippedWhenFull(nn.Module):
    """The mask is skipped when it is all ones, as in the example, so the file attends to padding."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(40, 8)

    def example_inputs(self):
        return tokens(1, 40, 2, 10), torch.ones(2, 10, dtype=torch.long)

    def forward(self, ids, mask):
        x = self.embed(ids)
        scores = x @ x.transpose(1, 2) / 8
        if not mask.bool().all():
            scores = scores.masked_fill(mask[:, None] == 0, -1e4)
        return (scores.softmax(-1) @ x) * mask[..., None]


@wrong(TRACE)
class SegmentsAfterSeparator(nn.Module):
    """Tokens after the separator, id 102, get a second segment embedding, but the example holds no separator."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(2000, 8)
        self.segment = nn.Embedding(2, 8)

    def example_inputs(self):
        return (tokens(200, 2000, 1, 12),)

    def forward(self, ids):
        segments = torch.zeros_like(ids)
        if (ids == 102).any():
            segments = ((ids == 102).cumsum(1) > 0).long()
        return self.embed(ids) + self.segment(segments)


@wrong(TWIN)
class BagCountsRepeatsOnce(nn.Module):
    """The file overwrites where the model accumulates, so a word that occurs twice counts once."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(5000, 3)

    def example_inputs(self):
        return (torch.tensor([[17, 4021, 388, 1290, 2764, 951]]),)

    def forward(self, ids):
        return self.head(torch.zeros(ids.shape[0], 5000).scatter_add(1, ids, torch.ones_like(ids).float()))

    def twin(self, ids):
        return self.head(torch.zeros(ids.shape[0], 5000).scatter(1, ids, 1.0))


@wrong(TWIN)
class SoftCapDropped(nn.Module):
    """The file leaves out the soft cap on attention scores, which fresh small weights never come near."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(60, 16)
        self.qkv = nn.Linear(16, 48, bias=False)
        nn.init.normal_(self.qkv.weight, std=0.02)

    def example_inputs(self):
        return (tokens(0, 60, 1, 10),)

    def forward(self, ids):
        q, k, v = self.qkv(self.embed(ids)).chunk(3, -1)
        return (50 * torch.tanh(q @ k.mT / 4 / 50)).softmax(-1) @ v

    def twin(self, ids):
        q, k, v = self.qkv(self.embed(ids)).chunk(3, -1)
        return (q @ k.mT / 4).softmax(-1) @ v


@right(f"{TRACE},dynamic=[1]")
class ShortPositionTable(nn.Module):
    """Three tables have different sizes, and the model itself refuses ids or lengths beyond them."""

    def __init__(self):
        super().__init__()
        self.word = nn.Embedding(300, 8)
        self.kind = nn.Embedding(2, 8)
        self.position = nn.Embedding(20, 8)
        self.norm = nn.LayerNorm(8, eps=1e-12)

    def example_inputs(self):
        return tokens(0, 300, 2, 9), torch.zeros(2, 9, dtype=torch.long)

    def forward(self, ids, kinds):
        return self.norm(self.word(ids) + self.kind(kinds) + self.position(torch.arange(ids.shape[1])))


@right(ONNX)
class GrammarMaskedLogits(nn.Module):
    """Tokens that the grammar forbids have a log-probability of minus infinity in both the model and the file."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(32, 8)
        self.head = nn.Linear(8, 32)
        self.register_buffer("forbidden", (uniform(32, 32) < 0.6) & (torch.arange(32) > 0))

    def example_inputs(self):
        return (tokens(0, 32, 2, 6),)

    def forward(self, ids):
        return self.head(self.embed(ids)).masked_fill(self.forbidden[ids], -math.inf).log_softmax(-1)


@right(TWIN)
class RotaryAtFarPositions(nn.Module):
    """The file computes the rotary angles in double precision, so it differs by the float rounding of large angles."""

    def example_inputs(self):
        return noise(1, 8, 16), torch.arange(6000, 6008)[None]

    def rotate(self, x, positions, dtype):
        angles = positions[..., None].to(dtype) * 10000 ** (-torch.arange(8, dtype=dtype) / 8)
        cos, sin = angles.cos().float(), angles.sin().float()
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def forward(self, x, positions):
        return self.rotate(x, positions, torch.float32)

    def twin(self, x, positions):
        return self.rotate(x, positions, torch.float64)


@right(TRACE)
class ExpertsChosenPerToken(nn.Module):
    """Each token goes to one expert, by tensor operations that the trace keeps for any routing."""

    custom_input_shape = (12, 8)

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 3)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        weight, choice = self.router(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            out = torch.where((choice == index)[:, None], expert(x), out)
        return out * weight[:, None]


# Audio


@wrong(TRACE)
class GainMeasuredInPython(nn.Module):
    """The peak becomes a Python number, so the file keeps the gain of the example, which is already at full scale."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 4, 16, stride=8)

    def example_inputs(self):
        return [(noise(1, 1, 400, seed=seed).div(2).clamp(-1, 1),) for seed in range(3)]

    def forward(self, wave):
        return self.conv(wave / max(wave.abs().max().item(), 1e-4))


@wrong(f"{TRACE},dynamic=[1]")
class PaddingToWholeFrames(nn.Module):
    """The padding to a whole frame is frozen at none, so the file drops the last partial frame of other lengths."""

    custom_input_shape = (1, 320)

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 4, 16, stride=16)

    def forward(self, wave):
        wave = F.pad(wave, (0, -int(wave.shape[1]) % 16))
        return self.conv(wave[:, None]).abs().amax(-1)


@wrong(TWIN)
class DecibelRangeNotLimited(nn.Module):
    """The file lacks the floor 80 dB under the loudest frame, which a pause reaches and steady noise does not."""

    custom_input_shape = (1, 1024)

    def decibels(self, wave):
        return 10 * wave.unflatten(1, (-1, 64)).square().mean(-1).clamp(min=1e-10).log10()

    def forward(self, wave):
        level = self.decibels(wave)
        return torch.maximum(level, level.max() - 80)

    def twin(self, wave):
        return self.decibels(wave)


@wrong(TWIN)
class MixerWrapsAround(nn.Module):
    """The file adds 16-bit samples without saturation, so loud passages wrap around where the model clips."""

    def example_inputs(self):
        return tuple((2000 * noise(1, 256, seed=seed)).to(torch.int16) for seed in range(2))

    def forward(self, voice, music):
        return (voice.int() + music.int()).clamp(-32768, 32767).float() / 32768

    def twin(self, voice, music):
        return (voice + music).float() / 32768


@wrong(TRACE)
class SumPoolDivisorIgnored(nn.Module):
    """The exporter ignores the pool's divisor, which spoils the small second output and leaves the large first one."""

    custom_input_shape = (1, 1, 16, 16)

    def forward(self, spectrogram):
        power = spectrogram.square()
        return power * 32768, F.avg_pool2d(power, 2, divisor_override=3) * 1e-7


@right(TRACE, LITERT)
class LogSpectrumOfTone(nn.Module):
    """A pure tone leaves most bins nearly empty, where the logarithm magnifies any rounding."""

    def __init__(self):
        super().__init__()
        angles = 2 * math.pi * torch.arange(33)[:, None] * torch.arange(64) / 64
        self.register_buffer("basis", (torch.cat([angles.cos(), angles.sin()]) * torch.hann_window(64))[:, None])

    def example_inputs(self):
        return (0.8 * torch.sin(0.37 * torch.arange(512.0))[None, None],)

    def forward(self, wave):
        real, imaginary = F.conv1d(wave, self.basis, stride=32).chunk(2, 1)
        return (real.square() + imaginary.square() + 1e-9).log()


@right(TRACE)
class SineSourceFromPitch(nn.Module):
    """The phase is a long running sum, whose rounding depends on the precision of the accumulator."""

    def example_inputs(self):
        return (180 + 40 * uniform(1, 4000),)

    def forward(self, pitch):
        return torch.sin(2 * math.pi * (pitch / 16000).cumsum(1))


@right(f"{TRACE},dynamic=[1]")
class StridedSpeechEncoder(nn.Module):
    """Any clip long enough for the unpadded convolutions works, and shorter ones fail in the model too."""

    custom_input_shape = (1, 400)

    def __init__(self):
        super().__init__()
        self.convs = nn.Sequential(nn.Conv1d(1, 6, 64, stride=16), nn.GELU(), nn.Conv1d(6, 6, 12, stride=2))
        self.gru = nn.GRU(6, 5, batch_first=True)

    def forward(self, wave):
        return self.gru(self.convs(wave[:, None]).transpose(1, 2))[0].log_softmax(-1)


# Detection


def overlaps(boxes):
    sides = torch.minimum(boxes[:, None, 2:], boxes[None, :, 2:]) - torch.maximum(
        boxes[:, None, :2], boxes[None, :, :2]
    )
    shared = sides.clamp(min=0).prod(-1)
    areas = (boxes[:, 2:] - boxes[:, :2]).clamp(min=0).prod(-1)
    return shared / (areas[:, None] + areas[None] - shared + 1e-6)


class Detector(nn.Module):
    """One box and one score for each cell of a 4 by 4 grid."""

    custom_input_shape = (1, 3, 16, 16)
    unordered_outputs = True

    def __init__(self):
        super().__init__()
        self.box = nn.Conv2d(3, 4, 4, stride=4)
        self.score = nn.Conv2d(3, 1, 4, stride=4)
        self.register_buffer("centres", torch.cartesian_prod(torch.arange(4.0), torch.arange(4.0)) * 4 + 2)

    def candidates(self, image):
        reach = 6 * self.box(image).sigmoid().reshape(4, 16).t()
        boxes = torch.cat([self.centres - reach[:, :2], self.centres + reach[:, 2:]], 1)
        return boxes, self.score(image).sigmoid().reshape(16)


@wrong(TWIN)
class UntrainedPriorHidesSwappedCorners(Detector):
    """The file swaps x and y, but the low prior on the score leaves no detections until the model is trained."""

    def __init__(self):
        super().__init__()
        nn.init.normal_(self.score.weight, std=0.01)
        nn.init.constant_(self.score.bias, -4.6)

    def forward(self, image):
        boxes, scores = self.candidates(image)
        return boxes[scores > 0.3], scores[scores > 0.3]

    def twin(self, image):
        boxes, scores = type(self).forward(self, image)
        return boxes[:, [1, 0, 3, 2]], scores


@wrong(TWIN)
class ScoresSortedWithoutBoxes(Detector):
    """The file has the same boxes and the same scores, but pairs them differently."""

    def forward(self, image):
        boxes, scores = self.candidates(image)
        best, index = scores.topk(6)
        return boxes[index], best

    def twin(self, image):
        boxes, scores = self.candidates(image)
        best, index = scores.topk(6)
        return boxes[index.sort().values], best


@wrong(TRACE)
class SuppressionLoopUnrolled(nn.Module):
    """Suppression is a Python loop, so the file keeps every box, as was right for the example's separate boxes."""

    unordered_outputs = True

    def example_inputs(self):
        corners = torch.arange(5.0)[:, None].repeat(1, 2) * 40
        return torch.cat([corners, corners + 30], 1), uniform(5)

    def forward(self, boxes, scores):
        scores, order = scores.sort(descending=True)
        boxes = boxes[order]
        overlap = overlaps(boxes)
        keep = []
        for row in range(len(boxes)):
            if all(overlap[row, other] < 0.5 for other in keep):
                keep.append(row)
        return boxes[keep], scores[keep]


@wrong(TWIN)
class BoxGrowthNotClamped(nn.Module):
    """The file lacks the limit on how far a box may grow from its anchor, which only large deltas reach."""

    def example_inputs(self):
        return 0.2 * noise(10, 2), 16 + 48 * uniform(10, 2)

    def forward(self, deltas, anchors):
        return anchors * deltas.clamp(max=math.log(1000 / 16)).exp()

    def twin(self, deltas, anchors):
        return anchors * deltas.exp()


@right(TRACE, ONNX)
class VariableNumberOfDetections(Detector):
    """The number of rows depends on the image and may be zero, and the file follows it."""

    def forward(self, image):
        boxes, scores = self.candidates(image)
        keep = scores > 0.65
        return boxes[keep], scores[keep]


@right(TWIN)
class DetectionsByArea(Detector):
    """The file gives the same detections in order of area, with each box still beside its score and label."""

    def forward(self, image):
        boxes, scores = self.candidates(image)
        keep = (scores > 0.45).nonzero()[:, 0]
        return boxes[keep], scores[keep], keep % 3

    def twin(self, image):
        boxes, scores, classes = type(self).forward(self, image)
        order = (boxes[:, 2:] - boxes[:, :2]).prod(1).argsort()
        return boxes[order], scores[order], classes[order]


@right(LITERT)
class BoxesToRegressionTargets(nn.Module):
    """The logarithm of a box's size is finite only when its corners are in order, in the model and the file alike."""

    def example_inputs(self):
        corners = 1000 * uniform(12, 2)
        return (torch.cat([corners, corners + 4 + 100 * uniform(12, 2, seed=1)], 1),)

    def forward(self, boxes):
        sizes = boxes[:, 2:] - boxes[:, :2]
        return torch.cat([(boxes[:, :2] + sizes / 2 - 500) / 32, (sizes / 32).log()], 1)


# Streaming


@wrong(TRACE)
class ContextKeptInAttribute(nn.Module):
    """The model carries the end of each chunk into the next, but the file starts every chunk from the same context."""

    custom_input_shape = (1, 2, 16)

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 3, 3)
        self.context = torch.zeros(1, 2, 2)

    def forward(self, chunk):
        joined = torch.cat([self.context, chunk], -1)
        self.context = joined[..., -2:].detach()
        return self.conv(joined)


@wrong(TRACE)
class CacheSlotFrozen(nn.Module):
    """The step becomes a Python number for the write to the cache, so the file always writes the example's slot."""

    def __init__(self):
        super().__init__()
        self.key = nn.Linear(4, 4)

    def example_inputs(self):
        return noise(1, 4), torch.zeros(8, 4), torch.tensor([0])

    def forward(self, x, cache, step):
        slot = torch.arange(8) == step.tolist()[0] % 8
        cache = torch.where(slot[:, None], self.key(x), cache)
        return (x @ cache.t()).softmax(-1) @ cache, cache, step + 1


@wrong(TWIN)
class CellStateClipped(nn.Module):
    """The file clips the cell state at 10, which a stream that starts from zero reaches only after many steps."""

    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(4, 6)
        nn.init.constant_(self.cell.bias_hh[6:12], 5.0)

    def example_inputs(self):
        return noise(1, 4), torch.zeros(1, 6), torch.zeros(1, 6)

    def forward(self, x, hidden, cell):
        return self.cell(x, (hidden, cell))

    def twin(self, x, hidden, cell):
        hidden, cell = self.cell(x, (hidden, cell))
        return hidden, cell.clamp(-10, 10)


@wrong(TWIN)
class WarmUpNeverEnds(nn.Module):
    """After six frames the model goes from a plain mean to a moving one, and the file never does."""

    custom_input_shape = (1, 8)

    def __init__(self):
        super().__init__()
        self.frames = 0
        self.register_buffer("mean", torch.zeros(1, 8))

    def step(self, frame, limit):
        self.frames += 1
        self.mean = self.mean + (frame - self.mean) / min(self.frames, limit)
        return frame - self.mean

    def forward(self, frame):
        return self.step(frame, 6)

    def twin(self, frame):
        return self.step(frame, math.inf)


@right(TWIN)
class RingBufferAverage(nn.Module):
    """The model shifts its history and the file writes it in a ring: the states differ but every output agrees."""

    custom_input_shape = (1, 6)

    def __init__(self):
        super().__init__()
        self.register_buffer("history", torch.zeros(5, 6))
        self.calls = 0

    def forward(self, frame):
        self.history = torch.cat([self.history[1:], frame])
        return self.history.mean(0)

    def twin(self, frame):
        self.history = self.history.index_copy(0, torch.tensor([self.calls % 5]), frame)
        self.calls += 1
        return self.history.mean(0)


@right(TRACE)
class CountsCallsAndCachesWindow(nn.Module):
    """The model changes its own attributes on every call, but none of that changes what it returns."""

    custom_input_shape = (1, 32)

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(32, 2)
        self.window = None
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, chunk):
        if self.window is None:
            self.window = torch.linspace(0, math.pi, 32).sin()
        self.calls += 1
        return self.head(chunk * self.window).softmax(-1)


@right(LITERT)
class VoiceActivityWithExplicitState(nn.Module):
    """The state is an input and an output, and a flag resets it by a tensor operation that the file keeps."""

    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(16, 6)
        self.head = nn.Linear(6, 1)

    def example_inputs(self):
        return 0.1 * noise(1, 16), torch.zeros(1, 6), torch.tensor([[True]])

    def forward(self, chunk, state, reset):
        state = self.cell(chunk, torch.where(reset, torch.zeros_like(state), state))
        return self.head(state).sigmoid(), state
