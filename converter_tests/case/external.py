"""The origin of a file that was converted elsewhere, and how its tensors are paired with the model's."""

import contextlib
import functools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from ..core.artifact import NCHW, NHWC, Artifact, Port, Precision, TensorInfo
from ..core.case import Case, Existing
from ..core.errors import UsageError, some
from ..core.files import refuse_lfs_pointer, sha256
from ..core.result import Stage
from ..inputs.input_size import Shapes
from ..model.own_roundings import model_rounds_alike
from ..model.subject import Axes, Bounds, Subject
from ..targets.interface import OpenFile
from ..targets.toolchain import Toolchain
from ..targets.wiring import LAYOUT_RANKS, bare_name, fitting_layouts, kept_ports, shape_in
from .origin import named_layouts, toolchain_for
from .stages import Stages

# For `verify`: which tensor of somebody else's file is which of the model's. Values are never consulted.

_NUMBERED = r"(?:args|inputs?|outputs?)_?(\d+)"


def pair_inputs(ports: Sequence[Port], file: OpenFile, told: Existing) -> tuple[Port, ...]:
    """The ports with their names and layouts in the file. One that the file lacks stays as it is."""
    kept = kept_ports(ports, file.inputs)
    if not kept:
        names = some(tensor.name for tensor in file.inputs)
        raise UsageError(f"the model has {len(ports)} inputs, but the file has {len(file.inputs)}: {names}")
    present = [ports[position] for position in kept]
    layout = (told.layout or ("",))[0]
    paired = iter(_pair("input", present, file.inputs, told.input_order, layout, file.in_order))
    return tuple(next(paired) if position in kept else port for position, port in enumerate(ports))


def outputs_in_file(names: Sequence[str], in_objects: Collection[str], tensors: Sequence[TensorInfo]) -> list[int]:
    """The places of the model's outputs that a file has. Where it has fewer and there is doubt, all of them."""
    places = list(range(len(names)))
    # A number is no name: a wrapper's `output_0` may be any of the model's.
    held = {_plain(name) for name in map(bare_name, tensors) if not re.fullmatch(_NUMBERED, name)}
    by_name = [place for place in places if _plain(names[place]) in held]
    without_caches = [place for place in places if names[place] not in in_objects]
    return next((one for one in (places, by_name, without_caches) if one and len(one) == len(tensors)), places)


def _plain(name: str) -> str:
    """An output that is called like an input has an underscore added to its name."""
    return re.sub(r"\W", "_", name).rstrip("_")


def pair_outputs(ports: Sequence[Port], file: OpenFile, told: Existing, some_only: bool = False) -> tuple[Port, ...]:
    """With `some_only` the user has chosen among the outputs, so the file may have more."""
    tensors = list(file.outputs)
    order = told.output_order
    if some_only and len(tensors) > len(ports):
        names = [tensor.name for tensor in tensors]
        order = tuple(names[int(word)] if word.isdecimal() and int(word) < len(names) else word for word in order)
        wanted = {_plain(port.name) for port in ports}
        tensors = [one for one in tensors if (one.name in order if order else _plain(bare_name(one)) in wanted)]
        if len(tensors) != len(ports):
            raise UsageError(f"say with --output-order which of the file's outputs --outputs means: {some(names)}")
    if len(ports) != len(tensors):
        return tuple(ports)  # the comparison reports the count
    return tuple(_pair("output", ports, tensors, order, (told.layout or ("",))[-1], file.in_order))


def _pair(
    side: str, ports: Sequence[Port], tensors: Sequence[TensorInfo], order: Sequence[str], layout: str, in_order: bool
) -> list[Port]:
    paired = []
    for port, position in zip(ports, _positions(side, ports, tensors, order, in_order), strict=True):
        tensor = tensors[position]
        fitting = fitting_layouts(port, tensor)
        # A square 3-D or 5-D tensor is as in PyTorch, unless the user says otherwise of that very tensor.
        told = port.layout or (layout if len(port.shape) == 4 else "")
        if len(fitting) > 1 and len(port.shape) == 4 and not told:
            raise UsageError(
                f"{side} {port.name} of shape {port.shape} fits the file's {tensor.shape} both as NCHW and as NHWC. "
                "Say which with --layout nchw or --layout nhwc (or INPUTS,OUTPUTS where they differ, or NAME=nchw for "
                "one tensor)."
            )
        if not fitting and side == "input":
            bound = "at most " if tensor.is_bounded else ""
            tokens = (
                f" For a Hugging Face model, write 'hf/ORG/NAME(length={tensor.shape[-1]})'."
                if port.name == "input_ids" and tensor.shape
                else ""
            )
            raise UsageError(
                f"input {port.name} has shape {port.shape}, but the file's {tensor.name} takes {bound}{tensor.shape}. "
                f"Give that size with --input-shape, in PyTorch's layout.{tokens}"
            )
        chosen = fitting[told == NHWC] if len(fitting) > 1 else "".join(fitting)
        paired.append(replace(port, name_in_file=tensor.name, layout=chosen))
    return paired


def _positions(
    side: str, ports: Sequence[Port], tensors: Sequence[TensorInfo], order: Sequence[str], in_order: bool
) -> list[int]:
    """Each port's place in the file: as the user says, or else by name, by number, by shape, or as declared."""
    names = [tensor.name for tensor in tensors]
    declared = list(range(len(tensors)))
    if order:
        wanted = [names.index(word) if word in names else int(word) if word.isdecimal() else -1 for word in order]
        if sorted(wanted) != declared:
            raise UsageError(f"--{side}-order must list each of the file's {side}s once: {', '.join(names)}")
        return wanted
    if len(ports) == 1:
        return declared
    bare = list(map(bare_name, tensors))
    if sorted(bare) == sorted(port.name for port in ports):
        return [bare.index(port.name) for port in ports]
    plain = list(map(_plain, bare))
    if sorted(plain) == sorted({_plain(port.name) for port in ports}):
        return [plain.index(_plain(port.name)) for port in ports]
    by_number = _by_number(ports, bare)
    if by_number is not None:
        return by_number
    for ranks in LAYOUT_RANKS:
        possible = [[place for place in declared if fitting_layouts(port, tensors[place], ranks)] for port in ports]
        if all(len(one) == 1 for one in possible) and sorted(one[0] for one in possible) == declared:
            return [one[0] for one in possible]
    if in_order:
        return declared
    raise UsageError(
        f"neither names nor shapes say which of the file's {side}s is which of the model's "
        f"({', '.join(port.name for port in ports)}). List the file's in the model's order, by name or position: "
        f"--{side}-order {','.join(map(str, declared))} if that is {', '.join(names)}"
    )


def _by_number(ports: Sequence[Port], names: Sequence[str]) -> list[int] | None:
    """For a file that numbers its tensors from 0 or 1, apart from any that it calls as the model does."""
    matches = [re.fullmatch(_NUMBERED, name) for name in names]
    numbered = sorted((int(match[1]), position) for position, match in enumerate(matches) if match)
    named = {name: position for position, name in enumerate(names) if not matches[position]}
    first = min(numbered, default=(0, 0))[0]
    rest = (position for _, position in numbered)
    if first > 1 or [number - first for number, _ in numbered] != list(range(len(numbered))):
        return None
    # An output that is called like an input has an underscore added to its name.
    wanted = [port.name if port.name in named else port.name.rstrip("_") for port in ports]
    if sorted(name for name in wanted if name in named) != sorted(named) or len(named) + len(numbered) != len(ports):
        return None
    return [named[name] if name in named else next(rest) for name in wanted]


@dataclass(frozen=True)
class ExternalFile:
    told: Existing
    tools: Toolchain
    some_outputs_only: bool  # the user has chosen among the model's outputs

    @classmethod
    def of(cls, case: Case) -> "ExternalFile":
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

    @property
    def image_shapes(self) -> Shapes:
        """If the file takes one tensor of four axes, its shape in PyTorch for each layout that it may have."""
        inputs = self._file.inputs if self._file else ()
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].is_bounded:
            return ()
        batch, height, width, channels = inputs[0].shape
        readings = {NCHW: inputs[0].shape, NHWC: (batch, channels, height, width)}
        return tuple(readings[layout] for layout in self.told.layout[:1] or readings)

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
