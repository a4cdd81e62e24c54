"""Pictures of the user's inputs reach report.html, and no file that is meant for uploading."""

import base64
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import MISBEHAVING, NET, QUICK, stored, write
from PIL import Image

from converter_tests.core import store
from converter_tests.core.result import OutputResult, Result, Stage, Status
from converter_tests.core.task import Side, TaskKind, TaskResult, WorstInput
from converter_tests.reports.pictures import picture_of

JPEG = base64.b64encode(b"\xff\xd8\xff\xe0\0\x10JFIF\0\1").decode()


def with_pictures(folder="out"):
    return [path.name for path in Path(folder).rglob("*") if path.is_file() and JPEG[:8].encode() in path.read_bytes()]


def test_a_run_and_its_resumed_pass(cli):
    write("net.py", NET.replace("6, 8", "32, 32"))
    namespace = {"nn": torch.nn}
    exec(NET, namespace)
    torch.save(namespace["Net"]().state_dict(), "best.pt")
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 255, (5, 32, 32, 3), np.uint8)):
        Path(f"val/{number}").mkdir(parents=True)
        Image.fromarray(pixels).save(f"val/{number}/a.png")
    flags = ("--checkpoint", "best.pt", "--input", "val", "--labels", "folder", "--no-probes", "--keep")
    for is_resumed in (False, True):
        result = cli("run", "net.py", "--target", QUICK, *flags).result
        assert (result["cached"], with_pictures()) == (is_resumed, ["report.html"])
        file = Path(result["tasks"][0]["worst"][0]["pytorch"]["picture_file"])
        assert (file.is_relative_to(Path(result["log"]).parent), Image.open(file).format) == (True, "JPEG")
    assert not [*Path("out").glob("set-aside"), *Path("out/kept").rglob("*.jpg")]


@pytest.mark.parametrize(
    ("command", "is_shown"),
    [
        ("report old.json --out out", True),
        ("report old.json old.json --out out", True),
        ("explain net.py --target bad.py:Bad --repeats 1", True),
        ("run net.py --target bad.py:Bad", False),
    ],
)
def test_stored_pictures_still_show_and_are_not_carried_on(cli, command, is_shown):
    write("net.py", NET)
    write("bad.py", MISBEHAVING)
    worst = WorstInput("on a.png", Side("cat", JPEG), Side("dog", JPEG))
    task = TaskResult("logits", TaskKind.CLASSES, "top-1", 1.0, 0.5, 2, worst=(worst,))
    result = Result("a", "onnx", Status.MISMATCH, Stage.COMPARE, outputs=(OutputResult("logits"),), tasks=(task,))
    Path("out").mkdir()
    for name in ("old.json", "out/results.json"):
        Path(name).write_text(store.dumps(store.Report({}, (result,))).replace(', "picture_file": ""', ""))
    cli(*command.split())
    assert with_pictures() == ["report.html"] * is_shown
    results = stored() if is_shown else json.loads(Path("out/results.previous.json").read_text())["results"]
    assert picture_of(Side(**results[0]["tasks"][0]["worst"][0]["converted"])) == JPEG


def test_results_cannot_put_another_file_into_the_report():
    Path("private.jpg").write_bytes(base64.b64decode(JPEG))
    assert picture_of(Side(picture_file="private.jpg")) == ""
