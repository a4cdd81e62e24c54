import torch
import torch.nn.functional as F
from labels import LITERT, ONNX, TRACE, TWIN, right, wrong
from torch import nn


class _Image(nn.Module):
    size, channels = 32, 3

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, self.channels, 3, padding=1))

    def example_inputs(self):
        return (torch.rand(1, 3, self.size, self.size),)


@wrong(TRACE)
class RescalesBytes(_Image):
    def forward(self, x):
        return self.net(x / 255 if x.max() > 1 else x)


@wrong(TRACE)
class SkipsDarkFrames(_Image):
    def forward(self, x):
        return self.net(x) if x.mean() > 0.01 else x * 0


@wrong(ONNX, TRACE)
@right(LITERT)
class PoolBehindZeros(nn.Module):
    """Both ONNX exporters drop the divisor."""

    custom_input_shape = (1, 4, 8, 8)

    def __init__(self):
        super().__init__()
        self.pool, self.out = nn.AvgPool2d(3, 1, 1, divisor_override=2), nn.Conv2d(4, 4, 1)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, x):
        return x + self.out(self.pool(x))


@wrong(LITERT)
@right(TRACE)
class NearestBehindLayerScale(_Image):
    """litert-torch samples at half pixels."""

    def __init__(self):
        super().__init__()
        self.gamma = nn.Parameter(torch.full((3, 1, 1), 1e-6))

    def forward(self, x):
        return x + self.gamma * F.interpolate(self.net(x)[..., :21, :21], size=(32, 32))


@wrong(LITERT)
@right(TRACE)
class InvertsChannelsLast(_Image):
    """litert-torch negates this."""

    def forward(self, x):
        return 1 - self.net(x).permute(0, 2, 3, 1)


@right(ONNX, LITERT)
class ToBytes(_Image):
    size = 384

    def forward(self, x):
        return ((x + self.net(x)).clamp(0, 1) * 255).round().to(torch.uint8)


@wrong(TWIN)
class FloorForRound(_Image):
    size = 256

    def forward(self, x):
        return ((x + self.net(x)).clamp(0, 1) * 255).round()

    def twin(self, x):
        return ((x + self.net(x)).clamp(0, 1) * 255).floor()


@right(TRACE, LITERT)
class FakeQuantized(_Image):
    size, channels = 96, 16

    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(16, 4, 3)

    def forward(self, x):
        return self.head((self.net(x) / 0.01).round().clamp(-128, 127) * 0.01)


@wrong(TWIN)
class FakeQuantizedDownwards(FakeQuantized):
    def twin(self, x):
        return self.head((self.net(x) / 0.01).floor().clamp(-128, 127) * 0.01)


@right(TRACE)
class Label(_Image):
    channels = 10

    def forward(self, x):
        return self.net(x).mean((2, 3)).argmax(1)


@right(TRACE, LITERT)
class SegmentationMap(_Image):
    size, channels = 256, 21

    def forward(self, x):
        return self.net(x).argmax(1)


@right(TRACE, LITERT)
class LargeInstanceNorm(_Image):
    size, channels = 512, 4

    def forward(self, x):
        return F.group_norm(F.instance_norm(self.net(x)).relu(), 2)


@right(TRACE)
class Unpooling(_Image):
    """Near-ties in a pool move whole values."""

    size = 128

    def forward(self, x):
        values, places = F.max_pool2d(self.net(x), 2, return_indices=True)
        return torch.zeros_like(x).flatten(2).scatter(2, places.flatten(2), values.flatten(2))


@wrong(TWIN)
class ClampLost(_Image):
    def forward(self, x):
        return F.relu6(self.net(x))

    def twin(self, x):
        return self.net(x).relu()


@wrong(TWIN)
class BatchNormLost(_Image):
    def __init__(self):
        torch.manual_seed(1)
        super().__init__()
        self.norm = nn.BatchNorm2d(3)

    def forward(self, x):
        return self.norm(self.net(x))

    def twin(self, x):
        return self.net(x)


@wrong(TWIN)
class RunnersUpReversed(_Image):
    channels = 10

    def __init__(self):
        super().__init__()
        self.net[2].bias.data[0] = 14

    def forward(self, x):
        return self.net(x).mean((2, 3)).softmax(1)

    def twin(self, x):
        return type(self).forward(self, x)[:, [0, *range(9, 0, -1)]]


@wrong(TWIN)
class PaddingReflected(_Image):
    def forward(self, x):
        return self.net(F.pad(x, (1, 1, 1, 1), mode="replicate"))

    def twin(self, x):
        return self.net(F.pad(x, (1, 1, 1, 1), mode="reflect"))


@wrong(TWIN)
class DepthOnAnOffset(_Image):
    def forward(self, x):
        return 101325 + 500 * self.net(x)

    def twin(self, x):
        return 101325 + 502 * self.net(x)


@right(TRACE, LITERT)
class DepthOnTheSameOffset(DepthOnAnOffset):
    pass


@wrong(f"{TRACE},dynamic=[0]")
@right(TRACE)
class SqueezesItsBatch(_Image):
    def example_inputs(self):
        return (torch.rand(1, 3, 8, 8),)

    def forward(self, x):
        return self.net(x) - self.net(x).sum(0) / len(x) / 2


@right("onnx:dynamic=[0,2,3]")
class AnySize(_Image):
    def example_inputs(self):
        return (torch.rand(2, 3, 12, 16),)

    def forward(self, x):
        return self.net(x).mean((2, 3))
