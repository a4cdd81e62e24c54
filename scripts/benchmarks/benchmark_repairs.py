"""Has `convert` make an int8 file of published models, and measures what each truly loses on data that it never saw.

    .venv/bin/python scripts/benchmarks/benchmark_repairs.py --photos FOLDER [--only NAME...] [--target onnx]
        [--detector FILE.py:NAME --decode FILE.py:NAME --coco FOLDER] [--upscaler FILE.py:NAME]

--photos holds one photograph of each ImageNet class, in the order of the classes when sorted. A tenth of them is the
calibration data, two tenths are `--input`, and the rest give the top-1. `convert` gets no labels.

The detector takes BGR from 0 to 1, and --decode returns its `boxes` as corners from 0 to 1 and their `scores`. It is
scored on --coco, which has `images` and `labels` in YOLO's form. The upscaler takes RGB from 0 to 1 and enlarges it.

Beside each file stand the stock quantizer's, and those of ONNX Runtime's quantizer and of NNCF, if that is installed.
What has been measured stays in --folder, and is not measured again.
"""

import argparse
import functools
import importlib.util
import json
import resource
import runpy
import shutil
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import task_metrics
import timm
import torch
from ai_edge_litert.interpreter import Interpreter
from benchmarking import print_table
from onnxruntime import quantization
from PIL import Image
from torch import Tensor, nn
from torchvision.ops import batched_nms, box_convert

from converter_tests.core import store

# Each with the share of its top-1 that it may lose, and with the step by which the pictures are thinned out.
CLASSIFIERS = {
    "mobilenetv3_large_100.ra_in1k": (0.01, 1),
    "efficientnet_b0.ra_in1k": (0.01, 1),
    "resnet18.a1_in1k": (0.01, 1),
    "mobilenetv3_small_100.lamb_in1k": (0.02, 1),
    "mobilenetv2_100.ra_in1k": (0.01, 1),
    "convnext_tiny.in12k_ft_in1k": (0.01, 2),
    "vit_base_patch16_224.augreg2_in21k_ft_in1k": (0.015, 3),
}
Run = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Study:
    name: str
    model: str  # as the command line names it
    module: nn.Module
    load: Callable[[Path], np.ndarray]
    unseen: Sequence[Path]
    metric: str
    score: Callable[[Sequence[Tensor]], float]  # of the outputs for the unseen pictures
    goal: float
    flags: tuple[str, ...] = ()


def _named(text: str) -> Any:
    file, _, name = text.rpartition(":")
    return runpy.run_path(file)[name]


def _pixels(image: Image.Image) -> np.ndarray:
    return np.asarray(image.convert("RGB"), np.float32).transpose(2, 0, 1)[None] / 255


def _unseen(photos: Sequence[Path]) -> list[Path]:
    return [photo for place, photo in enumerate(photos) if place % 10 not in (0, 1, 6)]


def classifier(name: str, photos: Sequence[Path]) -> Study:
    goal, step = CLASSIFIERS[name]
    module = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    unseen = _unseen(photos)[::step]
    score = functools.partial(task_metrics.top_1, answers=[torch.tensor(photos.index(photo)) for photo in unseen])

    def load(photo: Path) -> np.ndarray:
        return transform(Image.open(photo).convert("RGB")).numpy()[None]

    return Study(name, f"timm/{name}", module, load, unseen, "top-1", score, goal)


def detector(model: str, decode: str, coco: Path) -> Study:
    module = _named(model)()
    decoded = _named(decode)
    unseen = sorted((coco / "images").rglob("*.jpg"))
    labels = []
    for image, photo in enumerate(unseen):
        for file in (coco / "labels").rglob(f"{photo.stem}.txt"):
            for kind, *box in (map(float, line.split()) for line in file.read_text().splitlines()):
                corner = box_convert(torch.tensor(box), "cxcywh", "xywh").tolist()
                labels.append({"image_id": image, "category_id": int(kind), "bbox": corner})

    def load(photo: Path) -> np.ndarray:
        return _pixels(Image.open(photo).convert("RGB").resize(module.custom_input_shape[:1:-1]))[:, ::-1].copy()

    def score(outputs: Sequence[Tensor]) -> float:
        detections = []
        for image, found in enumerate(map(decoded, outputs)):
            scores, kinds = found["scores"].max(1)
            sizes = box_convert(found["boxes"], "xyxy", "xywh").tolist()
            for row in batched_nms(found["boxes"], scores, kinds, 0.45)[:100].tolist():
                detections.append(
                    {"image_id": image, "category_id": int(kinds[row]), "bbox": sizes[row], "score": float(scores[row])}
                )
        return task_metrics.coco_map(labels, detections, len(outputs))

    return Study(model.rpartition(":")[2], model, module, load, unseen, "mAP50-95", score, 0.02, ("--decode", decode))


def upscaler(model: str, photos: Sequence[Path]) -> Study:
    module = _named(model)()
    side = module.custom_input_shape[-1]
    large = module(torch.zeros(module.custom_input_shape)).shape[-1]
    unseen = _unseen(photos)[::7]

    def middle(photo: Path) -> Image.Image:
        image = Image.open(photo).convert("RGB")
        image = image if min(image.size) >= large else image.resize((large, large))
        left, top = ((size - large) // 2 for size in image.size)
        return image.crop((left, top, left + large, top + large))

    def load(photo: Path) -> np.ndarray:
        return _pixels(middle(photo).resize((side, side), Image.Resampling.BICUBIC))

    def score(outputs: Sequence[Tensor]) -> float:
        pairs = zip(outputs, unseen, strict=True)
        errors = [np.square(output.clamp(0, 1).numpy() - _pixels(middle(photo))).mean() for output, photo in pairs]
        return float(np.mean(-10 * np.log10(errors)))

    return Study(model.rpartition(":")[2], model, module, load, unseen, "PSNR", score, 0.3)


def runner(file: Path) -> Run:
    if file.suffix == ".onnx":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.add_session_config_entry("session.x64quantprecision", "1")  # or products saturate without VNNI
        session = onnxruntime.InferenceSession(file, options)
        return lambda x: session.run(None, {session.get_inputs()[0].name: x})[0]
    call = Interpreter(str(file), num_threads=1).get_signature_runner()

    def run(x: np.ndarray) -> np.ndarray:
        (output,) = call(args_0=x.transpose(0, 2, 3, 1).copy()).values()
        return output.transpose(0, 3, 1, 2) if output.ndim == 4 else output

    return run


class _Feeds(quantization.CalibrationDataReader):
    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._arrays = iter(arrays)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(({"x": array} for array in self._arrays), None)


def other_tools(study: Study, calibration: Sequence[np.ndarray], folder: Path) -> Iterator[tuple[str, Path]]:
    """Yield the file of each, made as its own manual says, with a scale for each channel of the weights."""
    source, own, theirs = (folder / f"{name}.onnx" for name in ("float", "onnxruntime", "nncf"))
    torch.onnx.export(study.module, (torch.from_numpy(calibration[0]),), source, dynamo=False, input_names=["x"])
    quantization.quant_pre_process(source, source, skip_symbolic_shape=True)
    quantization.quantize_static(
        source, own, _Feeds(calibration), per_channel=True, activation_type=quantization.QuantType.QUInt8
    )
    yield "ONNX Runtime", own
    if importlib.util.find_spec("nncf"):
        import nncf

        kinds = {node.op_type for node in onnx.load(source).graph.node}
        kind = nncf.ModelType.TRANSFORMER if "LayerNormalization" in kinds else None
        data = nncf.Dataset(calibration, lambda array: {"x": array})
        preset = nncf.QuantizationPreset.MIXED
        onnx.save(nncf.quantize(onnx.load(source), data, preset=preset, model_type=kind), theirs)
        yield "NNCF", theirs


def converted(study: Study, target: str, folder: Path) -> dict[str, Any]:
    """Return what `convert` says."""
    file = folder / ("model.onnx" if target == "onnx" else "model.tflite")
    out = folder / target
    shutil.rmtree(out, ignore_errors=True)
    command = [sys.executable, "-m", "converter_tests", "convert", study.model, str(file), "--force", f"--out={out}"]
    command += [f"--target={target}:precision=int8", f"--calibration={folder / 'calibration'}"]
    command += [f"--input={folder / 'input'}", *study.flags]
    subprocess.run(command, stdout=sys.stderr, check=False)
    (result,) = store.load(out).results
    repair = result.repair
    return {
        "verdict": str(result.status),
        "remedies": [remedy.kind for remedy in repair.remedies] if repair else [],
        "in integers": repair.files[-1].reduced if repair else None,
        "float operators": result.quantization and result.quantization.float_ops,
        "seconds": result.seconds,
    }


def files_in(folder: Path) -> dict[str, Path]:
    """Return the float file, the plain int8 one, and the last that `convert` made."""
    (result,) = store.load(folder).results
    last = Path(str(result.artifact))
    case = Path(str(result.log)).parent
    return {"float": case / f"float{last.suffix}", "plain": case / f"model{last.suffix}", "convert": last}


def milliseconds(run: Run, array: np.ndarray) -> float:
    return round(1000 * min(timeit.repeat(lambda: run(array), timer=time.process_time, repeat=10, number=1)), 1)


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


@torch.no_grad()
def measure(study: Study, photos: Sequence[Path], target: str, folder: Path, with_others: bool) -> dict[str, Any]:
    record = folder / "measured.json"
    row = json.loads(record.read_text()) if record.exists() else {}
    row |= {"name": study.name, "metric": study.metric, "pictures": len(study.unseen), "goal": study.goal}
    inputs = sorted([*photos[1::10], *photos[6::10]])[:: CLASSIFIERS.get(study.name, (0, 1))[1]]
    for name, own in (("calibration", photos[::10]), ("input", inputs)):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for photo in own:
            if not (file := folder / name / f"{photo.stem}.npy").exists():
                np.save(file, study.load(photo))
    unseen = [study.load(photo) for photo in study.unseen]

    def score(run: Run) -> float:
        return study.score([torch.from_numpy(np.array(run(array))) for array in unseen])

    if "PyTorch" not in row:
        row["PyTorch"] = score(lambda array: study.module(torch.from_numpy(array)).numpy())
        record.write_text(json.dumps(row))
    if target not in row:
        before = _cpu_seconds()
        row[target] = converted(study, target, folder) | {"cpu seconds": _cpu_seconds() - before}
        record.write_text(json.dumps(row))
    if "ms" not in row[target]:
        times = []
        for name, file in files_in(folder / target).items():
            try:
                run = runner(file)
            except ValueError:  # the stock quantizer's file may not load
                times.append("none")
                continue
            times.append(str(milliseconds(run, unseen[0])))
            row[target] |= {} if name == "float" else {name: score(run)}
        row[target]["ms"] = times
        record.write_text(json.dumps(row))
    if with_others and "ONNX Runtime" not in row:
        calibration = list(map(np.load, sorted((folder / "calibration").iterdir())))
        row |= {name: score(runner(file)) for name, file in other_tools(study, calibration, folder)}
        record.write_text(json.dumps(row))
    return row


def print_tables(rows: Sequence[dict[str, Any]]) -> None:
    losses = []
    files = []
    for row in rows:
        in_db = row["metric"] == "PSNR"

        def lost(value: float | None, own: float = row["PyTorch"], in_db: bool = in_db) -> str:
            return "" if value is None else f"{own - value:.2f} dB" if in_db else f"{1 - value / own:.1%}"

        for target in (one for one in ("litert", "onnx") if "ms" in row.get(one, ())):
            own = row[target]
            goal = f"{row['goal']} dB" if in_db else f"{row['goal']:.1%}"
            metric = f"{row['metric']} {row['PyTorch']:.3f} on {row['pictures']}"
            others = (lost(row.get(name)) for name in ("ONNX Runtime", "NNCF"))
            losses.append(
                (
                    row["name"],
                    target,
                    metric,
                    lost(own.get("plain")) or "does not load",
                    f"**{lost(own['convert'])}**",
                    goal,
                    *others,
                )
            )
            share = "" if own["in integers"] is None else f"{own['in integers']:.1%}"
            in_float = sum(int(kind.rpartition(" x")[2]) for kind in own["float operators"] or ())
            last = own["remedies"][-1] if own["remedies"] else "none"
            times = " / ".join(map(str, own["ms"]))
            files.append(
                (row["name"], target, own["verdict"], last, share, in_float, times, f"{own['cpu seconds']:.0f}")
            )
    print_table(("model", "target", "PyTorch", "plain int8 loses", "`convert`", "goal", "ONNX Runtime", "NNCF"), losses)
    head = ("verdict", "last remedy", "in integers", "float operators", "ms: float / plain / ours", "CPU seconds")
    print_table(("model", "target", *head), files)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--folder", type=Path, default=Path("repaired"))
    parser.add_argument("--target", choices=("litert", "onnx"), default="litert")
    parser.add_argument("--only", nargs="*", help="the starts of the models' names")
    parser.add_argument("--alone", action="store_true", help="leave the other tools out")
    parser.add_argument("--coco", type=Path)
    for flag in ("--detector", "--decode", "--upscaler"):
        parser.add_argument(flag, metavar="FILE.py:NAME")
    given = parser.parse_args()
    torch.set_num_threads(1)
    photos = sorted(given.photos.glob("*.JPEG"))
    studies: dict[str, Callable[[], Study]] = {
        name: functools.partial(classifier, name, photos) for name in CLASSIFIERS
    }
    if given.detector:
        studies[given.detector.rpartition(":")[2]] = lambda: detector(given.detector, given.decode, given.coco)
    if given.upscaler:
        studies[given.upscaler.rpartition(":")[2]] = lambda: upscaler(given.upscaler, photos)
    folder = given.folder.absolute()
    for name, study in studies.items():
        if given.only is None or name.startswith(tuple(given.only)):
            measure(study(), photos, given.target, folder / name, not given.alone)
    records = (folder / name / "measured.json" for name in studies)
    print_tables([json.loads(record.read_text()) for record in records if record.exists()])


if __name__ == "__main__":
    main()
