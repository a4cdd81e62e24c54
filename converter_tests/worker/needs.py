"""What a target asks of a model's tensors: how many inputs, calibration data, layouts, and which axes may vary."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ..compare.budget import default_budget
from ..core.artifact import NCHW, Artifact, Port, Precision
from ..core.case import Case
from ..core.errors import UsageError, suggest
from ..core.names import named, require_named
from ..targets.interface import OpenFile
from ..targets.wiring import shape_in
from .pairing import outputs_in_file, pair_inputs
from .toolchain import Toolchain

Axes = Mapping[int, Mapping[int, str]]  # by input, its dynamic axes with their names. Axes of one name vary together


@dataclass(frozen=True)
class Needs:
    case: Case
    tools: Toolchain

    @property
    def reduced(self) -> bool:
        return self.tools.is_reduced

    @property
    def calibration(self) -> bool:
        return not self.case.existing and self.tools.precision is Precision.INT8

    @property
    def budget(self) -> float | None:
        """In dB, where there is no float file and a budget is all that the file is held to."""
        if not self.case.existing or self.tools.precision is Precision.FP32:
            return None
        return dict(self.case.criteria.min_snr).get("", default_budget(self.tools.precision, self.tools.arithmetic))

    @cached_property
    def _file(self) -> OpenFile | None:
        """What an existing file says of its tensors. It cannot be run."""
        if not self.case.existing:
            return None
        try:
            with self.tools.on_cpu.open(Artifact(self.case.existing.path)) as file:
                return replace(file, run=lambda arrays: {}, reset=lambda: None)
        except Exception:
            return None  # the check or load stage meets the same error, and reports it as its own

    def outputs(self, names: Sequence[str], in_objects: Collection[str]) -> tuple[list[int], str]:
        """The places of the outputs to compare, and words for the others."""
        if chosen := self.case.recipe.outputs:
            places = {place for name in chosen for place in require_named(name, names, "--outputs", "output")}
            return sorted(places), "that --outputs leaves out"
        held = outputs_in_file(names, in_objects, self._file.outputs) if self._file else range(len(names))
        return list(held), "that the file does not have"

    def layouts(self, ports: Sequence[Port], in_objects: Collection[str]) -> dict[str, str]:
        """For the tensors that do not get the file's usual layout. One in a cache object is no image."""
        existing = self.case.existing
        given: Mapping[str, str] | None = dict(existing.layouts) if existing else self.tools.options.get("layouts")
        if given is None:  # the target has no such option
            return {}
        layouts = {port.name: NCHW for port in ports if port.name in in_objects and len(port.shape) == 4}
        ranks, words = ((3, 4, 5), "3 to 5") if existing else ((4,), "4")
        for name, layout in given.items():
            places = require_named(name, [port.name for port in ports], "layout", "input or output")
            if not (fitting := [ports[place] for place in places if len(ports[place].shape) in ranks]):
                raise UsageError(f"layout applies to tensors of {words} axes, and {name} is {ports[places[0]].shape}")
            layouts.update({port.name: layout for port in fitting})
        return layouts

    def dynamic_axes(self, inputs: Sequence[Port]) -> Axes:
        return self._declared_axes(inputs) if self.case.existing else self._requested_axes(inputs)

    def _requested_axes(self, inputs: Sequence[Port]) -> Axes:
        axes: dict[int, dict[int, str]] = {}
        names = [port.name for port in inputs]
        for item in self.tools.options.get("dynamic", ()):
            name, _, number = str(item).rpartition(":")
            axis, places = int(number), named(name, names) if name else range(len(inputs))
            if not (chosen := [index for index in places if axis < len(inputs[index].shape)]):
                raise UsageError(f"{self.tools.flow.name}: dynamic={item} fits no input.{suggest(name, names)}")
            for index in chosen:
                axes.setdefault(index, {})[axis] = axis_name(axis, inputs[index].shape[axis])
        return axes

    def _declared_axes(self, inputs: Sequence[Port]) -> Axes:
        if not (self._file and self.case.existing):
            return {}
        try:
            ports = pair_inputs(inputs, self._file, self.case.existing)
        except UsageError:
            return {}  # the load stage reports it
        shapes = {tensor.name: tensor.shape for tensor in self._file.inputs}
        axes: dict[int, dict[int, str]] = {}
        for index, port in enumerate(ports):
            for held, axis in enumerate(shape_in(port.layout, range(len(port.shape)))):
                if port.name_in_file and shapes[port.name_in_file][held] == -1:
                    name = self._file.axis_names.get((port.name_in_file, held), f"axis{axis}")
                    axes.setdefault(index, {})[axis] = f"{name}_of_{port.shape[axis]}"
        return axes


def axis_name(axis: int, size: int) -> str:
    """Axes of one number and size are taken to vary together, as a text's ids and mask do."""
    return f"axis{axis}_of_{size}"
