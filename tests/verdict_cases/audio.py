import math

import torch
import torch.nn.functional as F
from labels import LITERT, ONNX, TRACE, TWIN, right, wrong
from torch import nn


class _Sound(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 4, 9)

    def example_inputs(self):
        return (torch.rand(1, 1, 4000) * 2 - 1,)


@wrong(TRACE)
class PeakAsANumber(_Sound):
    def forward(self, x):
        return self.conv(x / x.abs().max().item())


@right(TRACE, LITERT)
class PeakAsATensor(_Sound):
    def forward(self, x):
        return self.conv(x / x.abs().max())


@wrong(TRACE)
class GateOnSilence(_Sound):
    def forward(self, x):
        return self.conv(x) * float(x.square().mean() > 1e-4)


@right(TRACE, LITERT)
class LogOfPower(nn.Module):
    custom_input_shape = (1, 1, 16, 16)

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2))

    def forward(self, power):
        return self.net(torch.log(power + 1e-6))


@wrong(TWIN)
class LogWithAnotherFloor(LogOfPower):
    def twin(self, power):
        return self.net(torch.log(power + 1e-10))


@right(TRACE)
class KeywordFromLogPower(LogOfPower):
    """NaN would not show in the output."""

    def forward(self, power):
        return super().forward(power).argmax(1)


@right(TRACE, LITERT)
class DecibelsOfATone(nn.Module):
    def __init__(self):
        super().__init__()
        angle = 2 * math.pi * torch.arange(65.0)[:, None] * torch.arange(128.0) / 128
        self.basis = nn.Buffer((torch.cat([angle.cos(), angle.sin()]) * torch.hann_window(128))[:, None])

    def example_inputs(self):
        return (0.5 * torch.sin(2 * math.pi * 440 * torch.arange(4000.0) / 16000)[None, None],)

    def forward(self, x):
        real, imaginary = F.conv1d(x, self.basis, stride=64).chunk(2, 1)
        return 10 * torch.log10((real * real + imaginary * imaginary).clamp(min=1e-10))


@right(TRACE, LITERT)
class SineSource(nn.Module):
    """PyTorch keeps the running sum in double."""

    def example_inputs(self):
        return (torch.rand(1, 16000) * 100 + 150,)

    def forward(self, pitch):
        return torch.sin(2 * math.pi * torch.cumsum(pitch / 16000, 1))


@wrong(TWIN)
class SineSourceOneSampleLate(SineSource):
    def twin(self, pitch):
        return torch.sin(2 * math.pi * (torch.cumsum(pitch / 16000, 1) - pitch / 16000))


@right(ONNX, LITERT)
class Spectrum(nn.Module):
    custom_input_shape = (2, 32)

    def forward(self, x):
        return torch.fft.rfft(x)


@wrong(TWIN)
class SpectrumConjugated(Spectrum):
    def twin(self, x):
        return torch.fft.rfft(x).conj().resolve_conj()


@right(TRACE, LITERT)
class SixteenBitSamples(_Sound):
    def forward(self, x):
        return (self.conv(x).tanh() * 32767).round().to(torch.int32)


@wrong(ONNX)
@right(LITERT)
class LogSigmoid(nn.Module):
    """The ONNX file takes the log of a sigmoid, which is -inf from about -18."""

    custom_input_shape = (2, 16)

    def forward(self, x):
        return F.logsigmoid(x)


@wrong(TWIN)
class SoftplusOverflows(nn.Module):
    custom_input_shape = (2, 16)

    def forward(self, x):
        return F.softplus(x)

    def twin(self, x):
        return x.exp().log1p()


@right(TWIN)
class Log1pAsLog(nn.Module):
    """Relatively far off on a quiet input, and harmlessly so."""

    custom_input_shape = (2, 64)

    def forward(self, x):
        return x.square().log1p()

    def twin(self, x):
        return (1 + x.square()).log()


@wrong(TWIN)
class MuLawLosesItsSign(nn.Module):
    def example_inputs(self):
        return (torch.rand(1, 200),)

    def forward(self, x):
        return x.sign() * (255 * x.abs()).log1p()

    def twin(self, x):
        return (255 * x.abs()).log1p()


@right(ONNX)
@wrong(TWIN)
class Decibels(nn.Module):
    """Quiet bins magnify the rounding of a transform whose size is no power of two. The twin has the other window."""

    custom_input_shape = (1, 4000)

    def forward(self, x, periodic=True):
        window = torch.hann_window(401 if periodic else 400, periodic=False)[:400]
        power = torch.stft(x, 400, 200, window=window, return_complex=True).abs().square()
        return 10 * power.clamp(min=1e-10).log10()

    def twin(self, x):
        return Decibels.forward(self, x, periodic=False)
