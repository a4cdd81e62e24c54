"""Labels as numpy arrays: one with a row for each input, an archive by the inputs' names, or a file for each."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ...compare.masks import IGNORED, class_count
from ...core.arrays import read_npy, read_npz
from ...core.environment import stamp
from ...core.errors import UsageError
from ...core.files import shown
from ...core.finding import Finding
from ...core.task import TaskKind
from ...model.evaluation import Labels
from .masks import VOID, meaning_of_255
from .request import LabelRequest, Read, cropped

ArrayByInput = Callable[[int], tuple[np.ndarray, str]]  # by an input's number, its array and where that is from


def read_next(request: LabelRequest) -> Read:
    """A language model's labels are its own inputs."""
    return Labels(lambda number: None, "next"), []


def read(request: LabelRequest) -> Read:
    rows, findings = _rows(request)
    are_masks = request.task.kind is TaskKind.MASKS
    every = (array for array, _ in map(rows, range(len(request.files))) if array.dtype.kind in "iuf")
    white = meaning_of_255(every, class_count(request.output)) if are_masks else VOID
    placements = list(map(request.placement, request.files)) if are_masks and request.size else []

    def truth(number: int) -> Any:
        array, place = rows(number)
        try:
            label = _fitted(array, request.task.kind, request.output, white)
        except ValueError as error:
            raise UsageError(f"{place}: {error}") from None
        # A mask of its image's size follows the image. Any other is taken to cover the model's input.
        return (
            placements[number].mask(label) if placements and label.shape[::-1] == placements[number].source else label
        )

    truth(0)  # the commonest faults are every label's, and should not wait for the conversion
    return Labels(truth, stamp([request.path])), [*findings, *cropped(placements)]


def fitting_task(request: LabelRequest, others: Iterable[TaskKind]) -> TaskKind:
    """Return the request's own task, unless the first label has only the form that one of the others takes."""
    array, _ = _rows(request)[0](0)
    for kind in (request.task.kind, *others):
        with contextlib.suppress(ValueError):
            _fitted(array, kind, request.output, IGNORED)
            return kind
    return request.task.kind


def _rows(request: LabelRequest) -> tuple[ArrayByInput, list[Finding]]:
    path = request.path
    if path.is_dir():
        files, findings = request.pair_files(".npy")
        return lambda number: (read_npy(Path(str(files[number]))), shown(str(files[number]))), findings
    arrays = read_npz(path) if path.suffix.lower() == ".npz" else {"": read_npy(path)}
    if len(arrays) > 1:
        keys, findings = request.pair(arrays)
        return lambda number: (arrays[str(keys[number])], f"{shown(path)}, array {keys[number]}"), findings
    (table,) = arrays.values()
    if table.shape[:1] != (len(request.files),):
        raise UsageError(
            f"{shown(path)} has shape {table.shape}, and not a row for each of {len(request.files)} inputs"
        )
    return lambda number: (np.asarray(table[number]), f"{shown(path)}, row {number + 1}"), []


def _fitted(array: np.ndarray, kind: TaskKind, output: np.ndarray, white: int) -> Any:
    """Return the label in the form that its task takes."""
    if array.dtype.kind not in "biuf":
        raise ValueError(f"it has dtype {array.dtype}, which is not numeric")
    misfit = ValueError(f"a label of shape {array.shape} does not fit the task {kind} of an output of {output.shape}")
    if kind in (TaskKind.VALUES, TaskKind.KEYPOINTS, TaskKind.PICTURE, TaskKind.SOUND):
        if array.squeeze().shape != output.squeeze().shape:
            raise misfit
        return array.reshape(output.shape)
    if not (np.isfinite(array) & (array == np.round(array.astype(float)))).all():
        raise ValueError(f"the task {kind} takes whole numbers as labels; if these are values, give --task values")
    array = array.astype(np.int64)
    if kind is TaskKind.CLASSES and array.size == output.size and np.isin(array, (0, 1)).all():
        return array.ravel()  # a mark for each class
    if kind in (TaskKind.CLASSES, TaskKind.EMBEDDING):
        if array.size != 1 or output.size != max(output.shape):
            raise misfit
        if kind is TaskKind.CLASSES and not 0 <= array.item() < output.size:
            raise ValueError(f"{array.item()} is not one of the model's {output.size} classes")
        return {array.item()}
    if kind is TaskKind.MASKS:
        if array.squeeze().ndim != 2:
            raise misfit
        classes = class_count(output) or np.inf
        array = np.where(array == VOID, white, array.clip(IGNORED)).squeeze()
    else:
        if array.size != np.prod(output.shape[:-1]):
            raise misfit
        classes = output.shape[-1]
    if array.max() >= classes:
        raise ValueError(f"{array.max()} is not one of the model's {classes} classes")
    return array
