"""A published model with its data, as the list that `benchmark_tasks.py` is given describes it."""

import functools
import json
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

Feed = dict[str, np.ndarray]


@dataclass(frozen=True)
class Study:
    name: str
    model: str  # FILE.py:NAME
    task: str
    data: Path
    half: str
    decode: str = ""

    def inputs(self, split: str) -> list[Path]:
        return sorted((self.data / split).iterdir(), key=lambda file: int(file.stem))

    def feeds(self, split: str) -> Iterator[Feed]:
        for file in self.inputs(split):
            yield dict(np.load(file)) if file.suffix == ".npz" else {"x": np.load(file)}

    def answers(self, split: str) -> list[np.ndarray]:
        files = self.inputs(f"{split}-labels")
        return [np.load(one) if one.suffix == ".npy" else np.array(one.read_text().split(), "f") for one in files]


def read_studies(file: Path) -> list[Study]:
    """Its paths start from its own folder."""
    studies = []
    for name, entry in yaml.safe_load(file.read_text()).items():
        paths = {key: str(file.absolute().parent / entry[key]) for key in entry.keys() & {"model", "decode"}}
        studies.append(Study(name, **{**entry, **paths, "data": file.absolute().parent / entry["data"]}))
    return studies


@functools.cache
def function(name: str) -> Callable[..., Any]:
    file, _, attribute = name.rpartition(":")
    return runpy.run_path(file)[attribute]


def float_file(study: Study, folder: Path) -> Path:
    import torch

    path = folder / "float.onnx"
    if not path.exists():
        feed = next(study.feeds("calibration"))
        example = tuple(map(torch.from_numpy, feed.values()))
        torch.onnx.export(
            function(study.model)(), example, path, input_names=list(feed), dynamo=False, opset_version=17
        )
    return path


def true_metric(study: Study, path: Path) -> float:
    """Return the metric of a file on the held-out inputs."""
    import task_files
    import task_metrics
    import torch

    def decoded(arrays: Sequence[np.ndarray]) -> list[torch.Tensor]:
        tensors = list(map(torch.from_numpy, arrays))
        if not study.decode:
            return tensors
        result = function(study.decode)(*tensors)
        return list(result.values()) if isinstance(result, dict) else [result]

    outputs = map(task_files.runner(path), study.feeds("held-out"))
    return task_metrics.METRICS[study.task](map(decoded, outputs), study.answers("held-out"))


def true_losses(study: Study, folder: Path) -> tuple[float, dict[Path, float]]:
    """Return the float file's metric, and the share of it that each other file loses. Both are kept in the folder."""
    import task_files

    folder.mkdir(parents=True, exist_ok=True)
    record = folder / "truth.json"
    metrics = json.loads(record.read_text()) if record.exists() else {}
    source = float_file(study, folder)
    files = list(task_files.files(source, list(study.feeds("calibration"))))
    for path in (source, *files):
        if path.stem not in metrics:
            metrics[path.stem] = true_metric(study, path)
            print(f"{study.name} {path.stem}: {metrics[path.stem]:.4g}", file=sys.stderr, flush=True)
            record.write_text(json.dumps(metrics, indent=1))
    own = metrics[source.stem]
    return own, {path: 1 - metrics[path.stem] / own for path in files}
