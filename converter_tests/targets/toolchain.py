"""A target's converters and runtime, imported and ready to call. Only workers import this."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..core.artifact import Arithmetic, Artifact, Precision
from .flow import Flow
from .interface import OpenFile, Options
from .protocols import Checker, Compiler, Exporter, FileOpener, Inspector, Quantizer, SplitFormat, Tracer
from .registry import BY_SUFFIX

_M_PERTURB = -6  # of glibc's mallopt
_PATTERN = 0xA5  # a new block is filled with its complement, which is 1.5e16 as a float32 and 90 as an int8
_mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)


@contextlib.contextmanager
def _dirty_memory() -> Iterator[None]:
    """Give a runtime memory that is not zero.

    Fresh memory is mostly zeros, so a file that leaves values unwritten would pass wherever zero is right. In an app,
    whose memory has been used before, it returns garbage.
    """
    _mallopt(_M_PERTURB, _PATTERN)
    try:
        yield
    finally:
        _mallopt(_M_PERTURB, 0)


def _imported(folder: str, name: str) -> Any:
    return importlib.import_module(f"{__package__}.{folder}.{name}")


@dataclass(frozen=True)
class Toolchain:
    """A module is imported when it is first asked for, so that a broken package fails the stage that needs it."""

    flow: Flow
    options: Options
    precision: Precision = Precision.FP32
    threads: int = 1

    @property
    def exporter(self) -> Exporter:
        return _imported("converters", self.flow.converters[0].module)

    @property
    def compilers(self) -> list[Compiler]:
        return [_imported("converters", converter.module) for converter in self.flow.converters[1:]]

    @property
    def quantizer(self) -> Quantizer:
        assert self.flow.quantizer
        return _imported("converters", self.flow.quantizer.module)

    @property
    def runtime(self) -> FileOpener:
        return _imported("runtimes", self.flow.runtime.module)

    @property
    def inspector(self) -> Inspector:
        return _imported("formats", self.flow.runtime.inspector)

    @property
    def tracer(self) -> Tracer:
        return _imported("runtimes", self.flow.runtime.tracer)

    @property
    def checkers(self) -> list[Checker]:
        """The format, and the converters that check their own work."""
        modules: list[object] = [self.inspector] if self.flow.runtime.inspector else []
        modules += [_imported("converters", converter.module) for converter in self.flow.converters]
        if self.quantizes:
            modules.append(self.quantizer)
        return [module for module in modules if isinstance(module, Checker)]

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
    def has_ranges(self) -> bool:
        """Whether activations must stay within a range: one that they were calibrated for, or that of float16."""
        return self.precision is Precision.INT8 or self.arithmetic is not Arithmetic.FLOAT32

    def weights_beside(self, artifact: Artifact) -> list[Path]:
        """Return the other files that are part of it."""
        inspector = self.inspector if artifact.suffix == self.flow.runtime.suffix != "" else None
        return inspector.weights_beside(artifact.path) if isinstance(inspector, SplitFormat) else []

    def size_of(self, artifact: Artifact) -> int:
        return sum(path.stat().st_size for path in (artifact.path, *self.weights_beside(artifact)))

    def check(self, artifact: Artifact) -> None:
        for checker in self.checkers:
            checker.check(artifact, self.options)

    @contextlib.contextmanager
    def open(self, artifact: Artifact) -> Iterator[OpenFile]:
        with contextlib.ExitStack() as files:
            with _dirty_memory():
                file = files.enter_context(self.runtime.open_file(artifact, self.options, self.threads))
            yield replace(file, run=_dirty_memory()(file.run), reset=_dirty_memory()(file.reset))

    @property
    def baseline(self) -> Toolchain:
        """A step nearer to the CPU in float32. It equals this toolchain if this one is there."""
        return replace(self, options={**self.options, **self.flow.runtime.baseline(self.options, self.precision)})

    @property
    def on_cpu(self) -> Toolchain:
        return self if self.baseline == self else self.baseline.on_cpu

    def without_optimisations(self, artifact: Artifact) -> Toolchain | None:
        """Return the usual runtime of the file's format at its plainest, if there is such a thing."""
        flow = BY_SUFFIX.get(artifact.suffix)
        if flow is None or flow.runtime.plain is None or flow.missing():
            return None
        return Toolchain(flow, flow.with_defaults({**self.options, **flow.runtime.plain}), threads=self.threads)
