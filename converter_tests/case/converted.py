"""The origin of a file that the target's own converters make."""

import contextlib
import ctypes
import functools
import gc
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.jit import TracerWarning

from ..core import store
from ..core.artifact import Artifact, Port
from ..core.case import Job
from ..core.errors import UsageError, suggest
from ..core.files import MIB
from ..core.result import Stage
from ..core.syntax import named
from ..model import tracing
from ..model.subject import Axes, Bounds, Subject, axis_name
from ..model.tracing import TracedLine, traced_lines
from ..targets.interface import Model, OpenFile, Workspace
from ..targets.toolchain import Toolchain
from .origin import named_layouts
from .saved_data import DATA_SAVED, save_data
from .stages import Stages

# Keeps a long-lived worker from hiding faults that depend on memory addresses.
#
# A converter that copies a non-contiguous constant, frees the copy and remembers its address (litert-torch does) goes
# wrong when the next copy lands on that address. In a fresh script it mostly does. A worker's heap is full of holes of
# just that size, left by copies of the model, and there it mostly does not.

_BLOCKS = 4096
_BYTES = 8 * MIB  # for each size
_SIZES = 16


@contextlib.contextmanager
def fill_heap_gaps(model: nn.Module) -> Iterator[list[torch.Tensor]]:
    """Holds blocks while `model` is converted. There are none unless it has non-contiguous constants."""
    sizes = sorted({tensor.nbytes for tensor in (*model.parameters(), *model.buffers()) if not tensor.is_contiguous()})
    counts = {size: min(_BLOCKS, _BYTES // size) for size in sizes[:_SIZES]}
    blocks = [torch.empty(size, dtype=torch.uint8) for size, count in counts.items() for _ in range(count)]
    yield blocks


def return_free_memory() -> None:
    """To the system, where the C library would keep it."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


# A conversion that several cases start with, made by the first that comes to it.

_DESCRIPTION = "export.json"


@dataclass(frozen=True)
class _Description:
    """What the next case needs besides the files."""

    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    in_order: bool
    warned: list[TracedLine]


def convert_once(folder: Path, shared: Path | None, convert: Callable[[], Artifact]) -> Artifact:
    """Put into `folder` what `convert` would: a copy of `shared`, if another case has filled that."""
    if shared is None:
        return convert()
    if shared.is_dir():
        print("another target of this model has exported it with the same options; that export is used")
        shutil.copytree(shared, folder, ignore=shutil.ignore_patterns(_DESCRIPTION), dirs_exist_ok=True)
        export = store.decode(_Description, store.read_json(shared / _DESCRIPTION))
        for filename, line, text in export.warned:
            warnings.warn_explicit(text, TracerWarning, filename, line)
        return Artifact(folder / export.name, export.inputs, export.outputs, export.in_order)
    before = set(folder.iterdir())
    with traced_lines() as warned:
        artifact = convert()
    export = _Description(artifact.path.name, artifact.inputs, artifact.outputs, artifact.in_order, warned)
    # It appears whole or not at all. If it does not, the next case exports for itself.
    with contextlib.suppress(OSError):
        shared.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=shared.parent) as draft:
            for file in set(folder.iterdir()) - before:
                shutil.copyfile(file, Path(draft, file.name))
            Path(draft, _DESCRIPTION).write_text(store.to_json(export))
            Path(draft).rename(shared)
    return artifact


_WORTH_FREEING = 30_000_000  # weights. With fewer, building the model again would cost more than its memory is worth


def unchanged(model: Model) -> Model:
    return model


@dataclass(frozen=True)
class Converted:
    job: Job
    tools: Toolchain
    has_float_file: bool = True
    # An equal form of the model, which the converter gets in its place. The file is still compared with the model.
    prepare: Callable[[Model], Model] = unchanged

    def outputs(self, names: Sequence[str], in_objects: Collection[str]) -> Sequence[int]:
        return range(len(names))

    def layouts(self, ports: Sequence[Port], in_objects: Collection[str]) -> dict[str, str]:
        if "layouts" not in self.tools.options:
            return {}
        return named_layouts(self.tools.options["layouts"], ports, in_objects, ranks=range(4, 5))

    def dynamic_axes(self, inputs: Sequence[Port]) -> Axes:
        axes: dict[int, dict[int, str]] = {}
        names = [port.name for port in inputs]
        for item in self.tools.options.get("dynamic", ()):
            name, _, number = str(item).rpartition(":")
            axis = int(number)
            places = named(name, names) if name else range(len(inputs))
            chosen = [place for place in places if axis < len(inputs[place].shape)]
            if not chosen:
                raise UsageError(f"{self.tools.flow.name}: dynamic={item} fits no input.{suggest(name, names)}")
            for place in chosen:
                axes.setdefault(place, {})[axis] = axis_name(axis, inputs[place].shape[axis])
        return axes

    def largest_sizes(self, inputs: Sequence[Port]) -> Bounds:
        return {}

    def supply(self, subject: Subject, stages: Stages) -> Artifact:
        tools = self.tools
        is_zoo = self.job.case.model.source.name == "torchvision" and self.prepare is unchanged
        is_scratch = is_zoo and not self.job.keeps_files
        workspace = Workspace(self.job.folder, tools.threads, self.job.low_memory, is_zoo, is_scratch)
        with stages(Stage.CONVERT), self._convertible(subject, stages) as model:
            export = functools.partial(tools.exporter.convert, model, tools.options, workspace)
            artifact = stages.produced(convert_once(self.job.folder, self.job.shared_export, export))
            artifact = stages.produced(compiled(artifact, tools, workspace))
        if tools.quantizes:
            with stages(Stage.QUANTIZE), self._convertible(subject, stages) as model:
                unquantized = stages.produced(artifact.set_aside())
                artifact = stages.produced(tools.quantizer.quantize(unquantized, model, tools.options, workspace))
        del model, export
        if self.job.save_data and artifact.suffix == ".onnx":
            save_data(artifact, subject)
            stages.add([DATA_SAVED("test_data_set_*")])
        self._free(subject)
        return artifact

    def paired(self, file: OpenFile, artifact: Artifact) -> Artifact:
        return artifact

    @contextlib.contextmanager
    def _convertible(self, subject: Subject, stages: Stages) -> Iterator[Model]:
        """Give the model in a form that the converter takes, and report what a tracer freezes meanwhile."""
        model = subject.to_convert()
        with fill_heap_gaps(model.module), tracing.traced_lines() as frozen, subject.model.get().called():
            yield tracing.in_form(self.prepare(model), self.tools.flow.converters[0].takes(self.tools.options))
        if not subject.dynamic_axes:
            frozen = tracing.that_matter(frozen, subject.model.get(), subject.samples[0].inputs)
        stages.add(tracing.findings_of(frozen))

    def _free(self, subject: Subject) -> None:
        """Free the model before the runtime loads, if it is large or memory is short."""
        # torch.export leaves the weights of what it traced in this table.
        tracer = sys.modules.get("torch.fx.experimental.proxy_tensor")
        getattr(tracer, "_FAKE_TENSOR_ID_TO_PROXY_MAP_FOR_EXPORT", {}).clear()
        model = subject.model.get()
        weights = sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))
        if _is_still_needed(subject) or not (self.job.low_memory or weights > _WORTH_FREEING):
            subject.model.keep_if(subject.is_answered_by)
            return
        if self.job.case.model.in_catalogue and not self.job.case.target.file:
            # The ONNX optimiser's rules keep the parameters of their last match. Users' code may still need its own.
            for parameter in model.parameters():
                parameter.data = parameter.new_empty(0)
        del model
        subject.model.release()
        gc.collect()
        if self.job.low_memory:
            return_free_memory()


def _is_still_needed(subject: Subject) -> bool:
    return bool(subject.further or (subject.evaluation and subject.evaluation.further))


def compiled(artifact: Artifact, tools: Toolchain, workspace: Workspace) -> Artifact:
    """Pass an exported file through the rest of the target's converters."""
    for compiler in tools.compilers:
        artifact = compiler.convert(artifact, tools.options, workspace)
    return artifact
