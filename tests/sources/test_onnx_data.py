import io
import json
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from conftest import QUICK, write
from onnx import TensorProto, helper, numpy_helper

from converter_tests.core.errors import UsageError
from converter_tests.sources.onnx_data import finding

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

SIMPLE = Path(onnx.__file__).parent / "backend/test/data/simple"
ONE = np.ones(2, np.float32)


def folder(name="m", count=2, named=False, initializer=False):
    """A model that weighs input N by N + 1, so that any other order gives another sum."""
    names = [f"x{n}" for n in range(count)]
    nodes = [helper.make_node("Mul", [x, f"w{n}"], [f"p{n}"]) for n, x in enumerate(names)]
    nodes.append(helper.make_node("Sum", [f"p{n}" for n in range(count)], ["y"]))
    weights = [numpy_helper.from_array(ONE * (n + 1), f"w{n}") for n in range(count)]
    info = {n: helper.make_tensor_value_info(n, TensorProto.FLOAT, [2]) for n in ["w0"] * initializer + names + ["y"]}
    graph = helper.make_graph(nodes, "g", list(info.values())[:-1], [info["y"]], weights)
    data = Path(name, "test_data_set_0")
    data.mkdir(parents=True)
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), f"{name}/net.onnx")
    for n, x in enumerate(names):
        number = count - 1 - n if named else n
        onnx.save_tensor(numpy_helper.from_array(ONE * n, x if named else None), data / f"input_{number}.pb")
    onnx.save_tensor(numpy_helper.from_array(ONE * sum(n * (n + 1) for n in range(count))), data / "output_0.pb")
    return data


@pytest.mark.parametrize("target", ["onnx", "tvm"])
def test_inputs_pair_by_name_or_in_numeric_order(cli, target):
    folder("zoo/many", count=12)
    folder("zoo/named", named=True)
    folder("zoo/old", initializer=True)
    assert [result["status"] for result in cli("onnx-data", "zoo", "--target", target).results] == ["pass"] * 3


def test_sequences_from_onnx_itself(cli):
    assert cli("onnx-data", SIMPLE / "test_sequence_model1").status == 0


def identity(kind, given, stored):
    values = [helper.make_value_info(name, kind) for name in "xy"]
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "g", values[:1], values[1:])
    Path("m/test_data_set_0").mkdir(parents=True)
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), "m/model.onnx")
    for name, value in (("input", given), ("output", stored)):
        Path(f"m/test_data_set_0/{name}_0.pb").write_bytes(value.SerializeToString())


@pytest.mark.parametrize(("stored", "status"), [("caf\u00e9", "pass"), ("cafe", "mismatch")])
def test_strings(cli, stored, status):
    words = (numpy_helper.from_array(np.array([word], object)) for word in ("caf\u00e9", stored))
    identity(helper.make_tensor_type_proto(TensorProto.STRING, [1]), *words)
    assert cli("onnx-data", "m").result["status"] == status


@pytest.mark.parametrize(("stored", "status"), [([ONE], "pass"), ([ONE, ONE], "mismatch"), (None, "mismatch")])
def test_optional_sequences(cli, stored, status):
    kind = helper.make_optional_type_proto(helper.make_sequence_type_proto(helper.make_tensor_type_proto(1, [2])))
    identity(kind, *map(numpy_helper.from_optional, ([ONE], stored)))
    run = cli("onnx-data", "m")
    assert (run.result["status"], "output-structure" in run.codes) == (status, status == "mismatch")


def test_a_wrong_output_fails_unless_data_json_allows_it(cli):
    onnx.save_tensor(numpy_helper.from_array(ONE * 2.1), folder() / "output_0.pb")
    assert "test_data_set_0" in cli("onnx-data", "m").result["message"]
    Path("m/data.json").write_text(json.dumps({"rtol": 0.1}), encoding="utf-8-sig")
    assert cli("onnx-data", "m").status == 0


def stripped(data):
    tensor = onnx.load_tensor(data / "output_0.pb")
    tensor.ClearField("raw_data")
    onnx.save_tensor(tensor, data / "output_0.pb")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (shutil.rmtree, "no test_data_set"),
        (lambda data: (data / "output_0.pb").unlink(), "no output_N.pb for y"),
        (lambda data: (data / "input_0.pb").unlink(), "no input_N.pb for x0"),
        (lambda data: (data / "input_0.pb").write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda data: (data / "input_0.pb").write_bytes((data / "input_0.pb").read_bytes()[:-3]), "truncated"),
        (lambda data: (data / "output_0.pb").write_bytes(b""), "truncated"),
        (stripped, "stripped"),
        (lambda data: Path("m/net.onnx").write_bytes(Path("m/net.onnx").read_bytes()[:50]), "truncated"),
        (lambda data: shutil.copy("m/net.onnx", "m/other.onnx"), "single .onnx"),
        (lambda data: np.savez("m/test_data_0.npz", inputs=np.array([ONE, None], object)), "unpickling"),
    ],
)
def test_damaged_data_is_a_clear_error(cli, damage, words):
    damage(folder())
    run = cli("onnx-data", "m")
    assert (run.status, run.result["status"]) == (1, "error")
    assert words in run.text


def test_legacy_npz(cli):
    shutil.rmtree(folder())
    np.savez("m/test_data_0.npz", inputs=[ONE, ONE], outputs=[3 * ONE])
    assert cli("onnx-data", "m").status == 0


def test_archives(cli):
    folder()
    archives = [shutil.make_archive("packed", kind, base_dir="m") for kind in ("gztar", "zip")]
    assert [result["status"] for result in cli("onnx-data", *archives).results] == ["pass"] * 2


def test_archives_cannot_write_outside_or_without_end(monkeypatch):
    with zipfile.ZipFile("escape.zip", "w") as archive:
        archive.writestr("../escaped", "x")
    for name, kind in (("link", tarfile.SYMTYPE), ("large", tarfile.REGTYPE)):
        with tarfile.open(f"{name}.tar.gz", "w:gz") as archive:
            member = tarfile.TarInfo("a")
            member.type, member.size = kind, 200 * (name == "large")
            archive.addfile(member, io.BytesIO(bytes(200)))
    monkeypatch.setattr(finding, "MAX_UNPACKED", 100)
    for name, words in (("escape.zip", "leads out"), ("link.tar.gz", "link"), ("large.tar.gz", "limit")):
        with pytest.raises(UsageError, match=words):
            finding.unpack(Path(name), Path("inside"))
    assert not Path("escaped").exists()


def test_saved_data_runs_again(cli):
    saved = Path(
        cli("run", "custom/TwinInputs", "--target", QUICK, "--save-data", "--out", "out").result["artifact"]
    ).parent
    assert sorted(path.name for path in saved.glob("test_data_set_*")) == ["test_data_set_0", "test_data_set_1"]
    assert cli("onnx-data", saved).status == 0
    shutil.copy(saved / "test_data_set_0/output_1.pb", saved / "test_data_set_1")
    assert cli("onnx-data", saved).status == 1


def test_saved_data_keeps_the_declared_axis_of_the_rows(cli):
    write(
        "a.py",
        """
        class Net(nn.Module):
            custom_input_shape, unordered_outputs, row_axis = (1, 8, 64), True, 2
            def forward(self, x): return x.sigmoid()
        """,
    )
    saved = Path(cli("run", "a.py", "--target", QUICK, "--save-data").result["artifact"]).parent
    file = shutil.copytree(saved, Path("data")) / "test_data_set_0/output_0.pb"
    tensor = onnx.load_tensor(file)
    for axis, status in ((2, 0), (1, 1)):
        onnx.save_tensor(numpy_helper.from_array(np.flip(numpy_helper.to_array(tensor), axis), tensor.name), file)
        assert cli("onnx-data", "data").status == status
