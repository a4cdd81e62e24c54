"""One result from two conversions: of a model with its own weights, and of a conditioned copy that hides no layer."""

from dataclasses import replace

from ..compare.verdict import blind_outputs
from ..core.errors import some
from ..core.files import shown
from ..core.result import SUCCESS, Result, Stage, Status, Visibility

NOTE = "its own weights may hide a fault, so a conditioned copy was converted and compared as well"


def merge(own: Result, copy: Result) -> Result:
    """`own` is a pass or blind. Its file stays the artifact, whichever of the two fails."""
    seconds = {stage: round(time + copy.stage_seconds.get(stage, 0), 3) for stage, time in own.stage_seconds.items()}
    own = replace(own, stage_seconds=seconds)
    if copy.stage is Stage.BUILD or copy.status is Status.BLIND:
        reason = "is blind too" if copy.status is Status.BLIND else f"cannot be built: {copy.message.splitlines()[0]}"
        return replace(own, notes=(*own.notes, f"its own weights may hide a fault, and a conditioned copy {reason}"))
    if copy.failed:
        first = "it matches with its own weights" if own.status is Status.PASS else "its own weights show nothing"
        file = f"\nthe copy's file is {shown(copy.artifact)}" if copy.artifact else ""
        return replace(
            own,
            status=copy.status,
            stage=copy.stage,
            stages=copy.stages,
            message=f"{first}, but a conditioned copy, which shows more of its layers, fails:\n{copy.message}{file}",
            fault=copy.fault,
            outputs=copy.outputs,
            failing_input=copy.failing_input,
            conditioned_copy=copy.status,
        )
    # Something is unchecked only if it is so in both. The copy's lines on hidden layers are made anew by the caller.
    outputs = [replace(a, blind=a.blind and b.blind) for a, b in zip(own.outputs, copy.outputs, strict=False)]
    stale = set(own.unchecked) - set(copy.unchecked)
    unchecked = [line for line in own.unchecked if line not in stale]
    if blind := [output.name for output in outputs if output.blind]:
        unchecked.append(blind_outputs(blind))
    if rescued := [output.name for output in own.outputs if output.blind and output.name not in blind]:
        unchecked.append(f"blind with the model's own weights, so only the copy shows anything: {some(rescued)}")
    unchecked = list(dict.fromkeys(unchecked))
    return replace(
        own,
        status=Status.PASS,
        message="",
        stages={**own.stages, Stage.COMPARE: SUCCESS},
        outputs=tuple(outputs),
        conditioned_copy=Status.PASS,
        visibility=_either(own.visibility, copy.visibility),
        notes=tuple(dict.fromkeys((*(note for note in own.notes if note not in stale), NOTE, *unchecked))),
        unchecked=tuple(unchecked),
    )


def _either(own: Visibility | None, copy: Visibility | None) -> Visibility | None:
    """A layer is visible if it is so in either."""
    if own is None or copy is None:
        return own
    unseen = {*copy.hidden, *copy.unmeasured}
    hidden = tuple(name for name in own.hidden if name in unseen)
    unmeasured = tuple(name for name in own.unmeasured if name in unseen)
    return Visibility(own.layers, own.layers - len(hidden) - len(unmeasured), hidden, unmeasured)
