"""How often `explain` names the layer that a faulty converter altered, and how long it takes.

    .venv/bin/python scripts/benchmarks/benchmark_explain.py litert|onnx [MODEL...]

Times are of whole commands, imports included. A plain conversion is a script that builds the model and converts it
with litert-torch, or with torch.onnx.export's TorchScript exporter.
The conversion call's own share of that is reported too.
"""

from __future__ import annotations

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarking import in_workers, print_table

from converter_tests.core.case import Job

MODELS = "resnet18 squeezenet1_1 alexnet shufflenet_v2_x0_5 mnasnet0_5 regnet_x_400mf"
FAULTS = 5  # in each model
_PLAIN = """
import sys, time, torch, torchvision
_, through, name, path = sys.argv
if through == "litert":
    import litert_torch
model, inputs = torchvision.models.get_model(name).eval(), (torch.randn(1, 3, 224, 224),)
started = time.perf_counter()
if through == "litert":
    litert_torch.convert(model, inputs).export(path)
else:
    torch.onnx.export(model, inputs, path, dynamo=False)
print(time.perf_counter() - started)
"""


def choose_victims(job: Job) -> tuple[str, list[tuple[str, float, str]]]:
    """Operators at random places, each with the module that calls it."""
    from faulty_converter import calls_of

    from converter_tests.case.building import build
    from converter_tests.case.converted import Converted
    from converter_tests.case.origin import toolchain_for

    subject = build(job.case, Converted(job, toolchain_for(job.case)))
    stack = [""]
    for name, module in subject.model.get().model.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: stack.append(name))
        module.register_forward_hook(lambda *_: stack.__delitem__(-1))
    calls = calls_of(subject.model.get(), subject.to_convert().example, lambda: stack[-1])
    return job.case.model.attribute, random.Random(job.case.model.name).sample(calls, FAULTS)


def _timed(*command: str) -> tuple[float, str]:
    started = time.perf_counter()
    output = subprocess.run([sys.executable, *command], capture_output=True, text=True).stdout
    return time.perf_counter() - started, output


def main(through: str, models: list[str]) -> int:
    victims = dict(in_workers("benchmark_explain:choose_victims", models or MODELS.split(), [through]))
    converter = Path(__file__).with_name("faulty_converter.py")
    rows, rights, ratios, call_ratios, reproducers = [], [], [], [], 0
    with tempfile.TemporaryDirectory() as scratch:
        for model, chosen in sorted(victims.items()):
            plain, printed = _timed("-c", _PLAIN, through, model, f"{scratch}/plain")
            call = float(printed.split()[-1])
            for number, (operator, power, module) in enumerate(chosen):
                alteration = ("scaled", "offset", "clipped")[number % 3]
                target = f"{converter}:Faulty:operator={operator},power={power!r},alteration={alteration}"
                target += f",through={through}"
                out = f"{scratch}/{model}-{number}"  # of its own, since a folder keeps the results of other cases
                seconds, _ = _timed("-m", "converter_tests", "explain", model, "--target", target, "--out", out)
                (result,) = json.loads(Path(out, "results.json").read_text())["results"]
                culprit = result["culprit"] or {}
                ops = culprit.get("ops", [])
                rights.append(
                    culprit.get("module") == module and len(ops) == 1 and operator in ops[0].partition("(")[0]
                )
                reproducers += bool(culprit.get("reproducer"))
                ratios.append(seconds / plain)
                call_ratios.append(seconds / call)
                rows.append(
                    (
                        model,
                        f"{module} {operator} {alteration}",
                        culprit.get("module"),
                        rights[-1],
                        f"{seconds:.0f}",
                        f"{plain:.0f}",
                    )
                )
                print(*rows[-1], file=sys.stderr)
    print_table(("model", "fault", "named", "right", "seconds", "plain conversion"), rows)
    totals = [
        ("the right module and operator", f"{sum(rights)} of {len(rights)}"),
        ("working reproducers", f"{reproducers} of {len(rights)}"),
        ("median time, in runs of a script that builds and converts the model", f"{statistics.median(ratios):.1f}"),
        ("median time, in calls of the converter", f"{statistics.median(call_ratios):.1f}"),
    ]
    print_table((f"`explain` through `{through}`", "result"), totals)
    return int(sum(rights) < 0.95 * len(rights) or statistics.median(ratios) > 4)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]) if sys.argv[1:2] in (["litert"], ["onnx"]) else __doc__)
