"""PyTorch's side of a zoo model is computed once, and never trusted where it may be stale."""

import os
import shutil
from pathlib import Path

import pytest
from conftest import QUICK

from converter_tests.worker import remembering

FOLDER = Path("out/.pytorch-side")
OTHER = f"{QUICK},opset=17"
SAME = ("status", "outputs", "probes", "visibility", "findings")


@pytest.fixture
def run(cli):
    def call(*flags, model="squeezenet1_1(num_classes=4)", target=OTHER):
        result = cli("run", model, "--input-shape", "1x3x40x40", "--target", target, *flags).result
        recalled = "an earlier case computed" in Path(result["log"]).read_text()
        shutil.rmtree(Path(result["log"]).parent)  # so that no pass is resumed
        return recalled, {key: result[key] for key in SAME}

    return call


def test_another_target_takes_it_and_gets_the_same_result(run):
    assert not run(target=QUICK)[0]
    recalled, result = run()
    assert recalled and result["status"] == "pass"
    assert run("--force") == (False, result)


def test_whatever_can_change_it_has_it_computed_again(run, monkeypatch):
    run()
    assert not run(model="squeezenet1_1(num_classes=5)")[0]
    assert not run("--no-probes")[0]
    assert not run("--atol", "1")[0]
    assert not run(target=f"{OTHER},dynamic=[x:0]")[0]
    assert run()[0]
    monkeypatch.setenv("IS_CI", "1")
    assert not run()[0]
    monkeypatch.delenv("IS_CI")
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert not run()[0]


def test_a_damaged_entry_is_replaced(run):
    _, result = run()
    (entry,) = FOLDER.iterdir()
    data = bytearray(entry.read_bytes())
    data[len(data) // 2] ^= 1
    entry.write_bytes(data)
    assert run() == (False, result)
    assert run() == (True, result)


def test_the_entries_used_longest_ago_go_first_and_other_files_stay(monkeypatch, tmp_path):
    monkeypatch.setattr(remembering, "MAX_BYTES", 25)
    names = [f"{digit * 24}-{digit * 24}.npz" for digit in "012"]
    for age, name in enumerate([*names, "mine.npz"]):
        Path(name).write_bytes(bytes(10))
        os.utime(name, (100 - age, 100 - age))
    remembering._trim(tmp_path)
    assert sorted(os.listdir()) == [*names[:2], "mine.npz"]
