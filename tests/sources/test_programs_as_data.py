"""A saved program is data. Each file here tries to leave a marker in the test's folder."""

import collections
import io
import json
import os
import zipfile
from pathlib import Path

import pytest
import torch
from conftest import QUICK
from torch import nn
from torch._export.serde import serialize
from torch.utils import _pytree as pytree

from converter_tests.sources.programs import as_built
from converter_tests.sources.programs.exported import read_exported
from converter_tests.sources.programs.rules import Refused
from converter_tests.sources.programs.torchscript import read_torchscript

MARK = "open('ran', 'w')"
GRAPH = "models/model.json"
Pair = collections.namedtuple("Pair", "low high")
pytree._register_namedtuple(Pair, serialized_type_name="tests.programs.Pair")


class Marker:
    def __reduce__(self):
        return os.mkdir, ("ran",)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({"first-layer": nn.Linear(6, 4)})
        self.scale = torch.full((4,), 2.0)

    def forward(self, x, *, metadata):
        return {"y": self.layers["first-layer"](x) * self.scale + metadata}


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def rewrite(member, change):
    with zipfile.ZipFile("net.pt2") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members[f"net/{member}"] = change(members.get(f"net/{member}"))
    with zipfile.ZipFile("net.pt2", "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def edit_json(member, edit):
    def change(data):
        content = json.loads(data)
        edit(content)
        return json.dumps(content)

    rewrite(member, change)


def replace_text(old, new):
    def change(data):
        assert old in data.decode()
        return data.decode().replace(old, new)

    rewrite(GRAPH, change)


def signature(program):
    return program["graph_module"]["module_call_graph"][0]["signature"]


def pickle_payload(folder, path_name, use_pickle, data):
    def edit(listing):
        next(iter(listing["config"].values())).update(path_name=path_name, use_pickle=use_pickle)

    edit_json(f"data/{folder}/model_{folder}_config.json", edit)
    rewrite(f"data/{folder}/{path_name}", lambda _: data)


@pytest.fixture
def exported():
    shapes = {"x": {0: torch.export.Dim("batch")}, "metadata": None}
    program = torch.export.export(Net(), (torch.randn(2, 6),), {"metadata": torch.ones(4)}, dynamic_shapes=shapes)
    torch.export.save(program, "net.pt2")


EDITS = {
    "inputs": lambda: rewrite("data/sample_inputs/model.pt", lambda _: pickled(((Marker(),), {}))),
    "weight": lambda: pickle_payload("weights", "weight_9", True, pickled(Marker())),
    "all weights": lambda: rewrite("data/weights/model.pt", lambda _: pickled({"a": Marker()})),
    "constant": lambda: pickle_payload("constants", "tensor_9", True, pickled(Marker())),
    "object": lambda: pickle_payload("constants", "opaque_obj_0", False, b"cos\nmkdir\n(Vran\ntR."),
    "formula": lambda: replace_text("Symbol(", f"{MARK} and Symbol("),
    "quoted formula": lambda: replace_text("Symbol(", f'Abs(\\"{MARK}.tell()\\") + Symbol('),
    "argument": lambda: edit_json(GRAPH, lambda p: signature(p).update(forward_arg_names=["x", f"metadata={MARK}"])),
    "operator": lambda: replace_text("torch.ops.aten.mul.Tensor", "torch.os.mkdir"),
    "file operator": lambda: replace_text("torch.ops.aten.mul.Tensor", "torch.ops.aten.from_file.default"),
    "weight's name": lambda: replace_text("first-layer.bias", f'a\\" + str({MARK}) + \\".bias'),
}


@pytest.mark.parametrize("place", EDITS)
def test_code_in_an_exported_program_is_refused(cli, exported, place):
    EDITS[place]()
    run = cli("run", "net.pt2", "--target", QUICK)
    assert (run.status, "net.pt2 is refused" in run.text, Path("ran").exists()) == (2, True, False)


def test_guards_and_tree_specs_are_not_run(cli, exported):
    Path("marker.py").write_text(f"{MARK}\nmake = dict")
    context = {"default_factory_module": "marker", "default_factory_name": "make", "dict_context": ["y"]}
    leaf = {"type": None, "context": None, "children_spec": []}
    spec = json.dumps([1, {"type": "collections.defaultdict", "context": context, "children_spec": [leaf]}])
    edit_json(GRAPH, lambda program: signature(program).update(out_spec=spec))
    edit_json(GRAPH, lambda program: program.update(guards_code=[f"bool({MARK})"]))
    result = cli("run", "net.pt2", "--target", "onnx", "--no-probes").result
    assert (result["status"], result["outputs"][0]["name"], Path("ran").exists()) == ("pass", "y", False)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x, mode="it's"):
        with torch.no_grad():
            self.total.add_(1)
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        half = torch.einsum("ij->ji", y[: x.shape[0] // 2]) * (x.shape[0] / 3) ** 0.5
        return Pair(half, x[(x > 0) & (x < 9)] + self.total)


def test_an_ordinary_exported_program_computes_the_same():
    shapes = ({0: torch.export.Dim.AUTO}, None)
    torch.export.save(torch.export.export(Branching(), (torch.randn(8, 3), "it's"), dynamic_shapes=shapes), "net.pt2")
    x = torch.randn(12, 3)
    module = as_built(read_exported(Path("net.pt2"))).module
    torch.testing.assert_close(module(x, "it's"), tuple(Branching()(x)))


def test_a_vectorised_function_is_an_ordinary_operator():
    class Mapped(nn.Module):
        def forward(self, x):
            return torch.vmap(torch.sin)(x)

    x = torch.randn(2, 3)
    torch.export.save(torch.export.export(Mapped(), (x,)), "net.pt2")
    assert torch.equal(read_exported(Path("net.pt2")).module()(x), x.sin())


class SavesWhenLoaded(nn.Module):
    def forward(self, x):
        return x + 1

    @torch.jit.export
    def __getstate__(self):
        return (1, self.training)

    @torch.jit.export
    def __setstate__(self, state: tuple[int, bool]):
        torch.save(torch.ones(1), "ran")
        self.training = state[1]


class MapsAFile(nn.Module):
    def forward(self, x):
        if x.numel() > 0:
            x = x + torch.from_file("ran", shared=True, size=1)
        return x


@pytest.mark.parametrize(("kind", "operator"), [(SavesWhenLoaded, "aten::save"), (MapsAFile, "aten::from_file")])
def test_torchscript_that_touches_files_is_refused(cli, kind, operator):
    torch.jit.script(nn.Sequential(kind())).save("net.pt")
    run = cli("run", "net.pt", "--input-shape", "2x3", "--target", QUICK)
    assert (run.status, operator in run.text, Path("ran").exists()) == (2, True, False)


def test_torchscript_with_quotes_in_a_name_is_refused():
    torch.jit.trace(nn.Sequential(collections.OrderedDict({"a' + 'b": nn.Linear(2, 2)})), torch.ones(2)).save("net.pt")
    with pytest.raises(Refused):
        read_torchscript(Path("net.pt"))


@pytest.mark.parametrize("frozen", [False, True])
def test_torchscript_that_restores_its_state_still_loads(frozen):
    model = nn.Sequential(torch.ao.nn.quantized.Quantize(0.1, 0, torch.quint8), torch.ao.nn.quantized.Conv2d(1, 1, 1))
    scripted = torch.jit.script(model.eval())
    (torch.jit.freeze(scripted) if frozen else scripted).save("net.pt")
    x = torch.rand(1, 1, 2, 2)
    assert torch.equal(read_torchscript(Path("net.pt"))(x).dequantize(), model(x).dequantize())


@pytest.mark.parametrize(
    "function",
    ["torch.from_file", "ops.aten.from_file", 'getattr(torch, "from_" "file")', 'getattr(torch, "\\146rom_file")'],
)
def test_a_default_value_in_torchscript_is_not_run(function):
    torch.jit.script(nn.Tanh()).save("plain.pt")
    default = f'input: Tensor, n: int=torch.numel({function}("ran", True, 1)))'
    with zipfile.ZipFile("plain.pt") as plain, zipfile.ZipFile("net.pt", "w") as archive:
        for name in plain.namelist():
            archive.writestr(name, plain.read(name).replace(b"input: Tensor)", default.encode()))
    with pytest.raises(Refused):
        read_torchscript(Path("net.pt"))
    assert not Path("ran").exists()


class Remembering(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 2), nn.Sequential(nn.ReLU()))
        self.save = [0, 1]

    def forward(self, x):
        assert x.dim() == 1, "these ops take a vector, as getattr says"
        return self[1](self[0](x))[self.save]


def test_torchscript_may_use_the_name_of_a_refused_operator_for_its_own_things():
    model = Remembering()
    torch.jit.script(model).save("net.pt")
    assert torch.equal(read_torchscript(Path("net.pt"))(torch.ones(2)), model(torch.ones(2)))


def test_an_archive_without_folders_is_read_by_the_same_rules():
    model, x = nn.Linear(3, 2), torch.randn(2, 3)
    parts = serialize.serialize(torch.export.export(model, (x,)))

    def save(inputs):
        with zipfile.ZipFile("net.pt2", "w") as archive:
            archive.writestr("serialized_exported_program.json", parts.exported_program)
            archive.writestr("serialized_state_dict.pt", parts.state_dict)
            archive.writestr("serialized_constants.pt", parts.constants)
            archive.writestr("serialized_example_inputs.pt", inputs)
        return Path("net.pt2")

    assert torch.equal(read_exported(save(parts.example_inputs)).module()(x), model(x))
    with pytest.raises(Refused):
        read_exported(save(pickled(Marker())))
