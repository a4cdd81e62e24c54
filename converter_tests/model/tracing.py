"""What a tracer says that it froze, with the line of the model's code."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from ..core.finding import Finding, FindingKind, Severity
from .source_lines import is_model_code, source_line

TracedLine = tuple[str, int, str]  # a file, a line of it, and the warning
_SHOWN = 5

FROZEN = FindingKind(
    "frozen-by-tracing", Severity.UNCHECKED, "what tracing froze at {subject} (TracerWarning: {warning})"
)
MORE_FROZEN = FindingKind(
    "more-frozen", Severity.UNCHECKED, "what tracing froze at {count} more lines, which are in the log"
)


@contextlib.contextmanager
def traced_lines() -> Iterator[list[TracedLine]]:
    """Collects each line that torch.jit's tracer warns about, even if the model's code has silenced warnings."""
    from torch.jit import TracerWarning

    found: list[TracedLine] = []
    with warnings.catch_warnings():
        show = warnings.showwarning

        def note(message: Warning | str, category: type[Warning], filename: str, lineno: int, *more: Any) -> None:
            is_new = all(line[:2] != (filename, lineno) for line in found)
            if issubclass(category, TracerWarning) and is_model_code(filename) and is_new:
                found.append((filename, lineno, str(message)))
            show(message, category, filename, lineno, *more)

        warnings.simplefilter("always", TracerWarning)
        warnings.showwarning = note  # type: ignore[assignment]
        yield found


def findings_of(found: Sequence[TracedLine]) -> Iterator[Finding]:
    for filename, line, text in found[:_SHOWN]:
        yield FROZEN(source_line(filename, line), warning=text.partition(". ")[0])
    if len(found) > _SHOWN:
        yield MORE_FROZEN(count=len(found) - _SHOWN)
