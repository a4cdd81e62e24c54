"""Real converters and runtimes on tiny models."""

import json
import os
import shutil
import sys
import types
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from conftest import NET, QUICK, ROOT, python, write

from converter_tests import sources, targets
from converter_tests.case.building import build
from converter_tests.case.converted import Converted, compiled
from converter_tests.case.origin import toolchain_for
from converter_tests.core.artifact import Artifact
from converter_tests.core.case import Case, Job, ModelRef
from converter_tests.core.errors import CaseError
from converter_tests.targets.converters import torch_onnx
from converter_tests.targets.formats.tflite import read_flatbuffer, serialise
from converter_tests.targets.interface import Workspace
from converter_tests.targets.runtimes import tflite
from converter_tests.targets.wiring import connect

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

AWKWARD = [f"custom/{name}" for name in ("CubeConv", "TwinInputs", "ManyOutputs", "NestedOutputs", "WriteToInput")]
NO_TINYNN, NO_TENSORRT = (targets.BUILTIN[name].missing() for name in ("tinynn", "tensorrt"))
needs_tinynn = pytest.mark.skipif(bool(NO_TINYNN), reason=NO_TINYNN)
needs_gpu = pytest.mark.skipif(bool(NO_TENSORRT), reason=NO_TENSORRT)


@pytest.mark.parametrize(
    "target",
    [
        "litert",
        "onnx",
        QUICK,
        "executorch",
        "tvm:layout=nhwc",
        pytest.param("tinynn", marks=needs_tinynn),
        pytest.param("tensorrt", marks=needs_gpu),
    ],
)
def test_pairing_and_layout(cli, target):
    run = cli("run", *AWKWARD, "--target", target)
    assert [result["status"] for result in run.results] == ["pass"] * len(AWKWARD)


def test_options_and_that_keep_says_how_to_call_the_file(cli):
    options = [
        "litert:layout=nchw,kernels=reference",
        "litert:runtime=litert,kernels=builtin",
        "onnx:opset=20,optimization=off",
        "tvm:freeze_params=false",
    ]
    run = cli("run", "custom/FlattenAfterConv", *(f"--target={target}" for target in options), "--keep")
    assert [result["status"] for result in run.results] == ["pass"] * len(options)
    assert "input: args_0 float32 1x5x7x3 NHWC" in run.text


def test_litert_serves_when_tensorflow_has_no_interpreter(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", types.SimpleNamespace(lite=types.SimpleNamespace()))
    assert tflite._runtime("tensorflow")[0].__module__ == "ai_edge_litert.interpreter"


@needs_tinynn
def test_real_tinynn_swaps_the_two_gelus(cli):
    assert cli("run", "custom/TanhGelu", "--target", "tinynn").result["status"] == "mismatch"


@needs_tinynn
def test_real_tinynn_quantizes_and_forgets_state_between_inputs(cli, monkeypatch, in_workers):
    monkeypatch.setenv("IS_CI", "1")
    assert cli("run", "custom/BidirectionalLstm", "--target", "tinynn").status == 0
    for precision in ("fp16", "int8-dynamic"):
        assert cli("run", "custom/FlattenAfterConv", "--target", f"tinynn:precision={precision}").status == 0


STAND_IN = """
import json, litert_torch

class TFLiteConverter:
    # It transposes its input but not its output, which only its attributes tell.
    def __init__(self, model, dummy_input, tflite_path, nchw_transpose=True, optimize=0,
                 dump_jit_model_path=None, gc_when_reload=False):
        self.job = model, dummy_input, tflite_path
        seen = dict(nchw_transpose=nchw_transpose, optimize=optimize, gc=gc_when_reload)
        seen["dumps"] = bool(dump_jit_model_path)
        open("arguments.json", "w").write(json.dumps(seen))

    def convert(self):
        model, (x,), path = self.job
        litert_torch.convert(litert_torch.to_channel_last_io(model, args=[0]), (x.permute(0, 2, 3, 1),)).export(path)
        self.input_transpose, self.output_transpose = [True], [False]
"""


@pytest.fixture
def fake_tinynn(monkeypatch, tmp_path):
    write("site/tinynn/__init__.py")
    monkeypatch.syspath_prepend(tmp_path / "site")


def test_the_contract_with_tinynn(cli, fake_tinynn, monkeypatch, in_workers):
    write("site/tinynn/converter/__init__.py", STAND_IN)
    command = ("run", "custom/CubeConv", "--target", "tflite:optimize=2")
    run = cli(*command)
    assert (run.status, run.result["target"]) == (0, "tinynn:optimize=2")
    assert "on tinynn:optimize=2 (for tflite)" in run.text
    assert json.loads(Path("arguments.json").read_text()) == {
        "nchw_transpose": True,
        "optimize": 2,
        "gc": False,
        "dumps": False,
    }
    assert cli(*command).result["cached"]
    write("site/tinynn/converter/__init__.py", STAND_IN.replace("[True], [False]", "[True], [True]"))
    assert cli(*command).result["status"] == "mismatch"
    monkeypatch.setenv("IS_CI", "1")
    cli(*command)
    assert json.loads(Path("arguments.json").read_text()) == {
        "nchw_transpose": True,
        "optimize": 2,
        "gc": True,
        "dumps": True,
    }
    assert "Did you mean optimize" in cli("run", "custom/CubeConv", "--target", "tinynn:optimise=2").text


def test_the_unrelated_tinynn_on_pypi(cli, fake_tinynn):
    assert targets.resolve("tflite").name == "litert"
    run = cli("run", "custom/CubeConv", "--target", "tinynn")
    assert (run.status, "unrelated project" in run.text) == (2, True)


def test_a_missing_extra_gives_the_install_command(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "tvm", None)
    run = cli("run", "resnet18", "--target", "tvm")
    assert (run.status, 'pip install ".[tvm]"' in run.text) == (2, True)


def test_dynamic_axes_are_checked_at_another_size(cli):
    write("net.py", NET, "class Frozen(Net):\n    def forward(self, x): return x / int(x.shape[0])")
    for exporter in ("dynamo", "torchscript"):
        result = cli("run", "net.py:Net", "--target", f"onnx:exporter={exporter},dynamic=[0]").result
        assert (result["status"], result["probes"][0]) == ("pass", "when axis 0 of `x` has size 2")
        assert result["file_inputs"][0]["shape"] == [-1, 3, 6, 8]
    assert cli("run", "net.py:Frozen", "--target", QUICK).status == 0
    assert cli("run", "net.py:Frozen", "--target", f"{QUICK},dynamic=[x:0]").result["status"] == "mismatch"


# The other five blocks have the same operators.
ONE_BLOCK = """
import example

class Short(example.Gpt2):
    def __init__(self):
        super().__init__()
        del self.gpt2.transformer.h[1:]
"""


def test_gpt2_on_two_texts_of_different_length(cli):
    shutil.copy(ROOT / "examples/gpt2.py", "example.py")
    write("short.py", ONE_BLOCK)
    run = cli("run", "short.py:Short", "--target", "onnx:dynamic=[1]", "--keep", "--no-probes")
    assert (run.status, run.result["file_inputs"][0]["shape"]) == (0, [1, -1])


@pytest.mark.parametrize("provider", ["cuda", "azure"])
def test_a_provider_that_would_leave_the_work_to_the_cpu_is_an_error(cli, provider, in_workers):
    if provider == "cuda" and not NO_TENSORRT:
        pytest.skip("this machine has a GPU")
    result = cli("run", "custom/CubeConv", "--target", f"{QUICK},providers=[{provider}]").result
    assert (result["status"], result["stage"]) == ("error", "load")
    assert ("onnxruntime-gpu" in result["message"]) == (provider == "cuda")


def test_a_detector_yields_real_boxes_matched_as_a_set(cli):
    result = cli("run", "fasterrcnn_mobilenet_v3_large_320_fpn", "--target", QUICK, "--no-probes").result
    assert result["status"] == "pass"
    assert result["outputs"][0]["shape"][0] > 10


def convert(text):
    model = ModelRef("m", sources.CUSTOM, "CubeConv", "converter_tests.sources.custom.convolution")
    case = Case(model, targets.resolve(text, must_be_installed=False))
    tools = toolchain_for(case)
    model = build(case, Converted(Job(case, Path()), tools)).to_convert()
    artifact = compiled(tools.exporter.convert(model, tools.options, Workspace(Path())), tools, Workspace(Path()))
    tools.check(artifact)
    return tools, artifact


def asking(tools, **options):
    return replace(tools, options={**tools.options, **options})


@pytest.mark.parametrize(("done", "asked"), [("nchw", "nhwc"), ("nhwc", "nchw")])
def test_tvms_check_notices_a_layout_that_did_not_take_effect(done, asked):
    tools, artifact = convert(f"tvm:exporter=torchscript,layout={done}")
    with pytest.raises(CaseError, match="did not take effect"):
        asking(tools, layout=asked).check(artifact)


@pytest.mark.parametrize(("layout", "added"), [("nhwc", 0), ("nchw", 1)])
def test_tvms_check_counts_the_layout_transforms(layout, added):
    tools, artifact = convert(f"tvm:exporter=torchscript,layout={layout}")
    module = artifact.compiled.module
    compiled = replace(artifact.compiled, imported=module, module=with_a_transpose(module) if added else module)
    with pytest.raises(CaseError, match=f"added {added} layout transforms"):
        tools.check(replace(artifact, compiled=compiled))


def with_a_transpose(module):
    from tvm import relax

    main, builder = module["main"], relax.BlockBuilder()
    with builder.function("main", main.params):
        builder.emit_func_output(builder.emit(relax.op.permute_dims(main.params[0])))
    return builder.get()


def test_the_onnx_check_notices_another_opset_than_the_one_asked_for():
    tools, artifact = convert(f"{QUICK},opset=17")
    with pytest.raises(CaseError, match="opset 18 was asked for, but the file has opset 17"):
        asking(tools, opset=18).check(artifact)


@pytest.mark.parametrize("frozen", [True, False])
def test_tvms_check_notices_parameters_in_the_wrong_place(frozen):
    tools, artifact = convert(f"tvm:exporter=torchscript,freeze_params={frozen}")
    with pytest.raises(CaseError, match="freeze_params"):
        asking(tools, freeze_params=not frozen).check(artifact)


def test_the_onnx_check_reads_external_data():
    tools, artifact = convert(QUICK)
    onnx.save(onnx.load(artifact.path), artifact.path, save_as_external_data=True, location="weights", size_threshold=0)
    tools.check(artifact)
    Path("weights").unlink()
    with pytest.raises(CaseError, match="weights, which is missing"):
        tools.check(artifact)


def test_without_a_gpu_tensorrt_says_why(cli):
    if not NO_TENSORRT:
        pytest.skip("TensorRT is usable here")
    run = cli("run", "resnet18", "--target", "tensorrt")
    assert (run.status, NO_TENSORRT in run.text) == (2, True)


@pytest.fixture
def gpu_boundary(monkeypatch):
    """Polygraphy's real signatures, with nothing behind them."""
    from unittest import mock

    from polygraphy.backend import trt

    tensorrt = mock.MagicMock()
    tensorrt.OnnxParser.return_value.num_errors = 0
    monkeypatch.setitem(sys.modules, "tensorrt", tensorrt)
    monkeypatch.setattr("converter_tests.targets.converters.tensorrt_builder.tensorrt", tensorrt)
    for name in ("create_network", "get_trt_logger", "engine_bytes_from_network", "engine_from_bytes", "TrtRunner"):
        monkeypatch.setattr(trt, name, mock.create_autospec(getattr(trt, name)))
    trt.create_network.return_value, trt.engine_bytes_from_network.return_value = ("builder", "network"), b"engine"
    return tensorrt, trt


def test_tensorrt_up_to_the_gpu(gpu_boundary):
    tensorrt, trt = gpu_boundary
    tools, artifact = convert("tensorrt:exporter=torchscript,workspace=64")
    config = trt.engine_bytes_from_network.call_args.args[1]
    assert (config.tf32, config.memory_pool_limits) == (False, {tensorrt.MemoryPoolType.WORKSPACE: 64 << 20})
    runner = trt.TrtRunner.return_value.__enter__.return_value
    runner.infer.side_effect = lambda feed: {"output": feed["input"] + 1}
    with tools.open(artifact) as file:
        assert [connect(file, artifact).run([np.full(1, x)])[0].item() for x in (0, 1)] == [1, 2]
    trt.TrtRunner.assert_called_once()  # each runner allocates buffers on the GPU
    trt.TrtRunner.return_value.__exit__.assert_called_once()
    trt.engine_from_bytes.assert_called_once_with(b"engine")


def test_tensorrts_plugins_are_registered_before_parsing(gpu_boundary):
    convert("tensorrt:exporter=torchscript")
    called = [call[0] for call in gpu_boundary[0].mock_calls]
    assert called.index("init_libnvinfer_plugins") < called.index("OnnxParser")


def test_polygraphy_is_shown_the_cuda_13_wheels_runtime(gpu_boundary, monkeypatch):
    library = write("site/nvidia/cu13/lib/libcudart.so.13").absolute()
    monkeypatch.syspath_prepend("site")
    monkeypatch.setenv("LD_LIBRARY_PATH", "/somewhere")
    tools, artifact = convert("tensorrt:exporter=torchscript")
    with tools.open(artifact):
        first, second, *_ = os.environ["LD_LIBRARY_PATH"].split(os.pathsep)
    assert (first, Path(second).absolute()) == ("/somewhere", library.parent)


def test_values_that_a_file_leaves_unwritten_do_not_pass_for_zeros(cli, in_workers):
    write("net.py", "class Padded(nn.Module):\n    def forward(self, x): return nn.functional.pad(x, (0, 2))")
    write(
        "runtime.py",
        """
        import numpy as np
        from converter_tests import Target
        class Arena(Target):
            def __init__(self, at_load="", at_call=""):
                self.at_load, self.at_call = at_load, at_call
            def convert(self, model, inputs, folder):
                (folder / "m.bin").write_bytes(b"file")
                return folder / "m.bin"
            def load(self, path):
                def allocate(how):  # so large that it comes straight from the system, as zeros
                    return getattr(np, how)(2**24, np.float32)[2**23 :][:6]
                held = allocate(self.at_load) if self.at_load else None
                def run(x):
                    output = allocate(self.at_call) if self.at_call else held
                    output[:4] = x
                    return output
                return run
        """,
    )
    expected = {"at_load=empty": "mismatch", "at_call=empty": "mismatch", "at_load=zeros": "pass"}
    arenas = [f"--target=runtime.py:Arena:{option}" for option in expected]
    results = cli("run", "net.py", "--input-shape=4", *arenas).results
    assert {result["target"].rpartition(":")[2]: result["status"] for result in results} == expected


def test_the_exporters_translations_are_read_again_for_a_new_operator():
    def translations():
        with torch_onnx._reusing_translations():
            return torch_onnx.ONNXRegistry.from_torchlib()

    first = translations()
    assert translations() is first
    with torch.library._scoped_library("late", "DEF") as library:
        library.define("op(Tensor x) -> Tensor")
        assert translations() is not first


def test_onnx_runtime_keeps_no_telemetry(tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    homes = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / ".cache")}
    assert python("-m", "converter_tests", "run", "custom/CubeConv", "--target", QUICK, **homes).status == 0
    assert not list(tmp_path.rglob("Microsoft"))


@pytest.mark.parametrize("runtime", ["tensorflow", "litert"])
def test_a_flex_operator_is_named_as_one_that_cannot_run(cli, runtime):
    import tensorflow as tf

    function = tf.function(tf.math.erf).get_concrete_function(tf.TensorSpec((2, 3)))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module())
    converter.target_spec.supported_ops = [tf.lite.OpsSet.SELECT_TF_OPS]
    Path("flex.tflite").write_bytes(converter.convert())
    write("net.py", "class Erf(nn.Module):\n    def forward(self, x): return x.erf()")
    run = cli("verify", "net.py", "flex.tflite", "--input-shape", "2x3", "--runtime-options", f"runtime={runtime}")
    assert (run.status, "has Flex operators (FlexErf" in run.result["message"]) == (1, True)


@pytest.mark.parametrize("signature", [True, False])
def test_an_empty_output_of_a_tflite_file_is_read(cli, signature):
    import tensorflow as tf

    module = tf.Module()
    module.window = tf.function(lambda frames, end: (frames[3 : end[0]], frames * 2))
    function = module.window.get_concrete_function(tf.TensorSpec((9, 4)), tf.TensorSpec((1,), tf.int64))
    Path("file.tflite").write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([function], module).convert())
    model = read_flatbuffer(Path("file.tflite")).model
    assert model.signatureDefs
    if not signature:
        model.signatureDefs = []
        Path("file.tflite").write_bytes(serialise(model))
    tools = toolchain_for(Case(ModelRef("m", sources.CUSTOM, ""), targets.resolve("litert")))
    with tools.open(Artifact(Path("file.tflite"))) as file:
        for end, rows in ((6, 3), (2, 0), (5, 2)):
            feed = {one.name: np.full(one.shape, end, one.dtype) for one in file.inputs}
            assert sorted(output.shape for output in file.run(feed).values()) == [(rows, 4), (9, 4)]


def test_tensorrts_parser_errors_reach_the_message(gpu_boundary):
    parser = gpu_boundary[0].OnnxParser.return_value
    parser.num_errors, parser.get_error = 2, lambda index: f"no importer for node {index}"
    with pytest.raises(CaseError, match="no importer for node 0; no importer for node 1"):
        convert("tensorrt:exporter=torchscript")


def test_the_small_fault_benchmark(capsys, in_workers):
    import benchmark_faults

    assert benchmark_faults.main(["custom/DecoderDeconv", "custom/Audio1d", "custom/TwinInputs"]) == 0
    rows = {row[0]: row[1:] for line in capsys.readouterr().out.splitlines() if (row := line.strip("| ").split(" | "))}
    files, conventional, noticed = map(int, rows["all"])
    assert files == noticed >= 10
    assert conventional < noticed
