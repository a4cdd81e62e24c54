"""`keep_float` knows each operator of a TFLite file by the module that computes it."""

import torch
from torch import nn

from converter_tests.model.flat import Flat
from converter_tests.targets.formats.tflite_graph import read_graph
from converter_tests.targets.layer_names import layers_of


def block():
    return nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4), nn.SiLU())


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.boxes, self.scores = (nn.ModuleList([block()]) for _ in range(2))

    def forward(self, x):
        return torch.cat([self.boxes[0](x), self.scores[0](x)], 1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([block(), block()])
        self.head = Head()

    def forward(self, x):
        return self.head(self.blocks[1](self.blocks[0](x)) + x)


def test_lists_of_modules_shared_constants_and_the_last_operator(tmp_path):
    import litert_torch

    example = (torch.rand(1, 4, 5, 6),)
    flat = Flat(Net().eval(), (example, {}))
    litert_torch.convert(flat, example).export(str(tmp_path / "model.tflite"))
    operators = read_graph(tmp_path / "model.tflite").operators
    pairs = list(zip(operators, layers_of(flat, example, operators), strict=True))
    found = {kind: [layer for one, layer in pairs if one.op == kind] for kind in {one.op for one in operators}}
    blocks = ("blocks.0", "blocks.1", "head.boxes.0", "head.scores.0")
    assert found["CONV_2D"] == [f"{name}.0" for name in blocks]
    assert found["LOGISTIC"] == [f"{name}.2" for name in blocks]
    assert (found["ADD"], found["CONCATENATION"], pairs[-1][1]) == (["forward"], ["head.forward"], "head.forward")
