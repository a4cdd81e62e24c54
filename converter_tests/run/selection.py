"""From models and targets as typed to jobs."""

from collections.abc import Sequence
from dataclasses import replace

from .. import targets
from ..config.blacklist import Entry, find
from ..config.settings import Settings
from ..core.case import Case, ModelRef, TargetSpec
from ..core.errors import UsageError
from ..core.files import folder_name
from ..core.job import Job
from ..core.model_settings import Criteria, Recipe
from .catalogue import Catalogue, is_pattern
from .sections import refuse_misspelt_sections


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
