"""Users' inputs on disk: arrays, images, and folders of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from ..core.arrays import read_npy, read_npz
from ..core.errors import UsageError, some
from ..core.files import GIB, INPUT_SUFFIXES, PROCESSED_SUFFIXES, natural_key, shown, walk
from ..core.finding import Finding, FindingKind, Severity
from ..core.model_settings import Recipe
from ..sources.built import Call, Hints
from ..sources.media import read_image

MAX_FILES = 5000
MAX_OTHER_FILES = 100_000
MAX_BYTES = 4 * GIB

FILES_READ = FindingKind("files-read", Severity.NOTE, "{subject} gave {count} file{plural}")
FILES_PASSED_OVER = FindingKind(
    "files-passed-over",
    Severity.UNCHECKED,
    "{count} of the files in {subject}, which are neither arrays nor images: {files:5}",
)


@dataclass(frozen=True)
class Reader:
    """Turns files into calls of one model."""

    recipe: Recipe
    hints: Hints
    required: Sequence[str]  # the names of the arguments that the model needs
    example: Sequence[torch.Tensor]  # the inputs that it is known to take, if any
    findings: list[Finding] = field(default_factory=list)  # on what it has read, and what it has passed over

    def read(self, paths: Sequence[Path], flag: str) -> list[tuple[Path, str, Call]]:
        """Each call, with its file and with words that complete "it differs ..."."""
        files, others = expand(paths, INPUT_SUFFIXES + (PROCESSED_SUFFIXES if self.hints.process else ()))
        self.findings.append(FILES_READ(flag, count=len(files), plural="s" if len(files) > 1 else ""))
        passed_over = [shown(file) for file in others if file not in self.recipe.paths()]
        if passed_over:
            self.findings.append(FILES_PASSED_OVER(flag, count=len(passed_over), files=passed_over))
        if self.hints.process and not any(file.suffix.lower() in (".npy", ".npz") for file in files):
            return self.hints.process(files)
        return [(file, f"on {shown(file)}", call) for file, call in self._calls(files)]

    def _calls(self, files: Sequence[Path]) -> list[tuple[Path, Call]]:
        count = max(len(self.required), len(self.example))
        if count > 1 and not any(file.suffix.lower() == ".npz" for file in files):
            if len(files) != count:
                raise UsageError(
                    f"the model takes {count} inputs, but {len(files)} files were given. Give one file for each, "
                    "in order, or .npz files that hold them all by name"
                )
            return [(files[0], (tuple(self._tensor(file, i) for i, file in enumerate(files)), {}))]
        calls = []
        size = 0
        for file in files:
            call = self._archive(file) if file.suffix.lower() == ".npz" else ((self._tensor(file, 0),), {})
            size += sum(tensor.nbytes for tensor in (*call[0], *call[1].values()))
            if size > MAX_BYTES:
                raise UsageError(f"the inputs are past the limit of {MAX_BYTES // GIB} GiB in memory, at {shown(file)}")
            calls.append((file, call))
        return calls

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

    def _tensor(self, file: Path, position: int) -> torch.Tensor:
        like = self._like(position)
        if file.suffix.lower() == ".npy":
            return from_numpy(read_npy(file), like)
        return self._preprocess(read_image(file), like)

    def _preprocess(self, image: Image.Image, like: torch.Tensor | None) -> torch.Tensor:
        recipe = self.recipe
        hints = self.hints
        known = like is not None and like.ndim == 4 and like.shape[1] in (1, 3)
        shape = tuple(like.shape) if like is not None and known else None
        image = image.convert("L" if shape and shape[1] == 1 else "RGB")
        if hints.preprocess and not (recipe.image_size or recipe.mean or recipe.std or recipe.input_shape):
            return hints.preprocess(image)[None]
        size = recipe.image_size or (shape[2:] if shape else None)
        if size is None:
            raise UsageError("the model does not say what size of image it takes: give --image-size")
        image = ImageOps.fit(image, (size[1], size[0]), Image.Resampling.BILINEAR)
        pixels = torch.from_numpy(np.array(image)).reshape(*size, -1).permute(2, 0, 1)[None].contiguous()
        if like is not None and like.dtype is torch.uint8:
            return pixels
        mean = recipe.mean or hints.mean or (0.0,)
        std = recipe.std or hints.std or (1.0,)
        if not {len(mean), len(std)} <= {1, pixels.shape[1]}:
            raise UsageError(f"--mean and --std take 1 or {pixels.shape[1]} numbers for this model's images")
        return (pixels / 255 - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)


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


def expand(paths: Sequence[Path], suffixes: Sequence[str] = INPUT_SUFFIXES) -> tuple[list[Path], list[Path]]:
    """The inputs in the order given, and each folder's by name; and the folders' other files."""
    files: list[Path] = []
    others: list[Path] = []
    kinds = ".npy, .npz or image file" if suffixes == INPUT_SUFFIXES else ".txt, .wav, .npz or image file"
    for path in paths:
        inside = []
        for file in map(Path, walk(str(path))) if path.is_dir() else [path]:
            if not file.exists():
                raise UsageError(f"{shown(file)} is a link to something that does not exist")
            if file.suffix.lower() in suffixes and file.is_file():
                inside.append(file)
            elif file == path:
                only = (
                    "; only a model under hf/ knows how to prepare it"
                    if file.suffix.lower() in PROCESSED_SUFFIXES
                    else ""
                )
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
