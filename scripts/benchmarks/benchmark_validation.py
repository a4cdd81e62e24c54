"""What a validation set costs: `verify` of ResNet-18 in int8 on 500 and 5,000 JPEG files, beside the bare inference.

.venv/bin/python scripts/benchmarks/benchmark_validation.py
"""

import contextlib
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import skimage.data
from benchmark_speed import measure
from benchmarking import print_table
from PIL import Image

from converter_tests.core import store

MODEL = "resnet18.a1_in1k"
COUNTS = (500, 5000)
_TIMED = 1000  # calls of both models


def write_crops(folder: Path, count: int) -> None:
    """They have the size of ImageNet's photographs."""
    names = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png")
    photos = [Image.open(Path(skimage.data.__file__).with_name(name)).convert("RGB") for name in names]
    rng = np.random.default_rng(count)
    folder.mkdir()
    for number, photo in zip(range(count), itertools.cycle(photos)):
        left, top, right, bottom = rng.uniform(0, 0.2, 4) * np.tile(photo.size, 2)
        box = left, top, photo.width - right, photo.height - bottom
        photo.resize((500, 375), Image.Resampling.BILINEAR, box).save(folder / f"{number}.jpg")


def inference_seconds(file: str) -> float:
    """Return what one input takes in PyTorch and then in ONNX Runtime, each with all the cores and alone."""
    import onnxruntime
    import timm
    import torch

    model = timm.create_model(MODEL, pretrained=True).eval().requires_grad_(False)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(file, options)
    image = torch.rand(1, 3, 224, 224)
    started = time.perf_counter()
    for _ in range(_TIMED):
        model(image)
    for _ in range(_TIMED):
        session.run(None, {session.get_inputs()[0].name: image.numpy()})
    return (time.perf_counter() - started) / _TIMED


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for count in (20, *COUNTS):
            write_crops(Path(str(count)), count)
        command = ("-m", "converter_tests")
        lenient = "--max-loss=0.9"
        measure(
            [
                *command,
                "run",
                f"timm/{MODEL}",
                "--target=onnx:precision=int8",
                "--calibration=20",
                "--input=20",
                "--keep",
                lenient,
            ]
        )
        file = str(store.load(Path("out")).results[0].artifact)
        each = inference_seconds(file)
        rows = []
        for count in COUNTS:
            run = measure([*command, "verify", f"timm/{MODEL}", file, f"--input={count}", lenient])
            bare = each * count
            rows.append(
                (f"{count:,}", f"{run.peak:.2f}", f"{run.seconds:.0f}", f"{bare:.0f}", f"{run.seconds / bare:.2f}")
            )
    print_table(("images", "peak GB", "seconds", "seconds of both models' inference", "ratio"), rows)


if __name__ == "__main__":
    main()
