"""From models, targets and files as typed to jobs."""

import contextlib
import difflib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from .. import targets
from ..core.artifact import NCHW, NHWC
from ..core.case import Case, Existing, Job, ModelRef, TargetSpec
from ..core.errors import UsageError, suggest
from ..core.files import folder_name
from ..core.model_settings import Criteria, Recipe
from ..core.options import existing_path
from ..core.syntax import parse_options, split
from ..sources import CATALOGUES
from ..targets import runs_tflite, spec_for_file
from .blacklist import Entry, find
from .catalogue import Catalogue, is_pattern
from .settings import SECTION, Settings, section_matches

# Refuses a model's section of ``setup.cfg`` whose name is misspelt, since its settings would be left out.


def refuse_misspelt_sections(settings: Settings, catalogue: Catalogue, selected: Sequence[ModelRef]) -> None:
    """A section may well be for a model that another run selects, so one that names any known model stands."""
    for pattern, _ in settings.sections:
        if any(section_matches(pattern, model) for model in selected):
            continue
        names = sorted({name for model in selected for name in (model.name, model.short_name)})
        file = re.fullmatch(r"([\w./~ -]+\.py)(:.*)?", pattern, flags=re.IGNORECASE)
        if file and os.path.isfile(os.path.expanduser(file[1])):
            is_suspect = any(section_matches(file[1], model) for model in selected)  # no other file is imported
        else:
            # A bare name may be a class in any file, so only its likeness to a selected model gives it away.
            lowered = [name.lower() for name in names]
            is_suspect = bool(file or difflib.get_close_matches(pattern.lower(), lowered, cutoff=0.7))
        known = _known_models(settings, catalogue, selected, pattern)
        if is_suspect and not any(model.problem or section_matches(pattern, model) for model in known):
            hint = suggest(pattern, names) or " Correct it, or remove the section."
            raise UsageError(f"setup.cfg: [{SECTION}:{pattern}] names no model that can be found.{hint}")


def _known_models(
    settings: Settings, catalogue: Catalogue, selected: Sequence[ModelRef], pattern: str
) -> Iterator[ModelRef]:
    """Those that are quickest to list come first."""
    yield from catalogue.defined_beside(selected)
    texts = [pattern, *settings.models]
    if ".py" not in pattern.lower():
        texts += [f"{source.name}/*" for source in CATALOGUES]
    for text in texts:
        with contextlib.suppress(UsageError):
            yield from (model for model in catalogue.resolve(text) if text == pattern or not model.problem)


# From models and targets as typed to jobs.


def resolve_targets(texts: Sequence[str], must_be_installed: bool = True) -> list[TargetSpec]:
    """Each target once, however it was spelled."""
    specs: dict[str, TargetSpec] = {}
    for text in texts:
        spec = targets.resolve(text, must_be_installed)
        specs.setdefault(spec.label, spec)
    return list(specs.values())


def onnx_data_targets(texts: Sequence[str]) -> list[TargetSpec]:
    """Return the targets of `onnx-data`, which must start from an ONNX file that they did not export."""
    specs = resolve_targets(["onnx"] if tuple(texts) == (targets.DEFAULT,) else texts)
    for spec in specs:
        if not targets.runs_onnx(spec):
            raise UsageError(f"onnx-data runs on onnx, tvm or tensorrt, not on {spec.label}")
        exporting = dict(spec.options).keys() & {*targets.flow_of(spec).converters[0].options, "precision"}
        if exporting:
            raise UsageError(f"onnx-data exports nothing, so the option {min(exporting)} does not apply")
    return specs


def make_job(settings: Settings, model: ModelRef, target: TargetSpec, entry: Entry | None = None) -> Job:
    """A job that `entry` skips, if there is one."""
    if settings.save_data and targets.runs_onnx(target) and targets.is_reduced(target):
        raise UsageError(f"ONNX test data holds tolerances for a float32 file, which {target.label} is not")
    if settings.save_data and not (targets.runs_onnx(target) or targets.runs_tflite(target)):
        raise UsageError(f"--save-data works for TFLite files and for ONNX exports, not for {target.label}")
    case = Case(model, target, settings.for_model(Recipe, model), settings.for_model(Criteria, model))
    if (settings.keep or settings.save_data) and targets.may_shrink(case):  # the file is wanted for itself
        case = replace(case, recipe=replace(case.recipe, native_size=True))
    if case.procedure.has_samples and (targets.is_reduced(target) or settings.save_data):
        raise UsageError(f"{model.name} is several samples, which are compared in float32 and whose data is not saved")
    if case.procedure.has_samples and target.rewrites:
        raise UsageError(
            f"{model.name} is several samples; for rewrite=true, name one of them, as in '{model.name}(0)'"
        )
    source, _, rest = model.name.partition("/")
    parts = [source, rest] if model.in_catalogue else [model.source.name, model.name]
    return Job(
        case,
        settings.out.joinpath(*map(folder_name, [target.label, *parts])),
        keep=settings.keep,
        save_data=settings.save_data,
        low_memory=settings.ci,
        skip=f"blacklisted: {entry.reason}" if entry else "",
        # Nothing shows that a cluster is unchanged, or a user's converter, which may read or start anything.
        resumable=not (settings.force or settings.ci or settings.ray or target.file),
        memory_folder=None if settings.ray else settings.out / ".operators",
        budget=settings.budget,
    )


def despite_blacklist(job: Job) -> Job:
    """Return the job ready to run, with the reason for which it would have been skipped."""
    return replace(job, skip="", run_despite=job.skip) if job.skip else job


def is_one_skipped_model(jobs: Sequence[Job]) -> bool:
    """Whether the user has picked out a single model, and the blacklist would leave nothing of it to run."""
    return len({job.case.model.name for job in jobs}) == 1 and all(job.skip for job in jobs)


def select_models(settings: Settings, catalogue: Catalogue, texts: Sequence[str]) -> list[ModelRef]:
    models = catalogue.select(texts)
    refuse_misspelt_sections(settings, catalogue, models)
    return models


def select(
    settings: Settings,
    catalogue: Catalogue,
    texts: Sequence[str],
    specs: Sequence[TargetSpec],
    blacklist: Sequence[Entry],
    spare_named: bool = False,
) -> list[Job]:
    """With `spare_named`, a model that a text names exactly runs even if it is blacklisted."""
    resolved = [catalogue.resolve(text) for text in texts if spare_named and not is_pattern(text)]
    named = {models[0].name for models in resolved if len(models) == 1}
    jobs = []
    for model in select_models(settings, catalogue, texts):
        for spec in specs:
            entry = find(blacklist, model, spec)
            job = make_job(settings, model, spec, entry)
            if model.name in named:
                job = despite_blacklist(job)
            # One pass says little about a case that is known to fail on some runs.
            jobs.append(replace(job, resumable=False) if entry and entry.flaky else job)
    return jobs


# What the command line and the Python API share of `verify`.

_LAYOUTS = {"nchw": NCHW, "ncw": NCHW, "ncdhw": NCHW, "nhwc": NHWC, "nwc": NHWC, "ndhwc": NHWC}


def describe_file(
    file: str, layout: str, input_order: str, output_order: str, signature: str, runtime_options: str
) -> tuple[Existing, TargetSpec]:
    """From the flags' texts."""
    path = existing_path(file)
    items = [item.rpartition("=") for item in split(layout, ",")]
    usual = tuple(word.lower() for name, _, word in items if not name)
    own = tuple((name.strip(), _LAYOUTS.get(word.strip().lower(), "")) for name, _, word in items if name)
    if len(usual) > 2 or set(usual) - {NCHW, NHWC} or not all(word for _, word in own):
        raise UsageError(
            "--layout: expected nchw, nhwc, or one for inputs and one for outputs, and NAME=nchw or NAME=nhwc for "
            f"single tensors, not {layout!r}"
        )
    typed = {"layout": layout, "input-order": input_order, "output-order": output_order, "signature": signature}
    flags = tuple(f"--{name}={text}" for name, text in {**typed, "runtime-options": runtime_options}.items() if text)
    orders = [tuple(split(order, ",")) for order in (input_order, output_order)]
    existing = Existing(path, usual, orders[0], orders[1], signature, own, flags)
    return existing, spec_for_file(path, parse_options(runtime_options))


def verifying_job(settings: Settings, model: ModelRef, existing: Existing, spec: TargetSpec) -> Job:
    # In setup.cfg it is a standing setting, which is meant for the files that it can apply to.
    saves_data = settings.save_data and (runs_tflite(spec) or "save_data" in settings.overrides)
    job = make_job(replace(settings, save_data=saves_data), model, spec)
    return replace(job, case=replace(job.case, existing=existing), resumable=False)
