"""An installed copy works outside the checkout."""

import configparser
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
from conftest import ROOT, python, stored
from packaging.requirements import Requirement


def requirements():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    lines = "\n".join([config["options"]["install_requires"], *config["options.extras_require"].values()])
    return {one.name: one for one in map(Requirement, filter(None, lines.splitlines()))}


@pytest.mark.parametrize("release", ["torch 2.9", "onnxscript 0.5", "typer 0.15", "timm 1.0.15", "pillow 11.2"])
def test_releases_that_cannot_work_are_ruled_out(release):
    name, version = release.split()
    assert version not in requirements()[name].specifier


@pytest.mark.parametrize(("machine", "wanted"), [("x86_64", True), ("aarch64", False)])
def test_litert_torch_is_required_only_where_it_has_a_build(machine, wanted):
    marker = requirements()["litert-torch"].marker
    assert marker.evaluate({"platform_system": "Linux", "platform_machine": machine}) == wanted


def test_the_wheel_runs_the_suite_from_an_empty_folder(monkeypatch, tmp_path):
    listed = subprocess.run(
        ["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, capture_output=True, text=True, check=True
    )
    for name in listed.stdout.splitlines():
        Path("source", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, Path("source", name), follow_symlinks=False)
    assert python("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "./source").status == 0
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        wheel.extractall("site")
    assert sorted(path.name.partition("-")[0] for path in Path("site").iterdir()) == ["converter_tests"] * 2
    assert Path("site/converter_tests/blacklist.yaml").read_text() == (ROOT / "blacklist.yaml").read_text()
    assert len(list(Path("site").rglob("*.jinja"))) == len(list((ROOT / "converter_tests").rglob("*.jinja")))

    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    environ = {"PYTHONPATH": str(tmp_path / "site"), "CONVERTER_TESTS_TARGET": "litert:runtime=litert"}
    assert str(tmp_path) in python("-c", "import converter_tests; print(converter_tests.__file__)", **environ).text
    assert python("-m", "unittest", "converter_tests", "-k", "CubeConv", "-k", "PaddedDeconv", **environ).status == 0
    assert [result["status"] for result in stored()] == ["pass", "skipped"]
