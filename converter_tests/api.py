"""The Python front end, for a module that is alive in the caller's process."""

from __future__ import annotations

import shutil
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .config.settings import load_settings
from .core.case import ModelRef, Weights
from .core.errors import UsageError, describe
from .core.files import folder_name
from .core.result import Result
from .reports.messages import failure_text, unchecked_summary
from .run.selection import make_job, resolve_targets
from .run.session import Session
from .sources import LIVE

if TYPE_CHECKING:
    import torch


def check(
    model: torch.nn.Module,
    inputs: Any = None,
    *,
    target: str = "tflite",
    rtol: float | None = None,
    atol: float | None = None,
) -> Result:
    """Convert a copy of `model` in a worker process, run it, and compare it with PyTorch.

    `inputs` is a tensor, a tuple of arguments, a dict of keywords, or a list of such tuples or dicts. Without it the
    model's ``example_inputs()`` or ``custom_input_shape`` is used. A failure is returned, not raised; a wrong call
    raises ValueError. The files of a failure stay in a folder of their own under ``out/check``.
    """
    import torch

    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    try:
        settings = load_settings({"rtol": rtol, "atol": atol})
        for line in settings.warnings:
            warnings.warn(line, stacklevel=2)
        (spec,) = resolve_targets([target])
        name = type(model).__name__
        with tempfile.TemporaryDirectory() as scratch:
            copy = _hand_over(model, inputs, Path(scratch) / "model.pt")
            settings = replace(settings, out=_own_folder(settings.out / "check", name), force=True, ray="")
            job = make_job(settings, ModelRef(name, LIVE, name, str(copy)), spec)
            # Weights and inputs are the caller's, whatever a setup.cfg says about the zoo's.
            weights = Weights.UNTOUCHED if job.case.recipe.weights is Weights.UNTOUCHED else Weights.AUTO
            recipe = replace(job.case.recipe, weights=weights, checkpoint=None, input=(), input_shape=(), labels="")
            with Session(settings) as session:
                (result,) = session.run([replace(job, case=replace(job.case, recipe=recipe))])
    except UsageError as error:
        raise ValueError(str(error)) from None
    if result.wrong_call or not (result.failed or settings.keep or settings.save_data):
        shutil.rmtree(settings.out)
        result = replace(result, log=None)
    if result.wrong_call:
        raise ValueError(result.message)
    return result


def assert_converts(
    model: torch.nn.Module,
    inputs: Any = None,
    *,
    target: str = "tflite",
    rtol: float | None = None,
    atol: float | None = None,
) -> Result:
    """Like `check`, but raises AssertionError unless the result is a pass, and prints what a pass did not check."""
    __tracebackhide__ = True
    result = check(model, inputs, target=target, rtol=rtol, atol=atol)
    if result.failed:
        raise AssertionError(failure_text(result))
    for line in unchecked_summary([result]):
        print(line, file=sys.stderr)
    return result


def _own_folder(parent: Path, name: str) -> Path:
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=f"{folder_name(name.lower())}-", dir=parent))
    except OSError as error:
        raise UsageError(f"cannot write to {parent}: {error.strerror}; set CONVERTER_TESTS_OUT") from None


def _hand_over(model: torch.nn.Module, inputs: Any, path: Path) -> Path:
    import cloudpickle
    import torch

    try:
        # cloudpickle carries classes that no import can find, such as a notebook's.
        torch.save({"model": getattr(model, "_orig_mod", model), "inputs": inputs}, path, pickle_module=cloudpickle)
    except Exception as error:
        raise UsageError(
            f"the model or its inputs cannot be copied to a worker: {describe(error)}. Define a function that "
            "builds it, and run `converter-tests run file.py:function`."
        ) from None
    return path
