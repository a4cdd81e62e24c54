"""What the command line and the Python API share of `convert`: its target, and how its file reaches the user."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from .. import targets
from ..core.case import Job, ModelRef, TargetSpec
from ..core.errors import UsageError
from ..core.files import copy_whole, shown
from ..core.model_settings import Weights
from ..core.result import Result
from .local import run_locally
from .selection import make_job
from .settings import Settings

_OF_THE_CASE = (".onnx", ".txt", ".json", ".py", ".npz")  # the suffixes of a case's other files


def destination(file: str | os.PathLike[str], force: bool) -> Path:
    """Refuse before the work what could not be written after it."""
    path = Path(file).expanduser().absolute()
    if path.suffix.lower() not in targets.BY_SUFFIX:
        raise UsageError(f"{shown(path)} must end in {', '.join(targets.BY_SUFFIX)}")
    if path.is_dir():
        raise UsageError(f"{shown(path)} is a folder")
    _refuse_existing(path, force)
    nearest = next(folder for folder in path.parents if os.path.lexists(folder))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(f"cannot write {shown(path)}: {shown(nearest)} is not a folder that can be written to")
    return path


def _refuse_existing(path: Path, force: bool) -> None:
    if os.path.lexists(path) and not force:
        raise UsageError(f"{shown(path)} exists; to replace it, give --force, or force=True in Python")


def target_for(settings: Settings, path: Path) -> TargetSpec:
    """Return the one target that writes such a file. Those of setup.cfg that write other kinds are passed over."""
    suffix = path.suffix.lower()
    is_chosen = "target" in settings.overrides
    texts = settings.target if is_chosen or "target" in settings.general else ()
    specs = dict.fromkeys(targets.resolve(text, rewrites=True) for text in texts)
    fitting = [spec for spec in specs if targets.flow_of(spec).runtime.suffix == suffix]
    if is_chosen and len(fitting) < len(specs):
        other = next(spec for spec in specs if spec not in fitting)
        raise UsageError(f"the target {other.typed} does not write a {suffix} file")
    if len(fitting) > 1:
        raise UsageError(
            f"convert writes one file; choose one target with --target: {', '.join(one.typed for one in fitting)}"
        )
    return fitting[0] if fitting else targets.resolve(targets.writer_of(suffix), rewrites=True)


def shipping_job(settings: Settings, model: ModelRef, target: TargetSpec) -> Job:
    """The file is for use, so it has the model's own size, and its trained weights unless others are asked for."""
    job = make_job(replace(settings, keep=True), model, target)
    if job.case.procedure.is_hunt:
        raise UsageError(f"{model.name} is made for tests; try it with `run --target {target.label}`")
    recipe = job.case.recipe
    if recipe.weights is Weights.CONDITIONED and "weights" not in settings.overrides:  # setup.cfg means it for tests
        recipe = replace(recipe, weights=Weights.AUTO)
    if recipe.weights is Weights.AUTO and model.source.has_trained_weights and not (recipe.checkpoint or model.trained):
        recipe = replace(recipe, weights=Weights.PRETRAINED)
    recipe = replace(recipe, input=recipe.input or recipe.calibration)  # one set of inputs is divided in two
    return replace(job, case=replace(job.case, recipe=recipe, is_shipped=True), resumable=False)


def delivered(result: Result, path: Path, force: bool) -> Result:
    """Copy a file that has passed to where the user wants it."""
    if not result:
        return result
    source = Path(str(result.artifact))
    weights = _weights_beside(source)
    for file in weights:
        _refuse_existing(path.with_name(file.name), force and file.name.startswith(path.name))
    _refuse_existing(path, force)
    for file in weights:
        copy_whole(file, path.with_name(file.name))
    copy_whole(source, path)
    return replace(result, artifact=str(path))


def _weights_beside(source: Path) -> list[Path]:
    """Large ONNX weights lie beside their file, under names that are written in it."""
    others = [file for file in source.parent.iterdir() if file.is_file() and file.suffix not in _OF_THE_CASE]
    contents = source.read_bytes() if others and source.suffix == ".onnx" else b""
    return [file for file in others if file.name.encode() in contents]


def other_takers(settings: Settings, job: Job) -> Iterator[TargetSpec]:
    """Yield the other installed targets whose float file passes, as they finish."""
    names = [flow.name for flow in targets.BUILTIN.values() if flow.runtime.suffix and not flow.missing()]
    specs = [targets.resolve(name, rewrites=True) for name in names if name != job.case.target.name]
    jobs = [
        replace(job, case=replace(job.case, target=spec), folder=job.folder / spec.name, keep=False) for spec in specs
    ]
    yield from (done.job.case.target for done in run_locally(jobs, settings) if done.result)
