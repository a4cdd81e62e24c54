"""A setting that is nearly ours is an error. One that is another tool's, or another run's, is not."""

from pathlib import Path

import pytest
from conftest import NET, write

from converter_tests.core.errors import UsageError
from converter_tests.run.catalogue import Catalogue
from converter_tests.run.selection import select_models
from converter_tests.run.settings import load_settings


@pytest.mark.parametrize(
    "title",
    [
        *("converter_test", "Converter-Test:net.py", "convertertests", "converter tests", "conveter_tests"),
        *("tool:converter_tests", "tool.converter-tests", "converter_tests.net.py", "converter_tests net.py"),
    ],
)
def test_a_title_that_is_nearly_ours(title):
    Path("setup.cfg").write_text(f"[{title}]\nrtol = 1")
    with pytest.raises(UsageError):
        load_settings()


def test_our_title_in_any_case_and_those_of_other_tools():
    others = "[mypy-converter_tests.*]\nignore_errors = true\n[tool:pytest]\ntimeout = 5\n[converter]\ntarget = x"
    Path("setup.cfg").write_text(f"[Converter-Tests]\ntimeout = 7\n{others}")
    assert load_settings().timeout == 7


@pytest.mark.parametrize(
    "name", ["CONVERTER_TEST_JOBS", "converter_tests_jobs", "CONVERTERTESTS_JOBS", "CONVERTER_TESTS_JOB"]
)
def test_a_variable_that_is_nearly_ours(monkeypatch, name):
    for other in ("CONVERTER_TESTS", "CONVERTER_JOBS", "MY_CONVERTER_TESTS_TOKEN"):
        monkeypatch.setenv(other, "3")
    assert load_settings().jobs is None
    monkeypatch.setenv(name, "3")
    with pytest.raises(UsageError):
        load_settings()


@pytest.fixture
def select():
    write("net.py", NET, "class Net2(Net): pass")
    write("nets.py", "raise SystemExit")

    def selected(pattern, model):
        Path("setup.cfg").write_text(f"[converter_tests:{pattern}]\nrtol = 1")
        settings = load_settings()
        return [one.name for one in select_models(settings, Catalogue(settings), [model])]

    return selected


@pytest.mark.parametrize("pattern", ["nett.py", "Net.py:Net", "net.py:Nett", "net.py:net"])
def test_a_section_that_names_no_model(select, pattern):
    with pytest.raises(UsageError, match=r"setup\.cfg"):
        select(pattern, "net.py:Net")


@pytest.mark.parametrize("pattern", ["net.py:Net2", "Net2", "nets.py:Net", "Detector", "resnet*", "hf/org/net"])
def test_a_section_for_a_model_of_another_run(select, pattern):
    assert select(pattern, "net.py:Net") == ["net.py:Net"]


def test_a_section_for_a_catalogue(select):
    assert select("resnet34", "resnet18") == ["torchvision/resnet18"]
    with pytest.raises(UsageError, match=r"setup\.cfg"):
        select("torchvision/resnet81", "resnet18")


@pytest.mark.parametrize("between", [", ", ",", " ", ",\n  ", " , "])
def test_targets_are_separated_as_models_are(between):
    targets = ("onnx:opset=18,precision=int8", "litert:keep_float=[a,b]", "mine.py:Mine:how=well", "tvm")
    Path("setup.cfg").write_text(f"[converter_tests]\ntarget = {between.join(targets)}")
    assert load_settings().target == targets
