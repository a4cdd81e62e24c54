"""What runs when, and what one case may take over from another."""

from dataclasses import replace
from pathlib import Path

import pytest
from benchmarking import jobs_for
from conftest import MISBEHAVING, NET, QUICK, python, write

from converter_tests.case.converted import convert_once
from converter_tests.core.artifact import Artifact, Port
from converter_tests.core.files import MIB
from converter_tests.run import local
from converter_tests.run.local import SharedExports, largest_first, task_for
from converter_tests.run.pool import Pool, WorkerTask

pytest_plugins = ["running"]

TVM = "tvm:exporter=torchscript"


def borrowers(run):
    return [r["target"] for r in run.results if "that export is used" in Path(r["log"]).read_text()]


def test_onnx_and_tvm_share_one_export_which_is_the_one_that_each_would_make(cli):
    arguments = ("run", "custom/Audio1d", "--keep", "--force", "--jobs", "1", "--target", TVM)
    alone = cli(*arguments).result["sha256"]
    run = cli("run", "--target", QUICK, *arguments[1:], "--target", f"{QUICK},opset=17")
    assert (run.status, borrowers(run)) in ((0, [TVM]), (0, [QUICK]))
    hashes = {result["target"]: result["sha256"] for result in run.results}
    assert hashes[QUICK] == hashes[TVM] == alone != hashes[f"{QUICK},opset=17"]
    assert not Path("out/.exports").exists()


def test_the_precisions_of_one_converter_share_its_float_file(cli, in_process):
    run = cli(
        "run", "custom/FlattenAfterConv", "--jobs", "1", "--target", "litert", "--target", "litert:precision=int8"
    )
    assert (run.status, len(borrowers(run))) == (0, 1)


def test_a_users_model_is_exported_for_each_target(cli):
    write("net.py", NET)
    run = cli("run", "net.py", "--jobs", "1", "--target", QUICK, "--target", f"{QUICK},optimization=off")
    assert (run.status, borrowers(run)) == (0, [])


@pytest.mark.parametrize("other", ["onnx:dynamic=[0]", "onnx:opset=19", QUICK, "litert"])
def test_another_export_is_not_shared(other):
    jobs = jobs_for(["resnet18"], ["onnx", other], Path("out"))
    assert [job.shared_export for job in SharedExports(jobs, Path("shared")).jobs] == [None, None]


def test_an_export_lasts_from_its_first_user_to_its_last_and_never_from_an_earlier_run():
    jobs = sorted(jobs_for(["resnet18", "alexnet"], ["onnx", "tvm"], Path("out")), key=lambda c: c.case.target.label)
    exports = SharedExports(jobs, Path("shared"))
    first, second, third, _ = exports.jobs
    assert first.shared_export == second.shared_export != third.shared_export
    first.shared_export.mkdir(parents=True)
    with exports:
        assert not first.shared_export.exists()
        first.shared_export.mkdir(parents=True)
        exports.release(first)
        assert first.shared_export.exists()
        exports.release(second)
        assert not first.shared_export.exists()


def test_external_data_is_shared_too_but_not_a_log_or_half_an_export():
    one, two, shared = Path("one"), Path("two"), Path("shared/key")
    one.mkdir(), two.mkdir()
    (one / "log.txt").touch()
    made = Artifact(one / "model.onnx", (Port("x", (1, 2, 3, 4), "nhwc", "args_0"),), in_order=False)

    def convert():
        for name in ("model.onnx", "weights"):
            (one / name).write_text(name)
        return made

    with pytest.raises(ZeroDivisionError):
        convert_once(one, shared, lambda: ((one / "half").touch(), 1 / 0))
    assert convert_once(one, shared, convert) == made
    assert convert_once(two, shared, pytest.fail) == replace(made, path=two / "model.onnx")
    assert {file.name: file.read_text() for file in two.iterdir()} == {"model.onnx": "model.onnx", "weights": "weights"}


def test_a_groups_tasks_take_turns_only_while_there_is_other_work():
    def started_at_once(groups):
        started = []
        with Pool(jobs=2, memory_gib=1000, on_start=lambda task: started.append(task.group)) as pool:
            for group in groups:
                pool.submit(WorkerTask("time:sleep", 60, 120, group=group))
            pool.poll()
        return "".join(started)

    assert (started_at_once("aab"), started_at_once("aa")) == ("ab", "aa")


@pytest.mark.parametrize(
    ("models", "expected"),
    [
        (["resnet18", "vgg11", "alexnet", "vgg13"], ["vgg11 alone", "vgg13 alone", "resnet18", "alexnet"]),
        (["squeezenet1_1", "resnet18"], ["squeezenet1_1", "resnet18"]),
    ],
)
def test_the_cases_that_set_the_peak_start_before_the_runtime_is_imported(models, expected):
    tasks = largest_first([task_for(job, 1) for job in jobs_for(models, ["litert"], Path("out"))], ("tensorflow",))
    assert [task.argument.case.model.attribute + " alone" * bool(task.unwanted) for task in tasks] == expected


def test_a_worker_starts_without_what_its_task_does_not_want():
    program = """
from converter_tests.run.pool import Pool, WorkerTask
with Pool(["colorsys"], jobs=1, reuse=lambda outcome: False) as pool:
    for unwanted in (("colorsys",), ()):
        pool.submit(WorkerTask("builtins:eval", "'colorsys' in __import__('sys').modules", 60, unwanted=unwanted))
    print([outcome.value for outcome in pool])
"""
    assert python("-c", program).text == "[False, True]\n"


def test_each_case_records_its_own_peak_memory_even_in_a_reused_worker(cli):
    run = cli("run", "alexnet", "custom/CubeConv", "--target", QUICK, "--jobs", "1", "--no-probes")
    small, large = (result["peak_memory"] for result in run.results)
    assert large - small > 300 * MIB


@pytest.fixture
def submitted(monkeypatch):
    """The tasks of the cases that have run."""
    tasks = []
    monkeypatch.setattr(local, "task_for", lambda *arguments: tasks.append(task_for(*arguments)) or tasks[-1])
    return tasks


@pytest.mark.parametrize(("model", "known"), [("custom/CubeConv", True), ("net.py", False)])
def test_a_case_reserves_what_it_last_needed_and_only_a_users_model_may_ask_for_more(cli, submitted, model, known):
    write("net.py", NET)
    peak = cli("run", model, "--target", QUICK).result["peak_memory"]
    cli("run", model, "--target", QUICK, "--force")
    first, second = submitted
    assert (first.memory, first.memory_is_known) == (1536 * MIB, False)
    assert (second.memory, second.memory_is_known) == (int(1.15 * peak), known)


def test_a_case_that_stopped_early_says_nothing_about_its_memory(cli, submitted):
    write("bad.py", MISBEHAVING)
    for _ in range(2):
        assert cli("run", "custom/CubeConv", "--target", "bad.py:Bad:how=exit").result["peak_memory"]
    assert [task.memory for task in submitted] == [1536 * MIB] * 2
