"""onnx2tf, run as a program: from an ``.onnx`` file to a ``.tflite`` file."""

import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...core.artifact import NCHW, NHWC, Artifact, Port, TensorInfo
from ...core.errors import CaseError
from ..formats.onnx import tensors_of
from ..formats.tflite import Flatbuffer, read_flatbuffer, shape_of
from ..interface import Options, Workspace
from ..onnx2tf_program import program
from ..wiring import fitting_layouts

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_ERROR = re.compile(r"^(?:[\w.]*(?:Error|Exception)|ERROR): .*", re.MULTILINE)


def convert(artifact: Artifact, options: Options, workspace: Workspace) -> Artifact:
    path = workspace.folder / "model.tflite"
    inputs, _ = tensors_of(artifact.path)
    flags = ["--not_use_onnxsim", "--non_verbose"]
    if options["layout"] == NCHW and any(len(tensor.shape) > 2 for tensor in inputs):
        flags += ["--keep_ncw_or_nchw_or_ncdhw_input_names", *(one.name for one in inputs if len(one.shape) > 2)]
    # Our own packages must not reach its Python.
    environ = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    with tempfile.TemporaryDirectory(dir=workspace.folder) as scratch:
        done = subprocess.run(
            [str(program()), "-i", str(artifact.path.absolute()), "-o", ".", *flags],
            cwd=scratch,
            env={**environ, "ORT_DISABLE_TELEMETRY": "1", "TQDM_DISABLE": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        printed = _COLOUR.sub("", done.stdout)
        print(printed)
        written = Path(scratch, f"{artifact.path.stem}_float32.tflite")
        if done.returncode or not written.is_file():
            reason = [printed.strip().rpartition("\n")[2], *_ERROR.findall(printed)][-1]
            raise CaseError(f"onnx2tf ended with status {done.returncode}: {reason[:500]}")
        written.rename(path)
    file = read_flatbuffer(path)
    kept = [port for port in artifact.inputs if port.name in {tensor.name for tensor in inputs}]
    held = {port.name: port for port in _held(kept, file, "inputs", options["layout"])}
    return Artifact(
        path,
        tuple(held.get(port.name, replace(port, name_in_file="")) for port in artifact.inputs),
        _held(artifact.outputs, file, "outputs", options["layout"]),
        in_order=False,
    )


def _held(ports: Sequence[Port], file: Flatbuffer, side: str, usual: str) -> tuple[Port, ...]:
    """Return the ports with their names and layouts in the file. Only the shapes tell which onnx2tf has transposed."""
    indices = file.ports(side)
    in_order = [next(name for name, index in indices.items() if index == one) for one in getattr(file.main, side)]
    found = []
    for place, port in enumerate(ports):
        name = port.name if port.name in indices or place >= len(in_order) else in_order[place]
        if name not in indices:
            raise CaseError(f"the file has {len(indices)} {side}, and lacks {port.name}")
        fitting = fitting_layouts(port, TensorInfo(port.name, shape_of(file.main.tensors[indices[name]])))
        layout = NHWC if fitting == [NHWC] or (NHWC in fitting and usual == NHWC) else "".join(fitting[:1])
        found.append(replace(port, name_in_file=name, layout=layout))
    return tuple(found)
