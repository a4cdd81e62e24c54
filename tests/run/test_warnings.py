"""A setting either applies, or gets a warning."""

from pathlib import Path

import pytest
from conftest import MISBEHAVING, NET, python, write

pytestmark = pytest.mark.usefixtures("warm_server")

RUN = ("run", "net.py", "--target", "bad.py:Bad")


@pytest.fixture(autouse=True)
def files(workplace):
    write("net.py", NET)
    write("bad.py", MISBEHAVING)


@pytest.mark.parametrize("pattern", ["net.py", "./net.py", "./net.py:Net", "net.py:*", "{here}/net.py:N*"])
def test_a_section_means_the_file_or_model_that_it_names(cli, pattern):
    Path("setup.cfg").write_text(f"[converter_tests:{pattern.format(here=Path.cwd())}]\nrtol = 0.125")
    run = cli(*RUN)
    assert (run.result["outputs"][0]["rtol"], "warning" in run.text) == (0.125, False)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("[converter_tests:resnet18]\nrtol = 1", "[converter_tests:resnet18] applies to no selected model"),
        ("[converter_tests]\nmin_snr = 30", "--min-snr applies to no selected case: it needs a quantized target"),
        ("[converter_tests]\nmean = 0.5", "--mean applies to no selected case: it needs images"),
    ],
)
def test_a_setting_that_does_nothing_gets_a_warning(cli, config, words):
    Path("setup.cfg").write_text(f"[flake8]\nselect = E\n{config}")
    run = cli(*RUN)
    assert (run.status, words in run.text, run.text.count("warning:")) == (0, True, 1)


def test_a_setting_that_is_written_as_a_suites_attribute_gets_a_warning():
    body = "models, targets, checkpoint = ['net.py'], ['bad.py:Bad'], 'best.pt'"
    head = "import unittest\nfrom converter_tests import TestModelMeta\n"
    Path("mine.py").write_text(f"{head}class TestMine(unittest.TestCase, metaclass=TestModelMeta):\n    {body}")
    done = python("-m", "unittest", "mine")
    assert (done.status, "warning: TestMine.checkpoint does not apply" in done.text) == (0, True)


@pytest.mark.parametrize("runner", ["unittest converter_tests", "pytest -p no:cacheprovider --pyargs converter_tests"])
def test_the_warnings_reach_the_test_runners_too(runner):
    Path("setup.cfg").write_text("[converter_tests]\nmodels = net.py\ntarget = bad.py:Bad\n[converter_tests:vgg*]")
    done = python("-m", *runner.split())
    assert (done.status, "[converter_tests:vgg*] applies to no selected model" in done.text) == (0, True)
