"""Models that run in PyTorch, and that our own measurements must not break."""

from conftest import NET, write
from running import run

LOOP = """
class Looping(Net):
    def __init__(self):
        super().__init__()
        self.gate = nn.Sigmoid()

    def forward(self, x):
        y = super().forward(x)
        with torch.no_grad():
            while (self.gate(y.repeat(20, 1)) < 0).any():  # only where the gate is perturbed
                pass
        return y
"""


def test_a_model_in_inference_mode_passes():
    write("net.py", NET.replace("    def forward", "    @torch.inference_mode()\n    def forward"))
    assert run("net.py:Net", "onnx")["status"] == "pass"


def test_a_loop_that_never_ends_on_perturbed_values_is_stopped():
    write("net.py", NET, LOOP)
    assert run("net.py:Looping")["status"] == "pass"
