"""A target's converters and runtime, imported and ready to call."""

from __future__ import annotations

import contextlib
import importlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import targets
from ..core.arithmetic import Arithmetic
from ..core.artifact import NCHW, NHWC, Artifact, Precision
from ..core.case import Case, SourceKind, TargetSpec
from ..core.errors import UsageError, suggest
from ..core.files import MIB, refuse_lfs_pointer
from ..core.store import read_json
from ..sources import user_code
from ..targets.converters.user import Target
from ..targets.flow import Flow
from ..targets.interface import OpenFile, Options
from . import process


def _module(folder: str, name: str) -> ModuleType:
    return importlib.import_module(f"{targets.__name__}.{folder}.{name}")


@dataclass(frozen=True)
class Toolchain:
    """A module is imported when it is first asked for, so that a broken package fails the stage that needs it."""

    flow: Flow
    options: Options
    precision: Precision = Precision.FP32

    @property
    def converters(self) -> list[ModuleType]:
        return [_module("converters", converter.module) for converter in self.flow.converters]

    @property
    def quantizes(self) -> bool:
        return bool(self.flow.quantizer) and self.precision is not Precision.FP32

    @property
    def arithmetic(self) -> Arithmetic:
        return self.flow.runtime.arithmetic(self.options, self.precision)

    @property
    def is_reduced(self) -> bool:
        """Whether the file or the arithmetic has less precision than float32, so that budgets apply."""
        return self.precision is not Precision.FP32 or self.arithmetic is not Arithmetic.FLOAT32

    @property
    def quantizer(self) -> ModuleType:
        assert self.flow.quantizer
        return _module("converters", self.flow.quantizer.module)

    @property
    def checkers(self) -> list[ModuleType]:
        """Those with a ``check``."""
        modules = [_module("formats", self.flow.runtime.checker)] if self.flow.runtime.checker else []
        modules += [*self.converters, self.quantizer] if self.quantizes else self.converters
        return [module for module in modules if hasattr(module, "check")]

    @property
    def runtime(self) -> ModuleType:
        return _module("runtimes", self.flow.runtime.module)

    @property
    def inspector(self) -> ModuleType | None:
        return _module("formats", self.flow.runtime.inspector) if self.flow.runtime.inspector else None

    def check(self, artifact: Artifact) -> None:
        for checker in self.checkers:
            checker.check(artifact, self.options)

    @contextlib.contextmanager
    def open(self, artifact: Artifact) -> Iterator[OpenFile]:
        with self.runtime.open_file(artifact, self.options, process.threads()) as file:
            yield file

    @property
    def baseline(self) -> Toolchain:
        """A step nearer to the CPU in float32. It equals this toolchain if this one is there."""
        return replace(self, options={**self.options, **self.flow.runtime.baseline(self.options, self.precision)})

    @property
    def on_cpu(self) -> Toolchain:
        return self if self.baseline == self else self.baseline.on_cpu

    def without_optimisations(self, artifact: Artifact) -> Toolchain | None:
        """The usual runtime of the file's format, at its plainest. None if there is no such thing."""
        flow = targets.BY_SUFFIX.get(artifact.suffix)
        if flow is None or flow.runtime.plain is None or flow.missing():
            return None
        return Toolchain(flow, flow.with_defaults({**self.options, **flow.runtime.plain}))


def toolchain_for(case: Case) -> Toolchain:
    flow, given = targets.flow_of(case.target), dict(case.target.options)
    if case.model.source.kind is SourceKind.DATA:  # the folder already holds what the first converter would write
        flow = replace(flow, converters=flow.converters[1:])
    options = flow.with_defaults({key: value for key, value in given.items() if key in flow.options})
    options["arguments"] = {key: value for key, value in given.items() if key not in flow.options}
    options["files"] = {key: read_json(path, MIB) for key, path in flow.option_files(given).items()}
    if "layout" in flow.options and flow.options["layout"].per_tensor:
        items = options["layout"] if isinstance(options["layout"], tuple) else (options["layout"],)
        options["layouts"] = {name: layout for name, _, layout in (item.rpartition(":") for item in items)}
        options["layout"] = options["layouts"].pop("", flow.options["layout"].default)
    if case.target.file:
        options["target"] = _users_target(case.target)
    if not case.existing:
        return Toolchain(flow, options, Precision(options.get("precision", Precision.FP32)))
    refuse_lfs_pointer(case.existing.path)
    tools = Toolchain(flow, {**options, "signature": case.existing.signature})
    # A file that cannot be read counts as float, and the later stages say what is wrong with it.
    with contextlib.suppress(Exception):
        if tools.inspector:
            return replace(
                tools, precision=tools.inspector.read_graph(case.existing.path, case.existing.signature).precision
            )
    return tools


def _users_target(spec: TargetSpec) -> Target:
    module, name = user_code.import_file(Path(spec.file)), spec.name.rpartition(":")[2]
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
