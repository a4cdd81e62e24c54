"""`verify` of a quantized file has no float file to probe, so the file itself gets the probes that it can take."""

import numpy as np
import pytest
import torch
from conftest import codes
from onnxruntime.quantization import quantize_dynamic, quantize_static
from torch import nn

from converter_tests import verify

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")


class Pooled(nn.Module):
    def __init__(self, masks=True):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.layer, self.masks = nn.Embedding(200, 32), nn.Linear(32, 32), masks

    def forward(self, ids):
        weights = (ids != 0 if self.masks else ids >= 0).float()[..., None]
        return (self.layer(self.table(ids)) * weights).sum(1) / weights.sum(1).clamp(min=1)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("masks", [True, False])
def test_a_quantized_file_that_ignores_padding_fails_on_a_probe(static, masks):
    texts = torch.randint(1, 200, (24, 1, 12), generator=torch.Generator().manual_seed(0))
    torch.onnx.export(Pooled(masks), (texts[0],), "float.onnx", dynamo=False, input_names=["ids"])
    if static:
        feeds = iter({"ids": text.numpy()} for text in texts[8:])
        quantize_static("float.onnx", "file.onnx", type("Reader", (), {"get_next": lambda _: next(feeds, None)})())
    else:
        quantize_dynamic("float.onnx", "file.onnx")
    for number, text in enumerate(texts[:8]):
        np.save(f"text{number}.npy", text.numpy())
    result = verify(Pooled(), "file.onnx", input=[f"text{number}.npy" for number in range(8)])
    assert (result.status, "probe-missed" in codes(result)) == ("pass" if masks else "mismatch", not masks)
    assert result.probes
    assert ("probes-loosely" in codes(result), "not-calibrated-for-it" in codes(result)) == (True, static and not masks)


def test_a_layer_norm_that_is_folded_into_the_next_weights_is_recognised():
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64)).requires_grad_(False)
    model[0].weight.uniform_(0.5, 1)
    folded = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64)).requires_grad_(False)
    folded[1].load_state_dict({"weight": model[1].weight * model[0].weight, "bias": model[1].bias})
    torch.onnx.export(folded, (torch.rand(1, 8, 64),), "float.onnx", dynamo=False)
    quantize_dynamic("float.onnx", "file.onnx")
    np.save("x.npy", torch.randn(1, 8, 64).numpy())
    result = verify(model, "file.onnx", input=["x.npy"])
    assert [code for code in codes(result) if code.startswith("weights-")] == []
