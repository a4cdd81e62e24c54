"""Users' inputs on disk: arrays, images, and folders of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..core.arrays import read_npy, read_npz
from ..core.errors import UsageError, some
from ..core.files import GIB, INPUT_SUFFIXES, PROCESSED_SUFFIXES, natural_key, shown, walk
from ..core.finding import Finding, FindingKind, Severity
from ..core.model_settings import Recipe
from ..model.flat import tensors_in
from ..sources.built import Call, Hints
from ..sources.media import image_losses, sound_losses
from ..sources.sentences import TABLE_SUFFIXES, is_table, read_sentence_table
from .images import read_input

MAX_FILES = 100_000
MAX_OTHER_FILES = 100_000
MAX_BYTES = 4 * GIB  # of the inputs that stay in memory
HELD = 32  # the most inputs that stay in memory, unless they are the consecutive calls of a model with state
_IMAGE_SUFFIXES = set(INPUT_SUFFIXES) - {".npy", ".npz"}

FILES_READ = FindingKind("files-read", Severity.NOTE, "{subject} gave {count} file{plural}")
FILES_PASSED_OVER = FindingKind(
    "files-passed-over",
    Severity.UNCHECKED,
    "{count} of the files in {subject}, which are neither arrays nor images: {files:5}",
)
PARTLY_READ = FindingKind(
    "partly-read", Severity.UNCHECKED, "{lost}, which the model did not get from {count} of the files: {files:3}"
)
TABLE_READ = FindingKind("table-read", Severity.NOTE, "{subject} gave {count} sentences, from column {columns}")
IMAGES_PREPARED = FindingKind("images-prepared", Severity.NOTE, "the images of {subject} were prepared: {steps}")


@dataclass(frozen=True)
class ListedInput:
    """An input that need not have been read yet."""

    file: Path
    label: str
    load: Callable[[], Any]


@dataclass(frozen=True)
class Reader:
    """Turns files into calls of one model."""

    recipe: Recipe
    hints: Hints
    required: Sequence[str]  # the names of the arguments that the model needs
    example: Sequence[torch.Tensor]  # the inputs that it is known to take, if any
    _findings: list[Finding] = field(default_factory=list)
    _image_steps: dict[tuple[str, str], None] = field(default_factory=dict)  # each flag, with the steps in words

    @property
    def preprocessing(self) -> str:
        """How the images that it has read were prepared, in words."""
        return ", or ".join(dict.fromkeys(steps for _, steps in self._image_steps))

    @property
    def findings(self) -> list[Finding]:
        """What it has read and how, and what it has passed over."""
        flags: dict[str, list[str]] = {}
        for flag, steps in self._image_steps:
            flags.setdefault(steps, []).append(flag)
        return [*self._findings, *(IMAGES_PREPARED(" and ".join(flags[steps]), steps=steps) for steps in flags)]

    def has_images(self, flag: str) -> bool:
        return any(one == flag for one, _ in self._image_steps)

    def listed(self, paths: Sequence[Path], flag: str) -> list[ListedInput]:
        files, others = expand(paths, has_processor=bool(self.hints.process))
        self._findings.append(FILES_READ(flag, count=len(files), plural="s" if len(files) > 1 else ""))
        named = self.recipe.paths()
        passed_over = [shown(file) for file in others if not any(self._is_label(file, one) for one in named)]
        if passed_over:
            self._findings.append(FILES_PASSED_OVER(flag, count=len(passed_over), files=passed_over[:50]))
        self._findings.extend(self._losses(files))
        suffixes = {file.suffix.lower() for file in files}
        if self.hints.process and not suffixes & {".npy", ".npz"}:
            if not suffixes.isdisjoint(_IMAGE_SUFFIXES):
                self._image_steps[flag, "by the model's own processor"] = None
            self._findings.extend(_table_read(file) for file in files if is_table(file))
            if suffixes <= _IMAGE_SUFFIXES and len(files) > HELD:
                return [
                    ListedInput(file, f"on {shown(file)}", partial(self._processed, files[0], file)) for file in files
                ]
            return [ListedInput(file, words, partial(tuple, call)) for file, words, call in self.hints.process(files)]
        count = max(len(self.required), len(self.example))
        if count > 1 and ".npz" not in suffixes:
            if len(files) != count:
                raise UsageError(
                    f"the model takes {count} inputs, but {len(files)} files were given. Give one file for each, "
                    "in order, or .npz files that hold them all by name"
                )
            return [ListedInput(files[0], f"on {shown(files[0])}", partial(self._call, flag, *files))]
        return [ListedInput(file, f"on {shown(file)}", partial(self._call, flag, file)) for file in files]

    def _losses(self, files: Sequence[Path]) -> list[Finding]:
        pictures = [tensor for tensor in self.example if tensor.ndim == 4]
        keeps_depth = not self.hints.process and not any(tensor.dtype is torch.uint8 for tensor in pictures)
        keeps_transparency = any(tensor.shape[1] in (2, 4) for tensor in pictures) and bool(self.hints.process)
        losing: dict[str, list[str]] = {}
        for file in files:
            suffix = file.suffix.lower()
            losses = sound_losses(file) if suffix == ".wav" else []
            losses += image_losses(file, keeps_depth, keeps_transparency) if suffix in _IMAGE_SUFFIXES else []
            for lost in losses:
                losing.setdefault(lost, []).append(shown(file))
        return [PARTLY_READ(lost=lost, count=len(names), files=names[:50]) for lost, names in losing.items()]

    def _is_label(self, file: Path, named: Path) -> bool:
        """YOLO's text files may lie beside their images."""
        is_yolo = named == self.recipe.labels and (named.is_dir() or named.suffix.lower() in (".yaml", ".yml"))
        return file == named or (is_yolo and file.suffix.lower() == ".txt")

    def _processed(self, first: Path, file: Path) -> Call:
        """A processor that keeps proportions gives an image the size of the first only if it sees both."""
        assert self.hints.process is not None
        return self.hints.process([first, file] if self.hints.keeps_proportions else [file])[-1][2]

    def _call(self, flag: str, *files: Path) -> Call:
        if files[0].suffix.lower() == ".npz":
            return self._archive(files[0])
        return tuple(self._tensor(flag, file, position) for position, file in enumerate(files)), {}

    def _like(self, position: int) -> torch.Tensor | None:
        return self.example[position] if position < len(self.example) else None

    def _archive(self, file: Path) -> Call:
        arrays = read_npz(file)
        keys = sorted(arrays, key=natural_key)
        # np.savez(file, a, b) names its arrays arr_0 and arr_1; a lone array needs no name.
        if all(key.startswith("arr_") for key in keys) or (len(keys) == 1 and len(self.required) == 1):
            return tuple(from_numpy(arrays[key], self._like(i)) for i, key in enumerate(keys)), {}
        absent = [name for name in self.required if name not in arrays]
        if absent:
            raise UsageError(f"{shown(file)} has no array named {some(absent)}; it has {some(keys)}")
        leading = tuple(from_numpy(arrays[name], self._like(i)) for i, name in enumerate(self.required))
        return leading, {key: from_numpy(arrays[key]) for key in keys if key not in self.required}

    def _tensor(self, flag: str, file: Path, position: int) -> torch.Tensor:
        like = self._like(position)
        if file.suffix.lower() == ".npy":
            return from_numpy(read_npy(file), like)
        tensor, steps = read_input(file, self.recipe, self.hints, like)
        self._image_steps[flag, steps] = None
        return tensor


def _table_read(file: Path) -> Finding:
    table = read_sentence_table(file)
    return TABLE_READ(shown(file), count=len(table.rows), columns=list(map(table.name_of, table.text_columns)))


def loaded(listed: Sequence[ListedInput]) -> list[Call]:
    calls = []
    size = 0
    for one in listed:
        calls.append(one.load())
        size += sum(tensor.nbytes for tensor in tensors_in(calls[-1]))
        if size > MAX_BYTES:
            raise UsageError(f"the inputs are past the limit of {MAX_BYTES // GIB} GiB in memory, at {shown(one.file)}")
    return calls


def from_numpy(array: Any, like: torch.Tensor | None = None) -> torch.Tensor:
    """numpy's default float64 becomes what the model takes, and a missing batch of one is added."""
    if array.dtype.kind not in "biufc":
        raise UsageError(f"an input has dtype {array.dtype}, which is not numeric")
    tensor = torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))
    if tensor.is_floating_point():
        tensor = tensor.to(like.dtype if like is not None and like.is_floating_point() else torch.float32)
    if like is not None and like.ndim == tensor.ndim + 1 and math.prod(like.shape[:1]) == 1:
        tensor = tensor[None]
    return tensor


def expand(paths: Sequence[Path], has_processor: bool = False) -> tuple[list[Path], list[Path]]:
    """The inputs in the order given, and each folder's by name; and the folders' other files.

    A table is an input only where it is named, since one in a folder mostly holds the labels of the other files.
    """
    suffixes = INPUT_SUFFIXES + (PROCESSED_SUFFIXES if has_processor else ())
    files: list[Path] = []
    others: list[Path] = []
    kinds = ".txt, .wav, .npz or image file" if has_processor else ".npy, .npz or image file"
    for path in paths:
        inside = []
        for file in map(Path, walk(str(path))) if path.is_dir() else [path]:
            if not file.exists():
                raise UsageError(f"{shown(file)} is a link to something that does not exist")
            suffix = file.suffix.lower()
            is_named_table = has_processor and file == path and suffix in TABLE_SUFFIXES
            if (suffix in suffixes or is_named_table) and file.is_file():
                inside.append(file)
            elif file == path:
                needs_processor = suffix in (*PROCESSED_SUFFIXES, *TABLE_SUFFIXES)
                only = "; only a model under hf/ knows how to prepare it" if needs_processor else ""
                raise UsageError(f"{shown(path)} is not a {kinds}{only}")
            else:
                others.append(file)
            if len(files) + len(inside) > MAX_FILES or len(others) > MAX_OTHER_FILES:
                limit = f"{MAX_FILES} files, and {MAX_OTHER_FILES} of other kinds beside them"
                raise UsageError(f"{shown(path)} takes the inputs past the limit of {limit}")
        if not inside:
            raise UsageError(f"{shown(path)} holds no {kinds}")
        files += sorted(inside, key=lambda file: (natural_key(file), file))
    return files, others
