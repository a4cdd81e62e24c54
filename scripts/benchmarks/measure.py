"""Makes the runs behind docs/results.md, one after another. `write_tables.py` then puts them on that page.

    .venv/bin/python scripts/benchmarks/measure.py FOLDER [RUN...]

Each run starts in an empty subfolder, and leaves there `output.txt`, `run.json` and, if it is of the suite, `out/`.
With no RUN it makes them all. Those on `tinynn` and on a GPU need them installed. A run with rewrites takes the models
that its target's run of the zoo did not pass, so make that one first.
"""

from __future__ import annotations

import json
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from converter_tests.core import store
from converter_tests.core.files import clear
from converter_tests.run.session import machine

HERE = Path(__file__).resolve().parent
ZOO_TARGETS = ("litert", "tinynn", "onnx")
# For each target that is run with rewrites, the models that are left out because they take too long.
TOO_SLOW_TO_REWRITE = {
    "litert": "rcnn_resnet50",
    "tinynn": "rcnn|retinanet|fcos|ssd300|vit_h_14|regnet_y_128gf|mvit_v2_s|swin3d_[sb]",
}
OTHER_TARGETS = ("executorch", "tvm", "tvm:layout=nhwc", "litert:kernels=xnnpack-fp16", "litert:kernels=gpu")
OTHER_KERNELS = ("builtin", "reference", "xnnpack-fp16", "gpu", "gpu-fp32")
HUB_MODELS = (
    "timm/resnet18.a1_in1k",
    "hf/sentence-transformers/all-MiniLM-L6-v2",
    "hf/openai/whisper-tiny:encoder",
    "hf/distilbert/distilgpt2",
    "hf/distilbert/distilgpt2:step",
    "hf/families",
)
_AUDIT = "converter-tests run '*' 'custom/*' timm/families hf/families --audit-blacklist"


def _on(names: Sequence[str]) -> str:
    return " ".join(f"--target {name}" for name in names)


RUNS = {
    **{f"zoo-{target}": f"converter-tests run --target {target}" for target in ZOO_TARGETS},
    **{f"rewrites-{name}": f"converter-tests run FAILING --target {name}:rewrite=true" for name in TOO_SLOW_TO_REWRITE},
    **{f"audit-{target}": f"{_AUDIT} --target {target}" for target in ZOO_TARGETS},
    "families": "converter-tests run torchvision/families 'custom/*' --target litert",
    "other-targets": f"converter-tests run 'custom/*' resnet18 squeezenet1_1 mobilenet_v3_small {_on(OTHER_TARGETS)}",
    "onnx2tf": "converter-tests run torchvision/families 'custom/*' --target onnx2tf",
    "onnx2tf-audit": "converter-tests run torchvision/families 'custom/*' --audit-blacklist --target onnx2tf",
    "other-audit": "converter-tests run 'custom/*' timm/families --audit-blacklist --target executorch --target tvm "
    "--target tvm:layout=nhwc",
    "kernels-audit": "converter-tests run 'custom/*' --audit-blacklist "
    + _on([f"litert:kernels={name}" for name in OTHER_KERNELS]),
    "hub": f"converter-tests run {shlex.join(HUB_MODELS)} --target litert --target onnx",
    "timm": "converter-tests run timm/families --target litert --target onnx",
    "operators": f"converter-tests run 'ops/*' {_on(ZOO_TARGETS)}",
    "graphs": "converter-tests run random/0..499 --target litert --target tinynn",
    "verdict": "benchmark_verdict.py",
    "faults": "benchmark_faults.py",
    "quantized": "benchmark_quantized_faults.py",
    "precision": "benchmark_precision.py",
    "trained": "benchmark_precision.py --trained",
    "explain": "benchmark_explain.py litert",
    "handed": "benchmark_handed.py --seed 1",
    "onnx-data": "compare_onnx_runner.py",
    "packing": f"benchmark_hunt.py {' '.join(ZOO_TARGETS)}",
    "tasks": "benchmark_tasks.py ../published.yaml --folder ../published-files",
    "repairs": "benchmark_repairs.py --photos ../photos --folder ../repaired --coco ../coco "
    "--detector ../nets.py:FastestDet --decode ../nets.py:decode --upscaler ../nets.py:IMDN",
    "validation": "benchmark_validation.py",
    **{f"speed-{target}": f"benchmark_speed.py {target}" for target in ZOO_TARGETS},
    "memory": "benchmark_speed.py tinynn --memory",
    "scale": "benchmark_scale.py",
}


def _failing(target: str, runs: Path) -> str:
    models = (result.key[0] for result in store.load(runs / f"zoo-{target}" / "out").results if not result)
    return shlex.join(model for model in models if not re.search(TOO_SLOW_TO_REWRITE[target], model))


def measure(name: str, folder: Path) -> int:
    command = re.sub("FAILING", lambda _: _failing(name.removeprefix("rewrites-"), folder.parent), RUNS[name])
    program, *arguments = shlex.split(command)
    start = [str(HERE / program)] if program.endswith(".py") else ["-m", "converter_tests"]
    clear(folder, sparing=())
    environ, started = {**os.environ, "IS_CI": "0"}, time.perf_counter()
    with (folder / "output.txt").open("w") as output, (folder / "log.txt").open("w") as log:
        done = subprocess.run([sys.executable, *start, *arguments], cwd=folder, env=environ, stdout=output, stderr=log)
    facts = {"command": RUNS[name], "status": done.returncode, "seconds": time.perf_counter() - started}
    facts["commit"] = subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], cwd=HERE, text=True).strip()
    (folder / "run.json").write_text(json.dumps({**facts, **machine()}, indent=1))
    print(f"{name}: exit status {done.returncode} after {time.perf_counter() - started:.0f} s", flush=True)
    return done.returncode


def main(folder: Path, names: Sequence[str]) -> int:
    if unknown := set(names) - RUNS.keys():
        sys.exit(f"{min(unknown)} is not one of {', '.join(RUNS)}")
    return max([abs(measure(name, folder / name)) for name in names or RUNS])


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]) if sys.argv[1:] else __doc__)
