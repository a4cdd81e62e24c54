import hashlib
import re
from pathlib import Path

import pytest
import torch
from conftest import QUICK, write
from hypothesis import given, settings
from hypothesis import strategies as st

from converter_tests.sources.random_graphs import write_graph

pytest_plugins = ["running"]

# It runs the model itself, but takes `1 - x` for `x - 1`, and refuses LayerNorm.
NEGATING = """
from converter_tests import Target

class Negating(Target):
    def convert(self, model, inputs, folder):
        program = torch.export.export(model, inputs)
        if "layer_norm" in str(program.graph):
            raise TypeError("no LayerNorm here")
        self.module = program.module()
        for node in self.module.graph.nodes:
            if node.target == torch.ops.aten.rsub.Scalar:
                node.target = torch.ops.aten.sub.Scalar
        self.module.recompile()
        (folder / "model.bin").touch()
        return folder / "model.bin"

    def load(self, path):
        return lambda *arrays: [y.detach().numpy() for y in self.module(*map(torch.from_numpy, arrays))]
"""


def test_a_seed_gives_the_same_graph_everywhere():
    text = "".join(map(write_graph, range(20)))
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "ee5e3da39dc56a73"


@settings(max_examples=25)
@given(st.integers(0, 10**9 - 1))
def test_a_graph_runs_is_tame_and_leaves_its_inputs_alone(seed):
    source, names = write_graph(seed), {}
    exec(source, names)
    assert 5 <= len(source.partition("def forward")[2].splitlines()) - 2 <= 30
    torch.manual_seed(0)
    model = names["Graph"]().eval()
    inputs = [torch.randn(shape) for shape in model.custom_input_shape]
    copies = [x.clone() for x in inputs]
    with torch.no_grad():
        single, double = model(*copies), model.double()(*(x.double() for x in inputs))
    assert all(map(torch.equal, inputs, copies))
    torch.testing.assert_close(single, double, check_dtype=False, rtol=1e-5, atol=1e-5)


def test_graphs_pass_on_a_real_converter_and_keep_no_folder(cli):
    run = cli("run", "random/0..5", "--target", QUICK)
    assert [result["trials"][0]["support"] for result in run.results] == ["right"] * 6
    assert [path for path in Path("out").glob("*/random/*") if path.is_dir()] == []


def test_a_hunt_ends_with_distinct_faults(cli, in_process):
    graphs = {seed: write_graph(seed) for seed in range(150)}
    refused = next(seed for seed, text in graphs.items() if "LayerNorm" in text)
    wrong = [seed for seed, text in graphs.items() if re.search(r"= 1 - \w+", text) and "LayerNorm" not in text]
    wrong = sorted(wrong, key=lambda seed: len(graphs[seed]))[:2]
    write("mine.py", NEGATING)
    models = [f"random/{seed}" for seed in (refused, *wrong)]
    run = cli("explain", *models, "--target=mine.py:Negating", "--repeats=1")
    results = {result["model"]: result for result in run.results}
    assert results[models[0]]["message"].startswith("unsupported: TypeError: no LayerNorm here")
    assert (run.status, "1 distinct fault\n" in run.text, "aten.rsub" in run.text) == (1, True, True)
    assert sorted(bool(results[model]["culprit"]["reproducer"]) for model in models[1:]) == [False, True]
    assert re.search(r"source: random/\d+/model.py:\d+: v\d+ = 1 - ", run.text)
    assert Path(results[models[1]]["log"]).with_name("model.py").read_text() == graphs[wrong[0]]


@pytest.mark.parametrize("text", ["random/x", "random/5..2", "random/0..99999", "random/-1"])
def test_a_wrong_seed(cli, text):
    run = cli("run", text, "--target", QUICK)
    assert (run.status, "such as random/7" in run.text) == (2, True)
