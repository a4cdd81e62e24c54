"""Stands for somebody else's converter. It writes vendor.tflite from best.pt, and pads one layer as TensorFlow does."""

import litert_torch
import torch
from detector import Detector
from torch import nn

model = Detector().eval()
model.load_state_dict(torch.load("best.pt"))
convolution = model.get_submodule("body.2.0")
assert isinstance(convolution, nn.Conv2d)
convolution.padding = (0, 0)
model.set_submodule("body.2.0", nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), convolution))
wrapped = litert_torch.to_channel_last_io(model, args=[0]).eval()
litert_torch.convert(wrapped, (torch.rand(1, 128, 128, 3),)).export("vendor.tflite")
