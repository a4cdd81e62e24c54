"""The command that a failure suggests."""

import os
import shlex
from dataclasses import replace
from pathlib import Path

from ..core.case import Case, Criteria, Recipe, SourceKind
from ..core.files import shown
from ..core.result import Result, Stage, Support


def with_next_step(case: Case, result: Result) -> Result:
    """With the `explain` command, if there is a layer to find."""
    has_name = case.model.source.kind in (SourceKind.CATALOGUE, SourceKind.CODE) and not case.existing
    converter_failed = result.failed and not result.wrong_call and result.stage is not Stage.BUILD
    if not (has_name and converter_failed):
        return result
    return replace(result, explain_command=_explain_command(failing_sample(case, result)))


def failing_sample(case: Case, result: Result) -> Case:
    """For an operator, the case of the sample that the result is about. Any other case stays as it is."""
    failing = [one.number for kind in (Support.WRONG, Support.BROKEN) for one in result.trials if one.support is kind]
    if not (case.model.is_operator and failing):
        return case
    return replace(
        case, model=replace(case.model, name=f"{case.model.name}({failing[0]})", arguments=f"({failing[0]})")
    )


def _explain_command(case: Case) -> str:
    """The command that explains exactly this case, wherever its settings came from."""
    name = os.path.join(".", case.model.name) if case.model.name.startswith("-") else case.model.name
    words = ["converter-tests", "explain", name, "--target", case.target.label]
    for group, plain in ((case.recipe, Recipe()), (case.criteria, Criteria())):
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
    if key in ("input", "calibration"):
        return [shown(path) for path in value]
    return [",".join(map(str, value))]
