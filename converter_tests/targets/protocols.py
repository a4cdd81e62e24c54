"""What the modules of a target define. `conformance` has the type checker hold each module to its protocol."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol, runtime_checkable

from ..core.artifact import Artifact
from ..core.trace import LayerPair, Trace, TraceRequest
from .graph import Graph
from .interface import Model, NewWeights, OpenFile, Options, Workspace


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
class Tunable(Protocol):
    """A quantizer that follows a workspace's `Tuning`."""

    HAS_INT16: bool  # its runtime has kernels for 16-bit activations

    def write_tuned(self, artifact: Artifact, weights: Mapping[str, NewWeights], path: Path, /) -> None:
        """Write the float file with those weights, as it is quantized."""


@runtime_checkable
class Checker(Protocol):
    """An inspector may be one, and so may a converter."""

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


class Inspector(Protocol):
    """A format's reader. A format needs one only if its files can have reduced precision."""

    def read_graph(self, path: Path, signature: str, /) -> Graph:
        """Return what the file runs for that signature. An empty one stands for the file's first or only one."""


@runtime_checkable
class SplitFormat(Protocol):
    """A format whose weights may lie in other files."""

    def weights_beside(self, path: Path, /) -> list[Path]: ...


class Tracer(Protocol):
    """Runs a file so that it shows what each operator computes. `graph` is that of `artifact`."""

    def traces(self, graph: Graph, artifact: Artifact, options: Options, request: TraceRequest, /) -> Iterator[Trace]:
        """Yield a trace for each call that the request lists."""

    def layer_pairs(
        self, graph: Graph, artifact: Artifact, options: Options, request: TraceRequest, /
    ) -> Iterator[LayerPair]:
        """For each of those calls, yield each layer's result beside the float file's from the same input.

        Noise from earlier layers is then on both sides, and what remains is the layer's own.
        """
