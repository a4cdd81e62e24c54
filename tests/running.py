"""Runs a worker's tasks in the test's own process, where imports and PyTorch's caches are already warm.

A module that has ``pytest_plugins = ["running"]`` and uses the fixture `in_process` calls `cli`, `check` and `verify`
as ever. A test in it that crashes, hangs or resumes also takes `in_workers`, and so gets real processes.
"""

import contextlib
import functools
import gc
import importlib
import os
import pickle
import subprocess
import sys
import traceback
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

from converter_tests.case import pipeline
from converter_tests.case.sandbox import Sandbox
from converter_tests.core.errors import describe
from converter_tests.core.result import Status
from converter_tests.explain.reproducers import watcher
from converter_tests.run import session
from converter_tests.run.pool import Outcome, Pool
from converter_tests.verdict import run_checks

_machine = functools.cache(session.machine)


def _sent(value):
    return pickle.loads(pickle.dumps(value))


@contextlib.contextmanager
def _like_a_worker(log):
    threads, threshold = torch.get_num_threads(), gc.get_threshold()
    torch.set_num_threads(1)
    gc.set_threshold(50_000, 20, 20)
    try:
        with (
            open(log or os.devnull, "a") as file,
            contextlib.redirect_stdout(file),
            contextlib.redirect_stderr(file),
            torch.enable_grad(),  # it is restored afterwards, since a reproducer turns it off
            warnings.catch_warnings(record=True),  # a converter's would flood pytest's summary
        ):
            yield
    finally:
        torch.set_num_threads(threads)
        gc.set_threshold(*threshold)


def _run_next_task(pool):
    if not pool._pending:
        return None
    task = pool._pending.popleft()
    pool._on_start(task)
    module, _, name = task.function.partition(":")
    with _like_a_worker(task.log):
        try:
            return Outcome(task, _sent(getattr(importlib.import_module(module), name)(_sent(task.argument))))
        except Exception as error:
            traceback.print_exc()
            return Outcome(task, failure=Status.ERROR, detail=describe(error))


def _forget_modules_in(folder):
    """The next command may bring another file of the same name."""
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(folder)):
            del sys.modules[name]
    importlib.invalidate_caches()


def _rehearse(command, cwd, env):
    with (
        contextlib.chdir(cwd),
        mock.patch.dict(os.environ, env),
        mock.patch.object(sys, "argv", []),
        mock.patch.object(sys, "path", list(sys.path)),
    ):
        watcher.main(Path(command[-1]))
    _forget_modules_in(cwd)
    return subprocess.CompletedProcess(command, 0, "", "")


@pytest.fixture
def in_workers():
    """Turns `in_process` off for one test."""


@pytest.fixture
def in_process(request, monkeypatch, tmp_path):
    """Tasks, and the rehearsals of reproducers, run here and one at a time."""
    if "in_workers" in request.fixturenames:
        return
    run = subprocess.run

    def run_or_rehearse(command, **how):
        return _rehearse(command, how["cwd"], how["env"]) if watcher.__name__ in command else run(command, **how)

    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(subprocess, "run", run_or_rehearse)
    monkeypatch.setattr(session, "machine", _machine)
    monkeypatch.setattr(Sandbox, "call", lambda self, function, arguments, timeout: function(*arguments))
    monkeypatch.setattr(Pool, "poll", _run_next_task)
    monkeypatch.setattr(Pool, "__exit__", lambda *_: _forget_modules_in(tmp_path))


@pytest.fixture
def before_checks(in_process, monkeypatch):
    """A decorator for a function that alters a case's evidence, to fake what no small file or no CPU would show."""

    def install(alter):
        def compare(evidence):
            alter(evidence)
            run_checks(evidence)

        monkeypatch.setattr(pipeline, "run_case", functools.partial(pipeline.run_case, compare=compare))

    return install
