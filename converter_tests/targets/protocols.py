"""What the modules of a target define. `conformance` has the type checker hold each module to its protocol."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from ..core.artifact import Artifact, Precision
from ..core.trace import Grid, ReducedConstant, Roundings, StoredWeights, Trace, Twins, Watch
from .interface import Model, OpenFile, Options, Workspace


class Exporter(Protocol):
    """The first converter of a flow."""

    def convert(self, model: Model, options: Options, workspace: Workspace, /) -> Artifact:
        """Write the model's file into the workspace's folder."""


class Compiler(Protocol):
    """A later converter, which starts from the file of the one before."""

    def convert(self, artifact: Artifact, options: Options, workspace: Workspace, /) -> Artifact: ...


class Quantizer(Protocol):
    def quantize(self, artifact: Artifact, model: Model, options: Options, workspace: Workspace, /) -> Artifact:
        """Write a file of the precision that the options ask for. `artifact` is the float file, which stays."""


@runtime_checkable
class Checker(Protocol):
    """A format is one. A converter may be one too."""

    def check(self, artifact: Artifact, options: Options, /) -> None:
        """Raise if the file is malformed, or is not what the options asked for."""


@runtime_checkable
class Simulator(Protocol):
    """An exporter may be one, if its runtime has no plain mode. `explain` then tells their faults apart by it."""

    def simulate(self, model: Model, /) -> OpenFile:
        """Return the graph that the file is written from, as PyTorch runs it."""


class FileOpener(Protocol):
    """A runtime."""

    def open_file(self, artifact: Artifact, options: Options, threads: int, /) -> AbstractContextManager[OpenFile]: ...


class FileGraph(Protocol):
    """What a file's graph says about its precision."""

    @property
    def precision(self) -> Precision:
        """Whose budget applies."""

    @property
    def label(self) -> str:
        """The precision, or a finer word for it."""

    def stored_shape(self, key: Any, /) -> tuple[int, ...]:
        """Return the shape of a stored tensor, or nothing for any other."""

    def float_ops(self) -> tuple[str, ...]:
        """Return the kinds of operator that are left in float, each with its count."""

    def ranges(self, side: str, /) -> Mapping[str, Grid]:
        """Return what each of the "inputs" or the "outputs" can represent, by name."""

    def activation_grids(self) -> Sequence[Grid]:
        """Return what each quantized result of an operator can represent."""

    def reduced_constants(self) -> Iterable[ReducedConstant]:
        """Return all that it stores with less precision than float32."""

    def roundings(self) -> Roundings | None:
        """Return all the precision that it loses, or None if it stores quantized weights or computes in less."""


class Inspector(Protocol):
    """Looks inside the files of one format. A format needs one only if its files can have reduced precision."""

    def read_graph(self, path: Path, signature: str, /) -> FileGraph: ...

    def stored_weights(self, graph: Any, /) -> Iterator[StoredWeights]:
        """Yield each layer's weights. A reduced constant that belongs to none is reported as not checked."""


class Tracer(Inspector, Protocol):
    """An inspector whose runtime shows what each operator computes."""

    def traces(self, graph: Any, artifact: Artifact, options: Options, watch: Watch, /) -> Iterator[Trace]:
        """Yield a trace for each call that `watch` lists. `graph` is what `read_graph` returned."""

    def twins(self, graph: Any, artifact: Artifact, options: Options, watch: Watch, /) -> Iterator[Twins]:
        """Yield each layer beside its float twin, for each of those calls."""
