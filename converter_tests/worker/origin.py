"""Where a case's file comes from. `converted` makes it here, and `handed` takes one from elsewhere."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from ..core.artifact import NCHW, Artifact, Port
from ..core.errors import UsageError
from ..core.names import require_named
from ..model.subject import Axes, Bounds, Subject
from ..targets.interface import OpenFile
from ..targets.toolchain import Toolchain
from .stages import Stages


class Origin(Protocol):
    @property
    def tools(self) -> Toolchain: ...

    # What the file asks of the model's side, while that is being built.

    def outputs(self, names: Sequence[str], in_objects: Collection[str]) -> Sequence[int]:
        """Return the places of the model's outputs that the file has."""

    def layouts(self, ports: Sequence[Port], in_objects: Collection[str]) -> dict[str, str]:
        """Return the layouts of the tensors that do not get the file's usual one, by name."""

    def dynamic_axes(self, inputs: Sequence[Port]) -> Axes: ...

    def largest_sizes(self, inputs: Sequence[Port]) -> Bounds: ...

    @property
    def has_float_file(self) -> bool:
        """Whether some file of the case can be held to the strict rule."""

    # The file itself.

    def supply(self, subject: Subject, stages: Stages) -> Artifact:
        """Go through the stages that end with the file on the disk."""

    def paired(self, file: OpenFile, artifact: Artifact) -> Artifact:
        """Return the artifact with each tensor's name and layout in the file."""


def named_layouts(
    given: Mapping[str, str], ports: Sequence[Port], in_objects: Collection[str], ranks: range
) -> dict[str, str]:
    """Return the layouts that the user gave by name, for tensors of those ranks. One in a cache object is no image."""
    layouts = {port.name: NCHW for port in ports if port.name in in_objects and len(port.shape) == 4}
    for name, layout in given.items():
        named = [
            ports[place] for place in require_named(name, [port.name for port in ports], "layout", "input or output")
        ]
        fitting = [port for port in named if len(port.shape) in ranks]
        if not fitting:
            axes = f"{ranks[0]} to {ranks[-1]}" if len(ranks) > 1 else ranks[0]
            raise UsageError(f"layout applies to tensors of {axes} axes, and {name} is {named[0].shape}")
        layouts.update({port.name: layout for port in fitting})
    return layouts
