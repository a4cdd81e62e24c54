"""The unittest front end, and the Python API."""

import copy
import json
import unittest
from pathlib import Path

import pytest
import torch
from conftest import MISBEHAVING, NET, QUICK, python, stored, write

import converter_tests
from converter_tests import TestModelMeta, assert_converts, check

pytestmark = pytest.mark.usefixtures("warm_server")


def suite(**attributes):
    return TestModelMeta("TestMine", (unittest.TestCase,), attributes)


def names(cls):
    return unittest.TestLoader().getTestCaseNames(cls)


def run(cls, pattern=None, failfast=False):
    loader, result = unittest.TestLoader(), unittest.TestResult()
    loader.testNamePatterns, result.failfast = pattern and [pattern], failfast
    loader.loadTestsFromTestCase(cls).run(result)
    return result


def test_names():
    write("nets/a.py", NET)
    assert names(suite(models=["nets/a.py:Net", "timm/resnet18.a1_in1k"], targets=["tflite", "onnx:opset=18"])) == [
        "test_custom_model_Net_onnx_opset_18",
        "test_custom_model_Net_simple",
        "test_timm_model_resnet18_a1_in1k_onnx_opset_18",
        "test_timm_model_resnet18_a1_in1k_simple",
    ]
    assert {"test_torchvision_model_quantized_resnet18_simple", "test_custom_model_TanhGelu_simple"} <= set(
        names(suite())
    )


def test_a_collision_a_bad_setting_and_an_empty_list_fail():
    write("a.py", NET)
    write("b.py", NET)
    assert "would both be" in run(suite(models=["a.py", "b.py"])).failures[0][1]
    assert "unknown target" in run(suite(targets=["nope"]), "*resnet18*").failures[0][1]
    assert "selects nothing" in run(suite(models=[])).failures[0][1]


OWN_SUITES = """
import unittest
from converter_tests import TestModelMeta

class TestFirst(unittest.TestCase, metaclass=TestModelMeta):
    models = ["resnet18"]

class TestPlain(unittest.TestCase):
    def test_arithmetic(self):
        self.assertEqual(1 + 1, 2)
"""


@pytest.mark.parametrize("tests", ["converter_tests", "converter_tests.TestModel", "mine", "mine.TestFirst"])
def test_a_pattern_that_matches_no_test_fails(tests):
    Path("mine.py").write_text(OWN_SUITES)
    done = python("-m", "unittest", tests, "-k", "resnet19")
    assert (done.status, "no test matches" in done.text) == (1, True)


@pytest.mark.parametrize(("others", "status"), [((), 1), (("-k", "model_Net_"), 0)])
def test_a_pattern_cannot_silently_miss_a_model_whose_module_does_not_import(monkeypatch, others, status):
    write("models/sound.py", NET)
    write("models/ship.py", "import no_such_package\nclass Shipper(nn.Module): ...")
    monkeypatch.setenv("CONVERTER_TESTS_TARGET", QUICK)
    monkeypatch.setenv("CONVERTER_TESTS_MODELS", "custom/*")
    done = python("-m", "unittest", "converter_tests", "-k", "Shipper", *others)
    assert (done.status, "some models have no test, since importing models.ship failed" in done.text) == (status, True)


@pytest.mark.parametrize("runner", ["unittest mine", "pytest -p no:cacheprovider mine.py"])
def test_a_settings_error_cannot_be_filtered_away(runner):
    Path("mine.py").write_text(OWN_SUITES.replace("resnet18", "resnet19"))
    done = python("-m", *runner.split(), "-k", "arithmetic")
    assert (done.status, "Did you mean" in done.text) == (1, True)


@pytest.mark.parametrize("typo", ["model", "Models", "target"])
def test_a_misspelt_attribute_gets_a_suggestion_and_not_the_whole_zoo(typo):
    cls = suite(**{typo: ["resnet18"]})
    assert names(cls) == ["test_settings"]
    assert f"Did you mean `{typo.lower().rstrip('s')}s`?" in run(cls).failures[0][1]


def test_a_pattern_may_select_only_the_users_other_tests():
    Path("mine.py").write_text(OWN_SUITES)
    done = python("-m", "unittest", "mine", "-k", "arithmetic")
    assert (done.status, "Ran 1 test " in done.text) == (0, True)


def test_an_empty_shard_succeeds():
    done = python("-m", "unittest", "converter_tests", CONVERTER_TESTS_MODELS="resnet18", CONVERTER_TESTS_SHARD="2/2")
    assert (done.status, "skipped=1" in done.text) == (0, True)


def test_only_the_selected_cases_run_and_a_pass_is_then_tested():
    cls = suite(models=["custom/*Pad"], targets=[QUICK])
    assert run(cls, "*Re*Pad*").wasSuccessful()
    assert [result["model"] for result in stored()] == ["custom/ReflectPad", "custom/ReplicatePad"]
    assert [reason for _, reason in run(cls, "*Re*Pad*").skipped] == ["TESTED"] * 2


def test_a_mismatch_says_what_where_how_much_and_what_next():
    write("bad.py", MISBEHAVING)
    (failure,) = run(suite(models=["custom/CubeConv"], targets=["bad.py:Bad:how=zeros"])).failures
    for words in ("output 'output' differs in 216 of 216", "worst at [0, ", "rtol=0.0001", "model.bin"):
        assert words in failure[1]
    assert failure[1].strip().endswith("converter-tests explain custom/CubeConv --target bad.py:Bad:how=zeros")


def test_fail_fast_stops_what_is_running():
    write("bad.py", MISBEHAVING)
    write("net.py", NET, "class A(Net):\n    how = 'exit'\nclass B(Net):\n    how = 'hang'")
    result = run(suite(models=["net.py:A", "net.py:B"], targets=["bad.py:Bad"]), failfast=True)
    assert (result.testsRun, [one["model"] for one in stored()]) == (1, ["net.py:A"])
    assert json.loads(Path("out/results.json").read_text())["environment"]["unfinished"] == 1


@pytest.mark.parametrize(
    "command",
    [
        "unittest converter_tests -v -k CubeConv",
        "unittest converter_tests.TestModel.test_custom_model_CubeConv_onnx_exporter_torchscript",
        "pytest -p no:cacheprovider --pyargs converter_tests -k CubeConv",
    ],
)
def test_the_real_runners(command):
    assert python("-m", *command.split(), CONVERTER_TESTS_TARGET=QUICK).status == 0
    assert [(result["model"], result["status"]) for result in stored()] == [("custom/CubeConv", "pass")]


def test_the_public_names_exist():
    assert [getattr(converter_tests, name).__name__ for name in converter_tests.__all__ if name != "TestModel"] == [
        name for name in converter_tests.__all__ if name != "TestModel"
    ]


def test_check_takes_a_live_module_and_leaves_it_and_its_input_unchanged():
    class Local(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x.mul_(2))

    model, x = Local(torch.nn.Conv2d(3, 2, 1), torch.nn.BatchNorm2d(2)).train(), torch.randn(1, 3, 4, 5)
    before = copy.deepcopy((model.state_dict(), x))
    result = assert_converts(model, (x,), target=QUICK)
    assert (result.status, result.target, result.outputs[0].shape) == ("pass", QUICK, (1, 2, 4, 5))
    assert model.training
    torch.testing.assert_close((model.state_dict(), x), before, rtol=0, atol=0)


def test_check_returns_a_failure_and_raises_on_a_wrong_call():
    write("bad.py", MISBEHAVING)
    model, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
    assert Path(check(model, x, target="bad.py:Bad:how=zeros").artifact).is_file()
    with pytest.raises(AssertionError, match="all zeros"):
        assert_converts(model, {"input": x}, target="bad.py:Bad:how=zeros")
    with pytest.raises(ValueError, match="unknown target"):
        check(model, x, target="nope")


def test_a_script_without_a_main_guard_runs_once():
    write("script.py", NET, f"from converter_tests import check\nprint('ran', check(Net(), target={QUICK!r}).status)")
    assert python("script.py").text == "ran pass\n"
