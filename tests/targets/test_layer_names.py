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


def layers_in_file(model, folder):
    import litert_torch

    example = (torch.rand(1, 4, 5, 6),)
    flat = Flat(model.eval(), (example, {}))
    litert_torch.convert(flat, example).export(str(folder / "model.tflite"))
    operators = read_graph(folder / "model.tflite").operators
    return list(zip(operators, layers_of(flat, example, operators), strict=True))


class Block_fast(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv_1 = nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x):
        return self.conv_1(x) * x


class double_conv(Block_fast):
    pass


def test_blocks_in_a_nested_sequential_whatever_their_classes_are_called(tmp_path):
    model = nn.Sequential(nn.Sequential(Block_fast(), double_conv()), nn.Tanh())
    found = [layer for operator, layer in layers_in_file(model, tmp_path) if operator.op in ("CONV_2D", "MUL")]
    assert found == ["0.0.conv_1", "0.0.forward", "0.1.conv_1", "0.1.forward"]


def test_lists_of_modules_shared_constants_and_the_last_operator(tmp_path):
    pairs = layers_in_file(Net(), tmp_path)
    found = {kind: [layer for one, layer in pairs if one.op == kind] for kind in {one.op for one, _ in pairs}}
    blocks = ("blocks.0", "blocks.1", "head.boxes.0", "head.scores.0")
    assert found["CONV_2D"] == [f"{name}.0" for name in blocks]
    assert found["LOGISTIC"] == [f"{name}.2" for name in blocks]
    assert (found["ADD"], found["CONCATENATION"], pairs[-1][1]) == (["forward"], ["head.forward"], "head.forward")
