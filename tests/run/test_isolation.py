"""Whatever a converter does to its process costs one case."""

import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from benchmarking import jobs_for
from conftest import MISBEHAVING, NET, QUICK, eventually, stored, write
from torch.multiprocessing.reductions import StorageWeakRef

from converter_tests.case.building import build
from converter_tests.case.converted import Converted
from converter_tests.case.origin import toolchain_for
from converter_tests.case.stages import Stages
from converter_tests.core import resources
from converter_tests.core.files import GIB
from converter_tests.core.result import Stage, not_compared
from converter_tests.run.local import preload_for
from converter_tests.run.pool import Pool, WorkerTask
from converter_tests.run.server import Server


@pytest.fixture(autouse=True)
def files(workplace):
    write("net.py", NET)
    write("bad.py", MISBEHAVING)


def hung_pids():
    return [int(pid) for file in Path("out").rglob("pids") for pid in file.read_text().split()]


def gone(pids):
    return not any(psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE for pid in pids)


def test_each_way_to_die_is_that_cases_result(cli):
    expected = {
        "segfault": ("crash", "convert", "SIGSEGV"),
        "killed": ("crash", "convert", "memory"),
        "abort_running": ("crash", "run", "SIGABRT"),
        "hard_exit": ("crash", "convert", "status 0"),
        "exit": ("error", "convert", "SystemExit"),
        "unpicklable": ("error", "convert", "cannot be pickled"),
        "zeros": ("mismatch", "compare", "all zeros"),
        "well": ("pass", "compare", ""),
    }
    run = cli("run", "net.py", *(f"--target=bad.py:Bad:how={how}" for how in expected))
    assert (run.status, len(run.results)) == (1, len(expected))
    for result in run.results:
        status, stage, words = expected[result["target"].partition("=")[2]]
        assert (result["status"], result["stage"]) == (status, stage)
        assert words in result["message"]


def test_chatter_goes_to_the_log(cli):
    run = cli("run", "net.py", "--target", "bad.py:Bad")
    assert "chatter" not in run.text
    assert {"chatter from Python", "chatter from C"} <= set(Path(run.result["log"]).read_text().splitlines())


def test_a_hang_is_a_timeout_and_its_subprocess_dies_too(cli):
    run = cli("run", "net.py", "--target", "bad.py:Bad:how=hang", "--timeout", "2")
    assert (run.result["status"], run.result["stage"]) == ("timeout", "convert")
    assert eventually(lambda: gone(hung_pids()[:2]))


def test_a_search_adds_its_own_time_limit_to_the_cases():
    work = "import time; from converter_tests.case import process; process.extend_time_limit(0.75); time.sleep(60)"
    with Pool(jobs=1) as pool:
        pool.submit(WorkerTask("builtins:exec", work, timeout=0.5))
        (outcome,) = pool
    assert "within 1.25 s" in outcome.detail


@pytest.mark.parametrize(
    ("front_end", "stop"),
    [
        (["converter_tests", "run"], signal.SIGTERM),
        (["converter_tests", "run"], signal.SIGKILL),
        (["unittest", "converter_tests", "-f"], signal.SIGINT),
    ],
)
def test_a_stopped_run_leaves_no_process_and_keeps_its_results(request, front_end, stop):
    if stop != signal.SIGKILL:  # which leaves it to the fork server to end, so that one is the command's own
        request.getfixturevalue("warm_server")
    write("net.py", NET, "class Stuck(Net):\n    how = 'hang'")
    settings = {"CONVERTER_TESTS_MODELS": "net.py", "CONVERTER_TESTS_TARGET": "bad.py:Bad", "CONVERTER_TESTS_JOBS": "1"}
    process = subprocess.Popen(
        [sys.executable, "-m", *front_end],
        env={**os.environ, **settings},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
    )
    assert eventually(hung_pids)
    process.send_signal(stop)
    assert process.wait(60) != 0
    assert eventually(lambda: gone(hung_pids()))
    assert [(result["model"], result["status"]) for result in stored()] == [("net.py:Net", "pass")]


def overlap(tasks, memory):
    """The most tasks that ran at once."""
    counts = []
    with Pool(jobs=3, memory_gib=memory, on_tick=lambda running: counts.append(len(running))) as pool:
        for task in tasks:
            pool.submit(task)
        assert [outcome.failure for outcome in pool] == [None] * len(tasks)
    return max(counts)


def test_tasks_run_together_only_while_their_memory_fits():
    tasks = [WorkerTask("time:sleep", 0.1, 60, memory=4 * GIB)] * 3
    assert [overlap(tasks, memory) for memory in (1, 9, 12)] == [1, 2, 3]


def test_tasks_that_all_ask_for_too_much_take_turns():
    work = "from converter_tests.case.process import reserve; reserve(100 << 30); import time; " + (
        "print('begin', flush=True); time.sleep(0.2); print('end')"
    )
    assert overlap([WorkerTask("builtins:exec", work, 60, Path("log").absolute())] * 3, 8) == 3
    assert Path("log").read_text().split() == ["begin", "end"] * 3


@pytest.mark.parametrize(("known", "waits"), [(True, False), (False, True)])
def test_a_measured_need_counts_for_more_than_the_workers_estimate(known, waits):
    asking = "from converter_tests.case.process import reserve; reserve(100 << 30)"
    with Pool(jobs=2, memory_gib=8) as pool:
        pool.submit(WorkerTask("time:sleep", 60, 1 if waits else 60))
        pool.submit(WorkerTask("builtins:exec", asking, 60, memory_is_known=known))
        assert (next(iter(pool)).task.function == "time:sleep") == waits


def test_a_case_that_ends_before_its_comparison_is_no_pass():
    (job,) = jobs_for(["custom/CubeConv"], ["onnx"], Path("out"))
    stage = Stages(not_compared(*job.case.key))
    for step in Stage:
        with stage(step):
            pass
    assert (stage.result.failed, stage.result.message) == (True, "the case ended before anything was compared")


def test_a_worker_killed_while_idle_is_replaced():
    with Pool(jobs=1) as pool:
        pool.submit(WorkerTask("builtins:eval", "__import__('os').getpid()", 60))
        pid = next(iter(pool)).value
        os.kill(pid, signal.SIGKILL)
        assert eventually(lambda: gone([pid]))
        pool.submit(WorkerTask("builtins:abs", -1, 60))
        assert next(iter(pool)).value == 1


def test_container_limits_count(monkeypatch):
    group = Path("cgroup/jobs/mine")
    group.mkdir(parents=True)
    Path("membership").write_text("0::/jobs/mine\n")
    (group / "cpu.max").write_text("50000 100000")
    (group / "memory.max").write_text("max")
    (group.parent / "memory.max").write_text("1000")
    (group.parent / "memory.stat").write_text("anon 300\nfile 600")
    monkeypatch.setattr(resources, "CGROUP", Path("cgroup"))
    monkeypatch.setattr(resources, "MEMBERSHIP", Path("membership"))
    assert (resources.cores(), resources.total_memory(), resources.free_memory()) == (1, 1000, 700)


def test_under_is_ci_each_case_has_a_fresh_process_and_nothing_resumes(cli, monkeypatch):
    forks = []
    fork = Server.fork
    monkeypatch.setattr(Server, "fork", lambda *arguments: forks.append(1) or fork(*arguments))
    cli("list", "custom/*")

    def workers():
        forks.clear()
        run = cli("run", "custom/Re*Pad", "--target", QUICK, "--jobs", "1")
        assert [result["cached"] for result in run.results] == [False, False]
        return len(forks)

    assert workers() == 1
    monkeypatch.setenv("IS_CI", "1")
    assert workers() == 2


@pytest.mark.parametrize(
    "mischief", ["torch.set_default_dtype(torch.float64)", "sys.stderr.close()", "nn.ReLU.__init__ = None"]
)
def test_one_model_cannot_spoil_the_next(cli, mischief):
    first = f"class First(Net):\n    def __init__(self):\n        super().__init__()\n        {mischief}"
    second = (
        "class Second(Net):\n    def __init__(self):\n        super().__init__()\n        sys.stderr.write('hello')"
    )
    write("net.py", NET, "import sys", first, second)
    run = cli("run", "net.py:First", "net.py:Second", "--target", "bad.py:Bad", "--jobs", "1")
    assert (run.results[1]["model"], run.results[1]["status"]) == ("net.py:Second", "pass")


def test_a_forked_childs_reply_is_not_taken_for_a_cases(cli):
    source = """
        import os, time
        class Forks(Net):
            def __init__(self):
                super().__init__()
                if os.fork():
                    os.wait()
                    raise RuntimeError("the parent fails")
    """
    write("net.py", NET, source)
    result = cli("run", "net.py:Forks", "--target", "bad.py:Bad", "--timeout", "60").result
    assert (result["status"], "the parent fails" in result["message"]) == ("error", True)


def test_a_log_is_capped_and_keeps_both_ends(cli):
    source = """
        class Loud(Net):
            def __init__(self):
                print("first words")
                for _ in range(20):
                    print("x" * 1_000_000)
                print("last words")
                raise RuntimeError("no")
    """
    write("net.py", NET, source)
    log = Path(cli("run", "net.py:Loud", "--target", QUICK).result["log"]).read_text()
    assert len(log) <= 8 << 20
    assert log.index("first words") < log.index("left out") < log.index("last words")


def test_list_obeys_the_timeout(cli):
    write("slow.py", "import time; time.sleep(200)")
    run = cli("list", "slow.py", "--timeout", "0.5")
    assert (run.status, "0.5 s" in run.text) == (1, True)


def weights_alive(job):
    """Return whether they are, before the conversion and after it."""
    job.folder.mkdir(parents=True)
    origin = Converted(job, toolchain_for(job.case))
    subject = build(job.case, origin)
    weights = StorageWeakRef(subject.model.get().model.head.weight.untyped_storage())
    before = not weights.expired()
    artifact = origin.supply(subject, Stages(not_compared(*job.case.key)))
    assert artifact.path.is_file()
    return before, not weights.expired()


@pytest.mark.parametrize("target", ["litert", "onnx"])
def test_where_memory_is_short_the_model_is_freed_before_the_runtime_loads(target):
    jobs = jobs_for(["custom/FlattenAfterConv"], [target], Path("out").absolute())
    with Pool(preload_for(jobs), jobs=1) as pool:  # the fork server has the converters already
        pool.submit(WorkerTask(f"{__name__}:weights_alive", replace(jobs[0], low_memory=True), 300))
        (outcome,) = pool
    assert (outcome.value, outcome.detail) == ((True, False), "")


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_small_model_is_built_again_only_if_the_converter_has_changed_it(is_changed):
    (job,) = jobs_for(["custom/FlattenAfterConv"], [QUICK], Path("out").absolute())
    job.folder.mkdir(parents=True)
    origin = Converted(job, toolchain_for(job.case))
    subject = build(job.case, origin)
    converted = subject.model.get()
    origin.supply(subject, Stages(not_compared(*job.case.key)))
    if is_changed:
        converted.model.head.weight.data.neg_()
    assert (subject.model.get() is not converted, subject.is_answered_by(subject.model.get())) == (is_changed, True)
