"""A file that pads its outputs to fixed sizes: how an app reads them, and whether every input has room."""

from ..core.finding import Finding, FindingKind, Raised, Severity
from ..core.result import Stage
from .evidence import Evidence, Figures, Observations
from .strict import PROBE_MAY_NOT_APPLY

PADDED_OUTPUTS = FindingKind(
    "padded-outputs",
    Severity.NOTE,
    "the file's outputs differ from the model's: it pads the outputs named {outputs} to a fixed size, and the added "
    "one named {subject} says how many rows to read. If it is negative, the input needs more rows, and no "
    "output may be used",
)
ADDED_COUNT = FindingKind(
    "added-count",
    Severity.NOTE,
    "the file has the added output {subject}. If it is negative, the input needs more rows than the file has room for "
    "inside, and no output may be used",
)
TOO_MANY_ROWS = FindingKind(
    "too-many-rows",
    Severity.FAULT,
    "the file has too few rows for the data {inputs:;}. Give the target the option max_rows={needed}, or more",
)


def too_many_rows(needed: int, inputs: list[str]) -> Finding:
    return TOO_MANY_ROWS(raised=Raised(Stage.RUN), needed=needed, inputs=inputs)


def check_fixed_sizes(evidence: Evidence) -> Observations:
    outputs = evidence.runner.outputs
    for count in (one.name for one in outputs if one.is_count):
        padded = [one.name for one in outputs if one.count == count]
        yield PADDED_OUTPUTS(count, outputs=padded) if padded else ADDED_COUNT(count)
    runs = [run.rows_needed for run in (evidence.file, evidence.strict) if run]
    places = sorted({place for needed in runs for place in needed})
    if places:
        yield Figures(failing_input=evidence.save_failing_input(places[0]))
        labels = [evidence.subject.samples[place].label for place in places]
        yield too_many_rows(max(size for needed in runs for size in needed.values()), labels)
        if evidence.subject.samples[places[0]].is_probe:
            yield PROBE_MAY_NOT_APPLY()
