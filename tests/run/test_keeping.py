"""Only our own files are deleted or overwritten, and none that the user has asked to keep."""

import errno
import shutil
from pathlib import Path

import pytest
from conftest import MISBEHAVING, NET, ONE_OPERATOR, QUICK, write

from converter_tests.core.case import Case, Job, ModelRef, TargetSpec
from converter_tests.core.errors import UsageError
from converter_tests.core.result import Culprit, Repair, Result, Status
from converter_tests.run.keeping import keep, with_lasting_answer
from converter_tests.run.ledger import claim
from converter_tests.sources import FILE

pytest_plugins = ["running"]

PASSING = ("run", "net.py", "--target", "bad.py:Bad")
FAILING = ("run", "net.py", "--target", "bad.py:Bad:how=zeros")
NAMES = ["results.csv", "summary.md", "report.html", "junit.xml", "results.json", "results.previous.json"]


@pytest.fixture(autouse=True)
def files(workplace):
    write("net.py", NET)
    write("bad.py", MISBEHAVING)


def copies_of(text):
    return [path for path in Path().rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def given_back(cli, command, times):
    """Fail so many times, each with all the earlier failing inputs, which must stay. Return the last result."""
    given = {}
    for _ in range(times):
        result = cli(*command, *(f"--input={path}" for path in given)).result
        assert result["status"] == "mismatch"
        assert {path: path.read_bytes() for path in given} == given
        path = Path(result["failing_input"]["file"])
        assert path not in given
        given[path] = path.read_bytes()
    return result


def test_the_failing_input_can_be_given_back_again_and_again(cli):
    assert Path(given_back(cli, FAILING, 3)["failing_input"]["file"]).is_file()


@pytest.mark.parametrize("folder", ["out", "."])
def test_a_users_own_files_with_the_reports_names_are_set_aside(cli, folder):
    Path(folder).mkdir(exist_ok=True)
    for name in NAMES:
        Path(folder, name).write_text(f"my own {name}.")
    texts = [cli(*PASSING, "--out", folder).text for _ in range(3)]
    assert [len(copies_of(f"my own {name}.")) for name in NAMES] == [1] * len(NAMES)
    assert [text.count("was moved to") for text in texts] == [len(NAMES), 0, 0]


def test_report_sets_aside_what_lies_beside_its_file_and_what_was_edited(cli):
    cli(*PASSING)
    with Path("out/results.csv").open("a") as file:
        file.write("my own column")
    Path("mine").mkdir()
    Path("mine/summary.md").write_text("my own summary")
    Path("mine/results.json").write_bytes(Path("out/results.json").read_bytes())
    assert [cli("report", place).status for place in ("out", "mine/results.json", "mine")] == [0, 0, 0]
    assert sorted(path.name for path in Path().rglob("set-aside/*/*")) == ["results.csv", "summary.md"]


def test_a_cases_folder_loses_our_files_and_none_of_the_users(cli):
    result = cli(*FAILING).result
    cli(*FAILING)
    assert not Path("out/set-aside").exists()
    Path(result["artifact"]).write_text("my own repair")
    Path(result["artifact"]).with_name("notes.txt").write_text("my own notes")
    cli(*FAILING)
    assert sorted(path.name for path in copies_of("my own")) == ["model.bin", "notes.txt"]
    assert not list(Path("out/set-aside").rglob("*.npz"))


@pytest.mark.parametrize("command", [PASSING, FAILING])
def test_a_log_with_the_users_notes_is_set_aside(cli, command):
    Path(cli(*command).result["log"]).write_text("my own notes")
    texts = [cli(*command).text for _ in range(2)]
    assert len(copies_of("my own notes")) == 1
    assert [text.count("was moved to") for text in texts] == [1, 0]


@pytest.mark.parametrize("flag", ["--save-data", "--keep"])
def test_what_was_asked_for_outlasts_later_runs(cli, flag):
    command = ("run", "net.py", "--target", QUICK)
    folder = Path(cli(*command, flag).result["artifact"]).parent
    files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    for flags in ([], ["--force"], ["--input-shape", "2x3x6x8", flag]):
        assert cli(*command, *flags).status == 0
    assert {path: path.read_bytes() for path in files} == files != {}
    if flag == "--save-data":
        assert cli("onnx-data", folder).status == 0


def test_a_kept_file_that_the_user_has_changed_is_not_overwritten(cli):
    command = ("run", "custom/CubeConv", "--target", QUICK, "--keep")
    first = Path(cli(*command).result["artifact"])
    original = first.read_bytes()
    first.write_text("with my metadata")
    second = Path(cli(*command).result["artifact"])
    assert (first.read_text(), second.read_bytes()) == ("with my metadata", original)


def test_the_failing_input_and_the_reproducer_of_explain_outlast_later_commands(cli, in_process):
    write("net.py", ONE_OPERATOR)
    folder = Path(given_back(cli, ("explain", *FAILING[1:], "--repeats=1"), 2)["culprit"]["reproducer"])
    files = {path: path.read_bytes() for path in folder.iterdir()}
    cli(*FAILING)
    assert {path: path.read_bytes() for path in files} == files
    assert (folder / "reproduce.py" in files, Path("out/set-aside").exists()) == (True, False)


@pytest.mark.parametrize("passes", [True, False])
def test_a_repaired_file_is_kept(passes):
    file = str(write("case/fixed/model.onnx"))
    repair = Repair({}, passes, "", file, "", "", 2, (), (), is_complete=True)
    result = Result(
        "a", "onnx", Status.MISMATCH, culprit=Culprit("", fixed_file=file if passes else None, repair=repair)
    )
    job = Job(Case(ModelRef("a", FILE), TargetSpec("onnx")), Path("case"))
    culprit = with_lasting_answer(job, result, Path("out")).culprit
    assert sorted(map(str, Path("out/kept").glob("*/*"))) == [culprit.repair.file]
    assert culprit.fixed_file == (culprit.repair.file if passes else None)


def test_a_full_disk_leaves_nothing_in_kept(monkeypatch):
    Path("case").mkdir()
    for name in ("model.onnx", "model.onnx.data"):
        Path("case", name).write_text(name)

    def fill_up(source, destination):
        Path(destination).write_text("half")
        if source.suffix == ".data":
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", fill_up)
        with pytest.raises(UsageError):
            keep(Path("case"), "net", Path("out"))
    assert not list(Path("out/kept").iterdir())
    kept = keep(Path("case"), "net", Path("out"))
    assert sorted(path.read_text() for path in kept.iterdir()) == ["model.onnx", "model.onnx.data"]


@pytest.mark.parametrize("arguments", [["green", "--out", "out"], ["out"], ["green", "out", "--out", "out"]])
def test_report_does_not_write_to_a_folder_that_is_in_use(cli, arguments):
    cli(*PASSING)
    shutil.copytree("out", "green")
    before = {path: path.stat().st_mtime_ns for path in Path("out").glob("[!.]*")}
    with claim(Path("out")):
        assert cli("report", *arguments).status == 2
    assert {path: path.stat().st_mtime_ns for path in Path("out").glob("[!.]*")} == before
    assert cli("report", *arguments).status == 0
