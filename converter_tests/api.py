"""The Python front end, for a module that is alive in the caller's process."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .core.case import Job, ModelRef
from .core.errors import UsageError, describe, suggest
from .core.files import folder_name, shown
from .core.model_settings import Recipe, Weights
from .core.result import Result
from .reports.messages import failure_text, pass_summary, result_text
from .run import shipping
from .run.selection import describe_file, make_job, resolve_targets, verifying_job
from .run.session import Session
from .run.settings import MODEL_OPTIONS, OPTIONS, Settings, idle_settings, load_settings
from .sources import LIVE

if TYPE_CHECKING:
    import torch

_KEYWORDS = {*MODEL_OPTIONS, "keep", "budget"}
# Weights and inputs are the caller's, whatever a setup.cfg says about the zoo's.
_ONLY_AS_KEYWORDS = [name for name, option in MODEL_OPTIONS.items() if option.names_data]


def check(
    model: torch.nn.Module,
    inputs: Any = None,
    *,
    target: str = "tflite",
    rtol: float | None = None,
    atol: float | None = None,
    **settings: Any,
) -> Result:
    """Convert a copy of `model` in a worker process, run it, and compare it with PyTorch.

    `inputs` is a tensor, a tuple of arguments, a dict of keywords, or a list of such tuples or dicts. Without it the
    model's ``example_inputs()`` or ``custom_input_shape`` is used. `settings` are `keep` and the settings for a
    model, such as ``probes=False``. A failure is returned, not raised; a wrong call raises
    ValueError. The files of a failure stay in a folder of their own under ``out/check``.
    """
    if not isinstance(target, str):
        raise TypeError(f"target must be one target's name, not {target!r}")
    with _as_value_error():
        (spec,) = resolve_targets([target])
        keywords = {**settings, "rtol": rtol, "atol": atol}
        return _run(model, inputs, keywords, lambda loaded, name: make_job(loaded, name, spec))


def assert_converts(
    model: torch.nn.Module,
    inputs: Any = None,
    *,
    target: str = "tflite",
    rtol: float | None = None,
    atol: float | None = None,
    **settings: Any,
) -> Result:
    """Like `check`, but raises AssertionError unless the result is a pass, and prints what a pass did not check."""
    __tracebackhide__ = True
    result = check(model, inputs, target=target, rtol=rtol, atol=atol, **settings)
    if result.failed:
        raise AssertionError(failure_text(result))
    for line in pass_summary([result]):
        print(line, file=sys.stderr)
    if result.artifact:
        print(f"file: {shown(result.artifact)}", file=sys.stderr)
    return result


def convert(
    model: torch.nn.Module,
    file: str | os.PathLike[str],
    inputs: Any = None,
    *,
    target: str = "",
    force: bool = False,
    **settings: Any,
) -> Result:
    """Like `assert_converts`, but it repairs what fails, and writes `file` once that has passed.

    The suffix chooses the default target. Without `force`, a file that exists is refused.
    """
    __tracebackhide__ = True
    with _as_value_error():
        path = shipping.destination(file, force)
        spec = shipping.target_for(Settings(target=(target,), overrides={"target": target} if target else {}), path)
        job_for = functools.partial(shipping.shipping_job, target=spec)
        result = _run(model, inputs, settings, job_for, lambda result: shipping.delivered(result, path, force))
    if result.failed:
        raise AssertionError(failure_text(result))
    print(result_text(result), file=sys.stderr)
    return result


def verify(
    model: torch.nn.Module,
    file: str | os.PathLike[str],
    inputs: Any = None,
    *,
    layout: str | Mapping[str, str] = "",
    input_order: str | Sequence[str | int] = "",
    output_order: str | Sequence[str | int] = "",
    signature: str = "",
    runtime_options: str | Mapping[str, Any] = "",
    **settings: Any,
) -> Result:
    """Like `check`, for a file that is already converted. The other keywords are the flags of the command."""
    with _as_value_error():
        layouts, ins, outs, options = (
            ",".join(_words(x)) for x in (layout, input_order, output_order, runtime_options)
        )
        existing, spec = describe_file(os.fspath(file), layouts, ins, outs, signature, options)
        return _run(model, inputs, settings, lambda loaded, name: verifying_job(loaded, name, existing, spec))


@contextlib.contextmanager
def _as_value_error() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise ValueError(str(error)) from None


def _words(value: Any) -> list[str]:
    """A repeatable setting as it would be typed."""
    if isinstance(value, Mapping):
        return [f"{key}={item}" for key, item in value.items()]
    return list(map(str, value)) if isinstance(value, list | tuple) else [str(value)]


def _as_flags(keywords: Mapping[str, Any]) -> dict[str, Any]:
    unknown = keywords.keys() - _KEYWORDS
    if unknown:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}.{suggest(min(unknown), _KEYWORDS)}")
    given = {name: value for name, value in keywords.items() if value is not None}
    shape = given.get("input_shape")
    if isinstance(shape, list | tuple) and all(type(size) is int for size in shape):
        given["input_shape"] = [tuple(shape)]
    return {name: _words(value) if OPTIONS[name].repeatable else value for name, value in given.items()}


def _run(
    model: Any,
    inputs: Any,
    keywords: Mapping[str, Any],
    job_for: Callable[[Settings, ModelRef], Job],
    deliver: Callable[[Result], Result] | None = None,
) -> Result:
    flags = _as_flags(keywords)
    name = type(model).__name__
    twice = flags.keys() & {"input", "input_shape"}
    if inputs is not None and twice:
        raise UsageError(f"give either `inputs` or `{min(twice)}`, not both")
    settings = load_settings(flags)
    with tempfile.TemporaryDirectory() as scratch:
        copy = _hand_over(model, inputs, Path(scratch) / "model.pt")
        settings = replace(settings, out=_own_folder(settings.out / "check", name), force=True, ray="")
        job = job_for(settings, ModelRef(name, LIVE, name, str(copy)))
        unset = {key: getattr(Recipe(), key) for key in _ONLY_AS_KEYWORDS if key not in flags}
        if "weights" not in flags and job.case.recipe.weights is not Weights.UNTOUCHED:
            unset["weights"] = Weights.AUTO
        job = replace(job, case=replace(job.case, recipe=replace(job.case.recipe, **unset)))
        job = replace(job, memory_folder=settings.out.parent.with_name(".operators"))
        for line in idle_settings(Settings(), [job.case], only=flags):
            warnings.warn(line, stacklevel=3)
        with Session(settings) as session:
            (result,) = session.run([job])
    result = deliver(result) if deliver else result
    if result.wrong_call or not (result.failed or (job.keeps_files and not deliver)):
        shutil.rmtree(settings.out)
        result = replace(result, log=None)
    if result.wrong_call:
        raise UsageError(result.message)
    return result


def _own_folder(parent: Path, name: str) -> Path:
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=f"{folder_name(name.lower())}-", dir=parent))
    except OSError as error:
        raise UsageError(f"cannot write to {parent}: {error.strerror}; set CONVERTER_TESTS_OUT") from None


def _hand_over(model: Any, inputs: Any, path: Path) -> Path:
    import cloudpickle
    import torch

    if not isinstance(model, torch.nn.Module | torch.export.ExportedProgram):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    try:
        saved = {"model": getattr(model, "_orig_mod", model)}
        scripted = isinstance(model, torch.jit.ScriptModule)
        if scripted or isinstance(model, torch.export.ExportedProgram):  # neither can be pickled
            save: Any = torch.jit.save if scripted else torch.export.save
            program = io.BytesIO()
            save(model, program)
            saved = {"program": program.getvalue(), "scripted": scripted}
        # cloudpickle carries classes that no import can find, such as a notebook's.
        torch.save({**saved, "inputs": inputs}, path, pickle_module=cloudpickle)
    except Exception as error:
        raise UsageError(
            f"the model or its inputs cannot be copied to a worker: {describe(error)}. Define a function that "
            "builds it, and run `converter-tests run file.py:function`."
        ) from None
    return path
