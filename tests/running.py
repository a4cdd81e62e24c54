"""Runs a worker's tasks in the test's own process, where imports and PyTorch's caches are already warm.

A module that has ``pytest_plugins = ["running"]`` and uses the fixture `in_process` calls `cli`, `check` and `verify`
as ever. A test in it that crashes, hangs or resumes also takes `in_workers`, and so gets real processes.
`run` and `verify` here take a case through its stages with no command around it, and so write no reports.
"""

import contextlib
import importlib
import json
import os
import pickle
import subprocess
import sys
import traceback
import warnings
from pathlib import Path
from unittest import mock

import pytest
import shortcuts  # noqa: F401
import torch
from conftest import QUICK

from converter_tests import sources, targets, verdict
from converter_tests.case import pipeline
from converter_tests.case.sandbox import Sandbox
from converter_tests.core.case import ModelRef
from converter_tests.core.errors import describe
from converter_tests.core.files import clear
from converter_tests.core.result import Status
from converter_tests.core.store import to_json
from converter_tests.explain.reproducers import watcher
from converter_tests.run import cache, catalogue
from converter_tests.run.pool import Outcome, Pool
from converter_tests.run.selection import describe_file, make_job, verifying_job
from converter_tests.run.settings import load_settings
from converter_tests.sources.user_code import users_modules


def _sent(value):
    return pickle.loads(pickle.dumps(value))


@contextlib.contextmanager
def _like_a_worker(log):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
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
    for name, module in users_modules().items():
        if module.__file__.startswith(str(folder)):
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


def run(model, target=QUICK, **settings):
    """Convert `file.py:Name(arguments)`, and return the result as results.json holds it. Its files are kept."""
    return _result(make_job(load_settings(settings), _model(model), targets.resolve(target)))


def verify(model, file, signature="", **settings):
    existing, target = describe_file(str(file), "", "", "", signature, "")
    return _result(verifying_job(load_settings(settings), _model(model), existing, target))


def _model(text):
    file, _, call = text.partition(":")
    name, bracket, arguments = call.partition("(")
    return ModelRef(text, sources.FILE, name, str(Path(file).absolute()), bracket + arguments)


def _result(job):
    clear(job.folder)
    try:
        with _like_a_worker(job.log), mock.patch.object(sys, "path", list(sys.path)):
            return json.loads(to_json(pipeline.run_case(job)))
    finally:
        _forget_modules_in(Path.cwd())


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
    for module in (cache, catalogue):  # a test that installs a package, and so runs a case again, takes `in_workers`
        monkeypatch.setattr(module, "installed_stamp", str)
    monkeypatch.setattr(Sandbox, "call", lambda self, function, arguments, timeout: function(*arguments))
    monkeypatch.setattr(Pool, "poll", _run_next_task)
    monkeypatch.setattr(Pool, "__exit__", lambda *_: _forget_modules_in(tmp_path))


@pytest.fixture
def before_checks(in_process, monkeypatch):
    """A decorator for a function that alters a case's evidence, to fake what no small file or no CPU would show."""

    def install(alter):
        def check(evidence):
            alter(evidence)
            return ()

        monkeypatch.setattr(verdict, "CHECKS", (check, *verdict.CHECKS))

    return install
