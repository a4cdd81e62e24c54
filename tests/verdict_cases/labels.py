"""How a case of the verdict benchmark says whether its file is right, and what makes the file.

A case is a model class with one of the two decorators. It counts once for each target that they name. The labels are
model-labelled: a twin's by construction, and a real converter's from what it does with the case's code.
"""

import copy
from pathlib import Path

import torch

from converter_tests import Target

LITERT = "litert"
ONNX = "onnx"
TRACE = "onnx:exporter=torchscript"
TWIN = f"{Path(__file__).absolute()}:Twin"


class Twin(Target):
    """For what no real converter shows: the "file" is the model with its method `twin` in place of `forward`."""

    def convert(self, model, inputs, folder):
        self.model = copy.deepcopy(model)
        self.model.model.forward = self.model.model.twin
        (folder / "twin").touch()
        return folder / "twin"

    def load(self, path):
        @torch.no_grad()
        def run(*arrays):
            return [output.numpy() for output in self.model(*(torch.from_numpy(array.copy()) for array in arrays))]

        return run


def _label(is_right, targets):
    def decorate(kind):
        kind.labels = {**vars(kind).get("labels", {}), **dict.fromkeys(targets, is_right)}
        return kind

    return decorate


def right(*targets):
    """These targets' files compute what the model does, up to rounding."""
    return _label(True, targets)


def wrong(*targets):
    """These targets' files differ from the model on some input that it can take, or for some weights."""
    return _label(False, targets)
