"""A conversion that several cases start with, made by the first that comes to it."""

import contextlib
import shutil
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch.jit import TracerWarning

from ..core import store
from ..core.artifact import Artifact, Port
from ..model.tracing import TracedLine, traced_lines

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
