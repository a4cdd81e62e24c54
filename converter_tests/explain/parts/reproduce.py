"""Converts a small PyTorch module, runs the result, and compares the two. It exits with 1 if that fails.

case.py holds the module and the options. The calls of the converter and the runtime are in adapters/targets.
"""

import importlib
import json
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent))

import case

from converter_tests.core.artifact import Port
from converter_tests.core.errors import describe, fault_of
from converter_tests.targets.interface import Model, Workspace
from converter_tests.targets.wiring import connect

HERE = Path(__file__).resolve().parent
DATA = torch.load(HERE / "data.pt", weights_only=True)
RECORD = Path(sys.argv[1]) if len(sys.argv) > 1 else None  # a folder, for a program that wants to know the outcome


class Wrapper(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = case.Part()
        for name, tensor in DATA["parameters"].items():
            self.model.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
        for name, tensor in DATA["buffers"].items():
            self.model.register_buffer(name, tensor)

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(*(x.clone() if case.WRITES_TO_INPUTS else x for x in inputs))


def record(stage: str, **facts: Any) -> str:
    if RECORD:
        (RECORD / "outcome.json").write_text(json.dumps({"stage": stage, **facts}))
    return stage


def difference(expected: Sequence[Sequence[np.ndarray]], actual: Sequence[Sequence[np.ndarray]]) -> str:
    if len(expected[0]) != len(actual[0]):
        return f"{len(actual[0])} outputs instead of {len(expected[0])}"
    if case.BUDGET_RULE:
        rule = importlib.import_module(case.BUDGET_RULE)
        names = [name for name, *_ in case.OUTPUTS]
        judgement = rule.judge_quantized(
            names, expected, actual, dict.fromkeys(names, case.MIN_SNR), rule.Rule(unordered=case.UNORDERED)
        )
        return "\n".join(finding.message for finding in judgement.findings if finding.severity == "fault")
    for index, atol in enumerate(case.ATOLS):
        wanted, got = (np.stack([outputs[index] for outputs in side]) for side in (expected, actual))
        got = got[..., 0] + 1j * got[..., 1] if wanted.dtype.kind == "c" and got.ndim > wanted.ndim else got
        if wanted.shape != got.shape or wanted.dtype.kind.replace("u", "i") != got.dtype.kind.replace("u", "i"):
            return f"output {index} is {got.dtype}{got.shape[1:]} instead of {wanted.dtype}{wanted.shape[1:]}"
        if case.UNORDERED:
            wanted = np.sort(wanted, axis=None)
            got = np.sort(got, axis=None)
        error = np.abs(got * 1.0 - wanted)
        if case.MIN_SNR is not None:
            snr = 10 * np.log10(len(wanted) * wanted.var(0).sum() / np.square(error).sum())
            if not snr >= case.MIN_SNR:
                return f"output {index} has an SNR of {snr:.1f} dB, under {case.MIN_SNR} dB"
        elif (wrong := ~np.isclose(got, wanted, case.RTOL * (wanted.dtype.kind in "fc"), atol, equal_nan=True)).any():
            at = np.unravel_index(np.argmax(np.where(wrong, error, 0)), wrong.shape)
            return f"output {index} differs in {wrong.sum()} of {wrong.size} values: {got[at]} instead of {wanted[at]}"
    return ""


@torch.no_grad()
def attempt(number: int) -> str:
    """What went wrong, or nothing."""
    samples = DATA["inputs"]
    options = dict(case.OPTIONS)
    tool = importlib.import_module
    make: Any = Wrapper if hasattr(case, "Part") else lambda: torch.jit.load(HERE / "traced.pt")
    module = make().eval()
    expected = [[y.numpy().copy() for y in module(*(x.clone() for x in sample))] for sample in samples]
    module = make().eval()
    # A fault in copying non-contiguous weights can depend on where the copies land, so each attempt has another heap.
    sizes = {x.nbytes for x in (*module.parameters(), *module.buffers()) if not x.is_contiguous() and x.nbytes < 65536}
    _held = [torch.empty(size, dtype=torch.uint8) for size in sizes for _ in range(197 * (number - 1))]
    inputs, outputs = (tuple(Port(*port) for port in side) for side in (case.INPUTS, case.OUTPUTS))
    example = tuple(x.clone() for x in DATA["example"])
    calibration = DATA["calibration"]
    model = Model(module, example, inputs, outputs, case.DYNAMIC_AXES, calibration)
    if case.USERS_CLASS:
        options["target"] = getattr(tool("converter"), case.USERS_CLASS)(**options["arguments"])
    artifact: Any = model
    stage = record("convert")
    try:
        for name in case.CONVERTERS:
            artifact = tool(name).convert(artifact, options, Workspace(HERE))
        if case.QUANTIZER:
            stage = record("quantize")
            artifact = tool(case.QUANTIZER).quantize(artifact.set_aside(), model, options, Workspace(HERE))
        stage = record("check")
        for name in case.CHECKERS:
            tool(name).check(artifact, options)
        stage = record("load")
        with tool(case.RUNTIME).open_file(artifact, options, case.THREADS) as file:
            runner = connect(file, artifact)
            stage = record("run")
            actual = []
            for sample in samples:
                if not case.KEEPS_STATE:
                    runner.reset()
                actual.append([np.array(y) for y in runner.run([x.numpy() for x in sample])])
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return f"{record(stage, fault=vars(fault_of(error)))}: {describe(error)}"
    problem = difference(expected[case.FIRST_COMPARED :], actual[case.FIRST_COMPARED :])
    if RECORD:
        for index, arrays in enumerate(actual):
            np.savez(RECORD / f"{index}.npz", *arrays)
    record("compare", differs=bool(problem))
    return problem and f"compare: {problem}"


if __name__ == "__main__":
    for number in range(1, case.ATTEMPTS + 1):  # some faults show on some conversions only
        failure = attempt(number)
        if failure:
            print(f"\nFAILED at {failure}\n(conversion {number})")
            sys.exit(1)
    print(f"PASSED {case.ATTEMPTS} conversions")
