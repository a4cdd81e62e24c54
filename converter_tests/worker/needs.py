"""What a target asks of a model's inputs: how many, calibration data, and which axes may vary."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from ..compare.budget import default_budget
from ..core.artifact import Artifact, Port, Precision
from ..core.case import Case, Existing
from ..core.errors import UsageError, suggest
from ..targets.wiring import shape_in
from .pairing import pair_inputs
from .toolchain import Toolchain

Axes = Mapping[int, Mapping[int, str]]  # by input, its dynamic axes with their names. Axes of one name vary together


@dataclass(frozen=True)
class Needs:
    reduced: bool = False
    calibration: bool = False
    dynamic_axes: Callable[[Sequence[Port]], Axes] = lambda inputs: {}
    budget: float | None = None  # in dB, where there is no float file and a budget is all that the file is held to


def needs_of(case: Case, tools: Toolchain) -> Needs:
    if case.existing:
        budget = None
        if tools.precision is not Precision.FP32:
            budget = dict(case.criteria.min_snr).get("", default_budget(tools.precision, tools.arithmetic))
        return Needs(tools.is_reduced, dynamic_axes=partial(_declared_axes, tools, case.existing), budget=budget)
    return Needs(tools.is_reduced, tools.precision is Precision.INT8, partial(_requested_axes, tools))


def axis_name(axis: int, size: int) -> str:
    """Axes of one number and size are taken to vary together, as a text's ids and mask do."""
    return f"axis{axis}_of_{size}"


def _requested_axes(tools: Toolchain, inputs: Sequence[Port]) -> Axes:
    axes: dict[int, dict[int, str]] = {}
    for item in tools.options.get("dynamic", ()):
        name, _, number = str(item).rpartition(":")
        axis = int(number)
        chosen = [index for index, port in enumerate(inputs) if name in ("", port.name) and axis < len(port.shape)]
        if not chosen:
            hint = suggest(name, (port.name for port in inputs))
            raise UsageError(f"{tools.flow.name}: dynamic={item} fits no input.{hint}")
        for index in chosen:
            axes.setdefault(index, {})[axis] = axis_name(axis, inputs[index].shape[axis])
    return axes


def _declared_axes(tools: Toolchain, existing: Existing, inputs: Sequence[Port]) -> Axes:
    try:
        with tools.on_cpu.open(Artifact(existing.path)) as file:
            ports = pair_inputs(inputs, file, existing)
    except Exception:
        return {}  # the check or load stage meets the same error, and reports it as its own
    shapes = {tensor.name: tensor.shape for tensor in file.inputs}
    axes: dict[int, dict[int, str]] = {}
    for index, port in enumerate(ports):
        for held, axis in enumerate(shape_in(port.layout, range(len(port.shape)))):
            if port.name_in_file and shapes[port.name_in_file][held] == -1:
                name = file.axis_names.get((port.name_in_file, held), f"axis{axis}")
                axes.setdefault(index, {})[axis] = f"{name}_of_{port.shape[axis]}"
    return axes
