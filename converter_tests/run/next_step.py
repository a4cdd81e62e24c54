"""The command that a failure suggests."""

import os
import shlex
from dataclasses import replace
from pathlib import Path

from .. import targets
from ..core.case import Case, SourceKind
from ..core.files import shown
from ..core.options import as_flags
from ..core.result import Result, Stage, Support
from .settings import Settings


def with_next_step(case: Case, result: Result, out: Path) -> Result:
    """With the `explain` command, if there is a layer to find."""
    has_name = case.model.source.kind in (SourceKind.CATALOGUE, SourceKind.CODE)
    has_layer = result.failed and not result.wrong_call and result.stage is not Stage.BUILD
    if case.existing:  # it must have run, in a runtime that shows its layers
        was_compared = Stage.COMPARE in result.stages and not case.existing.by_layer
        has_layer = has_layer and was_compared and targets.flow_of(case.target).runtime.shows_layers
    if case.target.rewrites or not (has_name and has_layer):
        return result
    return replace(result, explain_command=command_for("explain", failing_sample(case, result), out))


def failing_sample(case: Case, result: Result) -> Case:
    """For an operator, the case of the sample that the result is about. Any other case stays as it is."""
    failing = [one.number for kind in (Support.WRONG, Support.BROKEN) for one in result.trials if one.support is kind]
    if not (case.procedure.has_samples and failing):
        return case
    return replace(
        case, model=replace(case.model, name=f"{case.model.name}({failing[0]})", arguments=f"({failing[0]})")
    )


def command_for(verb: str, case: Case, out: Path, *flags: str) -> str:
    """Return the command for exactly this case, wherever its settings came from."""
    words = ["converter-tests", verb, _no_flag(case.model.name)]
    if case.existing:
        words += [_no_flag(shown(case.existing.path)), *case.existing.flags]
    else:
        words += ["--target", case.target.label]
    words += [*as_flags(case.recipe), *as_flags(case.criteria), *flags]
    if out != Settings().out:
        words.append(f"--out={shown(out)}")
    return shlex.join(words)


def _no_flag(name: str) -> str:
    return os.path.join(".", name) if name.startswith("-") else name
