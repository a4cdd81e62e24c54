"""The origin of a file that was converted elsewhere, and is handed to `verify`."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from ..core.artifact import Artifact, Port, Precision, TensorInfo
from ..core.case import Case, Existing
from ..core.errors import UsageError
from ..core.files import refuse_lfs_pointer, sha256
from ..core.result import Stage
from ..model.own_roundings import model_rounds_alike
from ..model.subject import Axes, Bounds, Subject
from ..targets.interface import OpenFile
from ..targets.toolchain import Toolchain
from ..targets.wiring import shape_in
from .origin import named_layouts
from .pairing import outputs_in_file, pair_inputs, pair_outputs
from .stages import Stages
from .toolchain import toolchain_for


@dataclass(frozen=True)
class Handed:
    told: Existing
    tools: Toolchain
    some_outputs_only: bool  # the user has chosen among the model's outputs

    @classmethod
    def of(cls, case: Case) -> "Handed":
        """Read the file's precision from the file."""
        told = case.existing
        assert told is not None
        refuse_lfs_pointer(told.path)
        tools = toolchain_for(case)
        tools = replace(tools, options={**tools.options, "signature": told.signature})
        # A file that cannot be read counts as float, and the later stages say what is wrong with it.
        with contextlib.suppress(Exception):
            if tools.flow.runtime.inspector:
                tools = replace(tools, precision=tools.inspector.read_graph(told.path, told.signature).precision)
        return cls(told, tools, bool(case.recipe.outputs))

    def is_float_after_all(self, subject: Subject) -> bool:
        """Whether the file only rounds some values, and the model has each of those roundings too."""
        if self.tools.precision is Precision.FP32:
            return False
        roundings = self.tools.inspector.read_graph(self.told.path, self.told.signature).roundings()
        return roundings is not None and model_rounds_alike(subject, roundings)

    @property
    def has_float_file(self) -> bool:
        return self.tools.precision is Precision.FP32

    @functools.cached_property
    def _file(self) -> OpenFile | None:
        """What the file says of its tensors. It cannot be run."""
        try:
            with self.tools.on_cpu.open(Artifact(self.told.path)) as file:
                return OpenFile(file.inputs, file.outputs, dict, in_order=file.in_order, axis_names=file.axis_names)
        except Exception:
            return None  # the check or load stage meets the same error, and reports it as its own

    def outputs(self, names: Sequence[str], in_objects: Collection[str]) -> Sequence[int]:
        return outputs_in_file(names, in_objects, self._file.outputs) if self._file else range(len(names))

    def layouts(self, ports: Sequence[Port], in_objects: Collection[str]) -> dict[str, str]:
        return named_layouts(dict(self.told.layouts), ports, in_objects, ranks=range(3, 6))

    def _held(self, inputs: Sequence[Port]) -> Iterator[tuple[int, Port, TensorInfo]]:
        """Yield each input that the file has, with its place and with its layout there."""
        if self._file is None:
            return
        tensors = {tensor.name: tensor for tensor in self._file.inputs}
        with contextlib.suppress(UsageError):  # the load stage reports it
            for index, port in enumerate(pair_inputs(inputs, self._file, self.told)):
                if port.name_in_file:
                    yield index, port, tensors[port.name_in_file]

    def dynamic_axes(self, inputs: Sequence[Port]) -> Axes:
        """Return those that the file declares. If it gives only bounds, those on which an input stays under them."""
        axes: dict[int, dict[int, str]] = {}
        names = self._file.axis_names if self._file else {}
        for index, port, tensor in self._held(inputs):
            for held, axis in enumerate(shape_in(port.layout, range(len(port.shape)))):
                if tensor.shape[held] != port.shape[axis] or (tensor.name, held) in names:
                    name = names.get((tensor.name, held), f"axis{axis}")
                    axes.setdefault(index, {})[axis] = f"{name}_of_{port.shape[axis]}"
        # An input that the file never measures, such as a mask, varies with another one of its length.
        by_size = {inputs[index].shape[axis]: name for index, own in axes.items() for axis, name in own.items()}
        for index, port, tensor in self._held(inputs):
            alike = {axis: by_size[size] for axis, size in enumerate(port.shape) if size in by_size and size > 1}
            if tensor.is_bounded and len(alike) == 1:
                axes.setdefault(index, alike)
        return axes

    def largest_sizes(self, inputs: Sequence[Port]) -> Bounds:
        return {
            (index, axis): size
            for index, port, tensor in self._held(inputs)
            for axis, size in zip(shape_in(port.layout, range(len(port.shape))), tensor.shape, strict=True)
            if tensor.is_bounded
        }

    def supply(self, subject: Subject, stages: Stages) -> Artifact:
        with stages(Stage.CONVERT):
            artifact = Artifact(
                self.told.path, subject.inputs, subject.outputs, in_order=False, precision=self.tools.precision
            )
            stages.record(sha256=sha256(artifact.path))
        return stages.produced(artifact)

    def paired(self, file: OpenFile, artifact: Artifact) -> Artifact:
        inputs = pair_inputs(artifact.inputs, file, self.told)
        outputs = pair_outputs(artifact.outputs, file, self.told, self.some_outputs_only)
        paired = {port.name_in_file for port in outputs}
        spare: tuple[str, ...] = ()
        if self.some_outputs_only and all(paired):
            spare = tuple(tensor.name for tensor in file.outputs if tensor.name not in paired)
        return replace(artifact, inputs=inputs, outputs=outputs, spare_outputs=spare)
