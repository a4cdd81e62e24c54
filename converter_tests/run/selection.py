"""From models and targets as typed to cases."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .. import targets
from ..config.blacklist import Entry, find
from ..config.settings import Settings
from ..core.case import Case, Criteria, ModelRef, Recipe, SourceKind, TargetSpec
from ..core.errors import UsageError
from ..core.files import folder_name, shown
from .catalogue import Catalogue, is_pattern


def resolve_targets(texts: Sequence[str], must_be_installed: bool = True) -> list[TargetSpec]:
    """Each target once, however it was spelled."""
    specs: dict[str, TargetSpec] = {}
    for text in texts:
        spec = targets.resolve(text, must_be_installed)
        specs.setdefault(spec.label, spec)
    return list(specs.values())


def make_case(settings: Settings, model: ModelRef, target: TargetSpec, entry: Entry | None = None) -> Case:
    """A case that `entry` skips, if there is one."""
    if settings.save_data and not targets.starts_as_onnx(target):
        raise UsageError(f"--save-data writes ONNX test data, so it needs --target onnx, not {target.label}")
    source, _, rest = model.name.partition("/")
    parts = [source, rest] if model.in_catalogue else [model.source.name, model.name]
    recipe, criteria = settings.for_model(Recipe, model), settings.for_model(Criteria, model)
    explainable = model.source.kind in (SourceKind.CATALOGUE, SourceKind.CODE) and not model.problem
    return Case(
        model,
        target,
        settings.out.joinpath(*map(folder_name, [target.label, *parts])),
        recipe,
        criteria,
        keep=settings.keep,
        save_data=settings.save_data,
        low_memory=settings.ci,
        skip=f"blacklisted: {entry.reason}" if entry else "",
        resumable=not (settings.force or settings.ci),
        explain_command=_explain_command(model, target, recipe, criteria) if explainable else "",
    )


def _explain_command(model: ModelRef, target: TargetSpec, recipe: Recipe, criteria: Criteria) -> str:
    """The command that explains exactly this case, wherever its settings came from."""
    name = model.name if not model.name.startswith("-") else os.path.join(".", model.name)
    words = ["converter-tests", "explain", name, "--target", target.label]
    for group, plain in ((recipe, Recipe()), (criteria, Criteria())):
        for key, value in vars(group).items():
            flag = key.replace("_", "-")
            if value == getattr(plain, key):
                continue
            if isinstance(value, bool):
                words.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                words += [f"--{flag}={text}" for text in _as_typed(key, value)]
    return shlex.join(words)


def _as_typed(key: str, value: object) -> list[str]:
    if not isinstance(value, tuple):
        return [shown(value) if isinstance(value, Path) else str(value)]
    if key == "input_shape":
        return [
            f"{s.keyword}={'x'.join(map(str, s.sizes))}:{s.dtype}".lstrip("=").removesuffix(":float32") for s in value
        ]
    if key == "min_snr":
        return [f"{name}={budget:g}".lstrip("=") for name, budget in value]
    return [shown(path) for path in value] if key in ("input", "calibration") else [",".join(map(str, value))]


def select(
    settings: Settings,
    catalogue: Catalogue,
    texts: Sequence[str],
    specs: Sequence[TargetSpec],
    blacklist: Sequence[Entry],
    spare_named: bool = False,
) -> list[Case]:
    """With `spare_named`, a model that a text names exactly runs even if it is blacklisted."""
    resolved = [catalogue.resolve(text) for text in texts if spare_named and not is_pattern(text)]
    named = {models[0].name for models in resolved if len(models) == 1}
    cases = []
    for model in catalogue.select(texts):
        for spec in specs:
            entry = find(blacklist, model, spec)
            case = make_case(settings, model, spec, None if model.name in named else entry)
            # One pass says little about a case that is known to fail on some runs.
            cases.append(replace(case, resumable=False) if entry and entry.flaky else case)
    return cases
