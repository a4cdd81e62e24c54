"""What a tracer says that it froze, with the line of the model's code."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tag
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ..core.finding import Finding, FindingKind, Severity
from .data_flow import dense_tensors
from .flat import Flat, Tensors
from .source_lines import calling_line, is_model_code, source_line

TracedLine = tuple[str, int, str]  # a file, a line of it, and the warning
_SHOWN = 5
# The functions that take a tensor's values out of the graph.
_READING = {"__bool__", "__int__", "__float__", "__complex__", "__index__", "__array__", "__contains__", "item"}
_READING |= {"tolist", "numpy", "is_nonzero", "equal", "allclose", "tensor", "as_tensor", "new_tensor"}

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


class _ReadValues(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.lines: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _READING and dense_tensors((args[name == "new_tensor" :], kwargs)):
            self.lines.add(calling_line(Flat.nested))
        return func(*args, **(kwargs or {}))


class _Dispatched(TorchDispatchMode):
    def __init__(self, reads: _ReadValues) -> None:
        super().__init__()
        self._reads = reads
        self.sizes_vary = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if Tag.data_dependent_output in func.tags:  # as when a tensor is a slice's end
            self._reads.lines.add(calling_line(Flat.nested))
        self.sizes_vary |= Tag.dynamic_output_shape in func.tags or func.namespace != "aten"
        return func(*args, **(kwargs or {}))


def that_matter(found: Sequence[TracedLine], flat: Flat, inputs: Tensors) -> list[TracedLine]:
    """For a file of fixed sizes, return the lines that froze more than a size. The tracer warns of both alike."""
    if not found:
        return []
    reads = _ReadValues()
    dispatched = _Dispatched(reads)

    @contextlib.contextmanager
    def watched() -> Iterator[None]:
        with reads, dispatched:
            yield

    try:
        flat.evaluate(inputs, mode=watched)
    except Exception:  # the converter may have changed the model
        return list(found)
    return [one for one in found if dispatched.sizes_vary or source_line(*one[:2]) in reads.lines]


def findings_of(found: Sequence[TracedLine]) -> Iterator[Finding]:
    for filename, line, text in found[:_SHOWN]:
        yield FROZEN(source_line(filename, line), warning=text.partition(". ")[0])
    if len(found) > _SHOWN:
        yield MORE_FROZEN(count=len(found) - _SHOWN)
