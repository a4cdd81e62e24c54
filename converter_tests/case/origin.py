"""Where a case's file comes from, and with which tools. `converted` makes it, and `external` is handed one."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from .. import targets
from ..core.artifact import NCHW, NHWC, Artifact, Port, Precision
from ..core.case import Case, TargetSpec
from ..core.errors import UsageError, suggest
from ..core.files import MIB
from ..core.store import read_json
from ..core.syntax import require_named
from ..model.subject import Axes, Bounds, Subject
from ..sources import user_code
from ..targets.converters.user import Target
from ..targets.interface import OpenFile
from ..targets.toolchain import Toolchain
from . import process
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


# From a case's target to its toolchain, with the options as converters and runtimes read them.


def toolchain_for(case: Case) -> Toolchain:
    flow = targets.flow_of(case.target)
    given = dict(case.target.options)
    options = flow.with_defaults({key: value for key, value in given.items() if key in flow.options})
    options["arguments"] = {key: value for key, value in given.items() if key not in flow.options}
    options["files"] = {key: read_json(path, MIB) for key, path in flow.option_files(given).items()}
    if "layout" in flow.options and flow.options["layout"].per_tensor:
        items = options["layout"] if isinstance(options["layout"], tuple) else (options["layout"],)
        options["layouts"] = {name: layout for name, _, layout in (item.rpartition(":") for item in items)}
        options["layout"] = options["layouts"].pop("", flow.options["layout"].default)
    if case.target.file:
        options["target"] = _users_target(case.target)
    return Toolchain(flow, options, Precision(options.get("precision", Precision.FP32)), process.threads())


def _users_target(spec: TargetSpec) -> Target:
    module = user_code.import_file(Path(spec.file))
    name = spec.name.rpartition(":")[2]
    kind: Any = getattr(module, name, None)
    if not (isinstance(kind, type) and issubclass(kind, Target)):
        hint = suggest(name, vars(module)) if kind is None else ""
        raise UsageError(f"{spec.name} is not a subclass of converter_tests.Target.{hint}")
    try:
        inspect.signature(kind).bind(**dict(spec.options))
    except TypeError as error:
        raise UsageError(f"{spec.name}: {error}") from None
    target: Target = kind(**dict(spec.options))
    if target.layout not in (NCHW, NHWC):
        raise UsageError(f"{spec.name}: layout must be 'nchw' or 'nhwc', not {target.layout!r}")
    return target
