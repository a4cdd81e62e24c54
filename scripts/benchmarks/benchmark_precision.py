"""Whole commands on files of reduced precision that are known to be useless or sound, in `run` and in `verify`.

.venv/bin/python scripts/benchmarks/benchmark_precision.py [--trained]

With --trained it takes ResNet-18 and MiniLM from Hugging Face, in place of the small models of precision_cases.py.
"""

import contextlib
import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarking import print_table

HERE = Path(__file__).resolve().parent
INT8 = ("litert:precision=int8", "onnx:precision=int8")
PRECISIONS = [f"{name}:precision={kind}" for name in ("litert", "onnx") for kind in ("fp16", "int8-dynamic", "int8")]
FLOAT16 = "litert:kernels=xnnpack-fp16"
# A model, its targets, and whether its files are sound.
SMALL = [
    ("SeparateScores", INT8, True),
    ("PackedScores", INT8, False),
    ("SmallMask", INT8, True),
    ("AddedMask", INT8, False),
    ("FilledMask", INT8, False),
    ("Segmenter", INT8, True),
    ("Quiet", (FLOAT16, "onnx:precision=fp16"), True),
    ("LoudLayerNorm", (FLOAT16,), False),
    ("LoudRmsNorm", ("onnx:precision=fp16",), False),
]

Row = tuple[str, str, bool, str, str, str]  # the model, the target, whether it is sound, two statuses, and the SNR


def _results(*arguments: object) -> list[dict[str, Any]]:
    out = Path(tempfile.mkdtemp(dir="."))
    subprocess.run([sys.executable, "-m", "converter_tests", *map(str, arguments), "--out", out], stdout=sys.stderr)
    return list(json.loads((out / "results.json").read_text())["results"])


def _verified(model: str, file: object, flags: list[str], target: str = "") -> dict[str, Any]:
    options = ["--runtime-options", target.partition(":")[2]] if target == FLOAT16 else []
    return _results("verify", model, file, *flags, *options)[0]


def _both(model: str, targets: Any, sound: bool, flags: list[str], only_run: tuple[str, ...] = ()) -> Iterator[Row]:
    for result in _results("run", model, *(f"--target={one}" for one in targets), "--keep", *flags, *only_run):
        verified = _verified(model, result["artifact"], flags, result["target"])
        yield model.rpartition(":")[2], result["target"], sound, result["status"], verified["status"], _snr(result)


def _snr(result: dict[str, Any]) -> str:
    return ", ".join(f"{output['snr_db']:.0f}" for output in result["outputs"] if output["snr_db"] is not None)


def small() -> Iterator[Row]:
    cases, flags = HERE / "precision_cases.py", ["--weights=conditioned"]
    for name, targets, sound in SMALL:
        yield from _both(f"{cases}:{name}", targets, sound, flags)
    for result in _results("run", f"{cases}:AllBackground", *(f"--target={one}" for one in INT8), *flags):
        verified = _verified(f"{cases}:Segmenter", result["artifact"], flags)
        yield "Segmenter, with the file of AllBackground", result["target"], False, "", verified["status"], ""


def _crops(folder: str, names: str) -> str:
    """The centre and the four corners of some of scikit-image's sample photographs."""
    import skimage.data
    from PIL import Image

    Path(folder).mkdir()
    for name, place in itertools.product(names.split(), ((0.5, 0.5), (0, 0), (0, 1), (1, 0), (1, 1))):
        image = Image.open(Path(skimage.data.__file__).with_name(name)).convert("RGB")
        side = int(0.8 * min(image.size))
        left, top = (int(share * (length - side)) for share, length in zip(place, image.size, strict=True))
        image.crop((left, top, left + side, top + side)).save(f"{folder}/{Path(name).stem}-{left}-{top}.png")
    return folder


def trained() -> Iterator[Row]:
    from huggingface_hub import hf_hub_download

    photos = _crops("photos", "astronaut.png chelsea.png coffee.png rocket.jpg")
    others = "brick.png camera.png coins.png grass.png horse.png hubble_deep_field.jpg ihc.png motorcycle_left.png"
    calibration = (f"--calibration={_crops('calibration', others)}",)
    yield from _both("timm/resnet18.a1_in1k", [*PRECISIONS, FLOAT16], True, [f"--input={photos}"], calibration)
    model = f"{HERE / 'trained_text.py'}:MiniLm"
    yield from _both(model, [one for one in PRECISIONS if one not in INT8], True, [])
    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", local_dir=".")
    result = _verified(model, file, [])
    yield "MiniLm", "Xenova's model_quantized.onnx", True, "", result["status"], _snr(result)


def main(arguments: list[str]) -> int:
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        rows = list(trained() if "--trained" in arguments else small())
    table = [(model, target, "sound" if sound else "useless", *rest) for model, target, sound, *rest in rows]
    print_table(("model", "target", "the file is", "run", "verify", "SNR in dB"), table)
    wrong = [row for row in rows if set(row[3:5]) - {"", "pass" if row[2] else "mismatch"}]
    print(f"wrong verdicts: {len(wrong)} of {len(rows)}")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
