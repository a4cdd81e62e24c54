import functools
import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from converter_tests import targets
from converter_tests.cli import main
from converter_tests.core import environment
from converter_tests.run import pool, server
from converter_tests.targets import onnx2tf_program

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "scripts" / folder) for folder in ("benchmarks", "families")]
settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import ONNX Runtime themselves
pytest.register_assert_rewrite("running")  # it is both imported and a plugin
gc.set_threshold(50_000, 20, 20)  # as in a worker

# The quickest real converter, for tests that are about something else.
QUICK = "onnx:exporter=torchscript"

NET = """
class Net(nn.Module):
    custom_input_shape = (1, 3, 6, 8)

    def __init__(self, width=4):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.ReLU())
        self.head = nn.Linear(width, 5)

    def forward(self, x):
        return self.head(self.body(x).mean((2, 3)))
"""

# For `explain`, where the search is not the point.
ONE_OPERATOR = """
class Net(nn.Module):
    custom_input_shape = (2, 3)

    def forward(self, x):
        return x.sin()
"""

# A "converter" that fails as it is told to.
MISBEHAVING = """
import ctypes, os, subprocess, sys, time
from converter_tests import Target

class Bad(Target):
    def __init__(self, how="well"):
        self.how = how

    def convert(self, model, inputs, folder):
        print("chatter from Python")
        os.write(2, b"chatter from C\\n")
        self.model = model
        how = getattr(model.model, "how", self.how)
        if how == "segfault":
            ctypes.string_at(0)
        if how == "killed":
            os.kill(os.getpid(), 9)
        if how == "exit":
            sys.exit(0)
        if how == "hard_exit":
            os._exit(0)
        if how == "unpicklable":
            raise type("Local", (Exception,), {"__reduce__": None})("cannot be pickled")
        if how == "full":
            with open("/dev/full", "w") as file:
                file.write("x")
        if how == "hang":
            child = subprocess.Popen(["sleep", "600"])
            (folder / "pids").write_text(f"{os.getpid()} {child.pid} {os.getppid()}")
            child.wait()
        (folder / "model.bin").write_text(str(os.getpid()))
        return folder / "model.bin"

    def load(self, path):
        def run(*arrays):
            if self.how == "abort_running":
                os.abort()
            outputs = [y.detach().numpy() for y in self.model(*map(torch.from_numpy, arrays))]
            return [y * 0 for y in outputs] if self.how == "zeros" else outputs

        return run
"""


def pytest_collection_finish():
    gc.freeze()  # the modules stay, and a collection would go through them all again


def pytest_sessionfinish():
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def without_fixed_costs():
    """Hundreds of commands look at the installed packages, which do not change meanwhile."""
    stamp, versions, fork = environment.stamp, environment.versions, server.Server.fork
    installed = functools.cache(stamp)
    versions_on = functools.cache(lambda packages, search_path: versions(packages))

    def quick_stamp(paths):
        is_installed = all(str(path).startswith(sys.prefix) for path in paths)
        return installed(tuple(paths)) if is_installed else stamp(paths)

    def quick_fork(self, preload, *arguments):
        converts = "converter_tests.case.pipeline" in preload
        return fork(self, [*preload, "shortcuts"] if converts else preload, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(environment, "stamp", quick_stamp)
        patch.setattr(environment, "versions", lambda packages: dict(versions_on(tuple(packages), tuple(sys.path))))
        patch.setattr(onnx2tf_program, "versions", functools.cache(onnx2tf_program.versions))
        patch.setattr(server.Server, "fork", quick_fork)
        yield


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """Every test starts in an empty folder, with no setting from outside."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith("CONVERTER_TESTS_") or name in ("CI", "IS_CI", "PYTEST_XDIST_WORKER"):
            monkeypatch.delenv(name)


def write(name, *sources):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    header = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
    path.write_text(header + "\n".join(map(textwrap.dedent, sources)))
    return path


def eventually(condition):
    for _ in range(6000):
        if condition():
            return True
        time.sleep(0.02)
    return False


def stored(folder="out"):
    return json.loads(Path(folder, "results.json").read_text())["results"]


def codes(result):
    """Return the codes of a result's findings. It may be an object, or as results.json holds it."""
    if isinstance(result, dict):
        return [finding["code"] for finding in result["findings"]]
    return [finding.code for finding in result.findings]


def finding(result, code):
    """Return the first finding with this code: its subject and its data, in one dict."""
    assert code in codes(result)
    found = result["findings"] if isinstance(result, dict) else list(map(vars, result.findings))
    return next({"subject": one["subject"], **one["data"]} for one in found if one["code"] == code)


def samples_of(expected, probes=0):
    """Return a sample for each of these lists of outputs. The last few may be probes."""
    from converter_tests.core.sample import Sample, SampleKind

    kinds = [SampleKind.GIVEN] * (len(expected) - probes) + [SampleKind.PROBE] * probes
    return [Sample(str(n), kind, f"on input {n + 1}", expected=expected[n]) for n, kind in enumerate(kinds)]


def class_labels(source, files, count, classes=None):
    """Return each file's classes, and the findings."""
    import numpy as np

    from converter_tests.core.task import Chosen, TaskKind
    from converter_tests.inputs.labels import of_classes
    from converter_tests.inputs.labels.classes import class_names
    from converter_tests.inputs.labels.request import LabelRequest
    from converter_tests.model.evaluation import Task

    task = Task(TaskKind.CLASSES, (0,), "output", Chosen.INFERRED)
    labels, findings = of_classes.read(LabelRequest(source, files, task, np.zeros(count), class_names(classes, count)))
    return list(map(labels.truth, range(len(files)))), findings


def status_of(judgement):
    """Return the status that a case would have if this were all that its checks found."""
    from converter_tests.core.status import verdict
    from converter_tests.verdict.blindness import blindness

    return verdict([*judgement.findings, *blindness(judgement.outputs)])


@dataclass
class Run:
    status: int
    text: str

    @property
    def results(self):
        return stored()

    @property
    def result(self):
        (result,) = self.results
        return result

    @property
    def codes(self):
        return codes(self.result)


@pytest.fixture
def cli(monkeypatch, capfd):
    """The command line, in this process, so that all tests share one fork server and its imports."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["converter-tests", *map(str, arguments)])
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        text = "".join(capfd.readouterr())
        print(text)
        assert "Traceback" not in text
        return Run(stop.value.code, text)

    return call


FIXED = NET + "\ndef fixed():\n    torch.manual_seed(5)\n    return Net()\nready = Net()"


@pytest.fixture
def converted(cli):
    """Converts a model and returns a copy of its file. `net.py:fixed` has the same weights in every build."""
    write("net.py", FIXED)

    def convert(model, target, *flags):
        artifact = Path(cli("run", model, "--target", target, "--keep", *flags).result["artifact"])
        return Path(shutil.copy(artifact, f"file{artifact.suffix}"))

    return convert


def python(*arguments, **environ):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **environ},
        capture_output=True,
        text=True,
        timeout=600,
    )
    print(done.stdout, done.stderr)
    return Run(done.returncode, done.stdout + done.stderr)


def preload(*modules):
    """Import modules in the shared fork server, so that its workers need not. They stay there for all later tests."""
    with pool.Pool(modules, jobs=1) as workers:
        workers.submit(pool.WorkerTask("builtins:abs", 0, 60))
        assert next(iter(workers)).failure is None


@pytest.fixture(scope="session")
def warm_address(tmp_path_factory):
    address = tmp_path_factory.mktemp("warm") / "socket"
    modules = ["converter_tests.case.pipeline", *targets.flow_of(targets.resolve(QUICK)).preload]
    with pool.Pool(modules, jobs=1) as workers:
        workers.threads = 1
        workers.submit(pool.WorkerTask("warm_server:serve", str(address), 600))
        assert eventually(lambda: workers.poll() or address.exists())
        yield address


@pytest.fixture
def warm_server(warm_address, monkeypatch):
    """A command in a new process gets a copy of this process's fork server, which saves it seconds of imports.

    The command and its workers are real. It does not suit a test of what a fork server imports, or of its variables.
    """
    monkeypatch.setenv("WARM_SERVER", str(warm_address))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/warm_server"), prepend=os.pathsep)
    # pytest would load the plugins of unrelated packages, and compile those packages again for their assertions.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "--assert=plain -p converter_tests")


@pytest.fixture(scope="session")
def photos():
    """scikit-image's sample photographs."""
    return Path(pytest.importorskip("skimage.data").__file__).parent


@pytest.fixture
def browser():
    binary, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = binary
    quiet = "headless disable-gpu disable-quic no-first-run disable-sync"
    quiet += " disable-background-networking disable-component-update"
    for flag in quiet.split() + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened
