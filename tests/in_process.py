"""A whole case in the test's own process, for tests that are not about workers, reports or the command line."""

import json
import sys
import warnings
from pathlib import Path
from unittest import mock

from conftest import QUICK

from converter_tests import sources, targets
from converter_tests.case import pipeline
from converter_tests.core.case import ModelRef
from converter_tests.core.files import clear
from converter_tests.core.store import to_json
from converter_tests.run.selection import describe_file, make_job, verifying_job
from converter_tests.run.settings import load_settings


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
        with (
            mock.patch.multiple(sys, path=list(sys.path), dont_write_bytecode=True),
            warnings.catch_warnings(record=True),
        ):
            return json.loads(to_json(pipeline.run_case(job)))
    finally:
        sys.modules.pop(Path(job.case.model.location).stem, None)  # the next test has another file of that name
