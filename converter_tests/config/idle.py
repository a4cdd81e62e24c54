"""Warnings for settings that apply to none of the selected cases."""

from collections.abc import Callable, Container, Iterator, Sequence

from .. import targets
from ..core.artifact import Precision
from ..core.case import Case, Criteria, Recipe
from ..core.errors import suggest
from .settings import SECTION, Settings, section_matches


def _precision(case: Case) -> str:
    return dict(case.target.options).get("precision", Precision.FP32)


def _may_be_quantized(case: Case) -> bool:
    return bool(case.existing) or targets.is_reduced(case.target)  # only a worker can look into a file


# Settings, the cases that they apply to, and those cases in words.
_NEEDS: list[tuple[tuple[str, ...], Callable[[Case], object], str]] = [
    (("min_snr", "max_flips"), _may_be_quantized, "a quantized target, such as tflite:precision=int8, or float16"),
    (("min_layer_snr",), lambda case: _precision(case) != Precision.FP32, "a quantized target"),
    (("calibration",), lambda case: _precision(case) == Precision.INT8, "a target with precision=int8"),
    (("image_size", "mean", "std"), lambda case: case.recipe.input or case.recipe.calibration, "images in --input"),
    (("image_size", "mean", "std"), lambda case: not case.model.source.hub, "a model without a processor of its own"),
    (
        ("input_shape",),
        lambda case: not (case.model.source.hub and case.recipe.input),
        "a model without a processor of its own, or no --input",
    ),
    (("all_samples",), lambda case: case.model.is_operator, "an operator, such as ops/add"),
    (("checkpoint_key",), lambda case: case.recipe.checkpoint, "--checkpoint"),
    (("outputs", "feedback"), lambda case: not case.model.is_operator, "a model, and not an operator"),
    (("classes", "max_errors"), lambda case: case.recipe.labels, "--labels"),
]


def idle_settings(settings: Settings, cases: Sequence[Case], only: Container[str] | None = None) -> Iterator[str]:
    """With `only`, just the models' settings of those names are looked at."""
    models = {case.model for case in cases}
    for pattern, _ in settings.sections:
        if not any(section_matches(pattern, model) for model in models):
            names = {name for model in models for name in (model.name, model.short_name)}
            yield f"setup.cfg: [{SECTION}:{pattern}] applies to no selected model.{suggest(pattern, sorted(names))}"
    plain = {**vars(Recipe()), **vars(Criteria())}
    given = [(case, {**vars(case.recipe), **vars(case.criteria)}) for case in cases]
    for names_of_settings, applies, words in _NEEDS:
        for name in names_of_settings:
            having = [case for case, values in given if values[name] != plain[name]]
            if having and (only is None or name in only) and not any(map(applies, having)):
                yield f"--{name.replace('_', '-')} applies to no selected case: it needs {words}"
    if settings.keep and any(case.model.is_operator for case in cases):
        yield "--keep keeps no file of an operator's right samples; name one sample, as in 'ops/add(0)'"
    if settings.ship and not settings.ray:
        yield "--ship applies to no selected case: it needs --ray"
    if settings.memory and settings.ray:
        yield "--memory applies to no selected case: with --ray, the cluster shares out its own memory"
