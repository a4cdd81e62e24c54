"""How often `explain MODEL FILE` names the layer that is wrong in a file, and whether it blames one in a sound file.

    .venv/bin/python scripts/benchmarks/benchmark_handed.py [--seed N] [--folder DIR] [MODEL...]

Each model has conditioned weights. A fault is planted in a copy, the copy is converted, and the file is then handed to
`explain` with the sound model. The converters take turns; one that is missing or refuses a model is left out.
So is a file that does not run, as some of onnx2tf's do not.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import itertools
import os
import random
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarking import in_workers, print_table

from converter_tests import targets
from converter_tests.core.case import Existing, Job
from converter_tests.core.errors import CaseError
from converter_tests.core.files import folder_name
from converter_tests.core.model_settings import Weights
from converter_tests.core.result import Result, Stage
from converter_tests.core.syntax import InputShape

MODELS = "resnet18 mobilenet_v3_small googlenet shufflenet_v2_x0_5 squeezenet1_1 timm/test_vit3"
FLOAT = ("litert", "onnx", "onnx2tf:exporter=torchscript", "tinynn", "onnx:exporter=torchscript")
INT8 = ("litert:precision=int8", "onnx:precision=int8,exporter=torchscript")
FAULTS = {FLOAT: 10, INT8: 5}  # in each model
_SIZE = InputShape(sizes=(1, 3, 96, 128))
_NOTICEABLE = 1e-3  # of the output's size. A fault that changes less is drawn again


@dataclass(frozen=True)
class Trial:
    model: str
    target: str
    fault: str  # empty for a sound file
    site: str
    result: Result
    seconds: float

    @property
    def is_exact(self) -> bool:
        """Whether it names the site, or the layer with weights into which the file has folded that normalisation."""
        culprit = self.result.culprit
        if not (culprit and culprit.departure and culprit.departure.is_exact):
            return False
        is_folded = any(layer.startswith(f"{self.site} (") and "_norm" in layer for layer in culprit.departure.layers)
        return culprit.module == self.site or is_folded


def _faults(flat: Any, inputs: Any, draw: random.Random) -> Iterator[tuple[str, str, Any]]:
    """Yield faults of each kind in turn, at random places."""
    import layer_faults
    import numpy as np

    sound = flat.evaluate(inputs)[0]
    for name, fault in itertools.cycle(draw.sample(list(layer_faults.FAULTS.items()), len(layer_faults.FAULTS))):
        sites = layer_faults.sites(flat.model, fault)
        for site in draw.sample(sites, min(len(sites), 5)):
            wrong = copy.copy(flat)
            wrong._modules = {"model": layer_faults.planted(flat.model, fault, site)}
            wrong.initial = None
            if np.abs(wrong.evaluate(inputs)[0] - sound).max() > _NOTICEABLE * sound.std():
                yield name, site, wrong
                break


def try_model(job: Job) -> list[Trial]:
    from converter_tests.case.building import build
    from converter_tests.case.converted import Converted, compiled
    from converter_tests.case.external import ExternalFile
    from converter_tests.case.origin import toolchain_for
    from converter_tests.case.pipeline import run_case
    from converter_tests.explain.external import check_and_blame
    from converter_tests.inputs.preparing import prepare
    from converter_tests.inputs.samples import generate_calibration
    from converter_tests.targets.interface import Workspace

    shapes = (_SIZE,) if job.case.model.source.name == "torchvision" else ()
    recipe = replace(job.case.recipe, weights=Weights.CONDITIONED, input_shape=shapes, native_size=True, probes=False)
    case = replace(job.case, recipe=recipe)
    draw = random.Random(case.model.name + os.environ["BENCHMARK_SEED"])
    first = build(case, Converted(job, toolchain_for(case)))
    calibration = [one.load() for one in generate_calibration(prepare(case).feed)]
    subjects = {}

    def convert(flat: Any, target: str, folder: Path) -> None:
        tools = toolchain_for(replace(case, target=targets.resolve(target)))
        model = replace(first.to_convert(), module=copy.deepcopy(flat), calibration=calibration)
        workspace = Workspace(folder)
        artifact = compiled(tools.exporter.convert(model, tools.options, workspace), tools, workspace)
        if tools.quantizes:
            tools.quantizer.quantize(artifact.set_aside(), model, tools.options, workspace)

    def explain(path: Path) -> Result:
        handed = replace(case, target=targets.spec_for_file(path, {}), existing=Existing(path, by_layer=True))
        origin = ExternalFile.of(handed)
        if origin.tools.precision not in subjects:
            subjects[origin.tools.precision] = build(handed, origin)
        subject = subjects[origin.tools.precision]
        return run_case(Job(handed, path.parent), lambda job, stages: (origin, subject), check_and_blame)

    trials: list[Trial] = []

    def attempt(target: str, fault: str, site: str, model: Any) -> None:
        folder = Path(
            os.environ["BENCHMARK_FOLDER"] or job.folder, folder_name(f"{case.model.name} {target} {fault} {site}")
        )
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / ("model.onnx" if targets.runs_onnx(targets.resolve(target)) else "model.tflite")
        if not path.exists():
            convert(model, target, folder)
        started = time.perf_counter()
        result = explain(path)
        if Stage.COMPARE in result.stages:
            trials.append(Trial(case.model.name, target, fault, site, result, time.perf_counter() - started))

    flat = first.model.get()
    faults = _faults(flat, first.samples[0].inputs, draw)
    for names, count in FAULTS.items():
        for name in (name for name in names if not targets.BUILTIN[name.partition(":")[0]].missing()):
            with contextlib.suppress(CaseError):  # the converter refuses the model
                attempt(name, "", "", flat)
        usable = [one.target for one in trials if one.target in names]
        draw.shuffle(usable)
        wanted = len(trials) + count
        turns = itertools.cycle(usable)
        while len(trials) < wanted:
            attempt(next(turns), *next(faults))
    return trials


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS.split())
    parser.add_argument("--seed", default="0")
    parser.add_argument("--folder", type=os.path.abspath, help="keeps the converted files for the next run")
    arguments = parser.parse_args()
    os.environ["BENCHMARK_FOLDER"] = arguments.folder or ""
    os.environ["BENCHMARK_SEED"] = arguments.seed
    trials = []
    for found in in_workers("benchmark_handed:try_model", arguments.models, ["litert"]):
        trials += found
        for one in found:
            culprit = one.result.culprit
            named = (
                (culprit.module, culprit.cause, culprit.error, culprit.departure) if culprit else one.result.notes[-1:]
            )
            verdict = ("right" if one.is_exact else "MISSED") if one.fault else ("BLAMED" if culprit else "sound")
            print(
                verdict,
                one.target,
                one.fault,
                one.site,
                one.result.status,
                f"{one.seconds:.1f} s",
                named,
                file=sys.stderr,
            )
    rows = []
    for words, names in (("float", FLOAT), ("int8", INT8)):
        wrong = [one for one in trials if one.target in names and one.fault]
        sound = [one for one in trials if one.target in names and not one.fault]
        culprits = [one.result.culprit for one in wrong if not one.is_exact and one.result.culprit]
        exact = [one for one in wrong if one.is_exact]
        rows.append(
            (
                words,
                len(wrong),
                len(exact),
                sum(bool(one.result.culprit and one.result.culprit.cause) for one in exact),
                sum(bool(one.departure and not one.departure.is_exact) for one in culprits),
                sum(bool(one.departure and one.departure.is_exact) for one in culprits),
                f"{sum(bool(one.result.culprit) for one in sound)} of {len(sound)}",
            )
        )
    head = ("files", "faults", "exact layer", "and a cause", "only a span", "another layer", "sound files blamed")
    print_table(head, rows)
    is_blamed = any(one.result.culprit for one in trials if not one.fault)
    return int(is_blamed or rows[0][2] < 0.9 * rows[0][1] or rows[1][2] < 0.75 * rows[1][1])


if __name__ == "__main__":
    sys.exit(main())
