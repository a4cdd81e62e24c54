"""Warnings for settings that apply to none of the selected cases."""

from collections.abc import Callable, Container, Iterator, Sequence

from .. import targets
from ..core.artifact import Precision
from ..core.case import Case
from ..core.errors import suggest
from ..core.model_settings import Criteria, Recipe
from ..core.options import Requires
from .settings import MODEL_OPTIONS, SECTION, Settings, section_matches


def _precision(case: Case) -> str:
    return dict(case.target.options).get("precision", Precision.FP32)


_MEETS: dict[Requires, Callable[[Case], object]] = {
    # Only a worker can look into a file that was converted elsewhere.
    Requires.REDUCED: lambda case: not case.procedure.converts or targets.is_reduced(case.target),
    Requires.QUANTIZED: lambda case: _precision(case) != Precision.FP32,
    Requires.INT8: lambda case: _precision(case) == Precision.INT8,
    Requires.IMAGES: lambda case: case.recipe.input or case.recipe.calibration,
    Requires.NO_PROCESSOR: lambda case: not case.model.source.hub,
    Requires.NO_PROCESSED_INPUT: lambda case: not (case.model.source.hub and case.recipe.input),
    Requires.OPERATOR: lambda case: case.procedure.has_samples,
    Requires.MODEL: lambda case: not case.procedure.has_samples,
    Requires.CHECKPOINT: lambda case: case.recipe.checkpoint,
    Requires.LABELS: lambda case: case.recipe.labels,
    Requires.TASK: lambda case: case.recipe.labels or _MEETS[Requires.REDUCED](case),
}


def idle_settings(settings: Settings, cases: Sequence[Case], only: Container[str] | None = None) -> Iterator[str]:
    """With `only`, just the models' settings of those names are looked at."""
    models = {case.model for case in cases}
    for pattern, _ in settings.sections:
        if not any(section_matches(pattern, model) for model in models):
            names = {name for model in models for name in (model.name, model.short_name)}
            yield f"setup.cfg: [{SECTION}:{pattern}] applies to no selected model.{suggest(pattern, sorted(names))}"
    defaults = {**vars(Recipe()), **vars(Criteria())}
    given = [(case, {**vars(case.recipe), **vars(case.criteria)}) for case in cases]
    for name, option in MODEL_OPTIONS.items():
        having = [case for case, values in given if values[name] != defaults[name]]
        if not having or (only is not None and name not in only):
            continue
        for requirement in option.requires:
            if not any(map(_MEETS[requirement], having)):
                yield f"--{name.replace('_', '-')} applies to no selected case: it needs {requirement.value}"
    if settings.keep and any(case.procedure.has_samples for case in cases):
        yield "--keep keeps no file of an operator's right samples; name one sample, as in 'ops/add(0)'"
    if settings.ship and not settings.ray:
        yield "--ship applies to no selected case: it needs --ray"
    if settings.memory and settings.ray:
        yield "--memory applies to no selected case: with --ray, the cluster shares out its own memory"
