"""TVM's Relax importer: from an ``.onnx`` file to a module that is compiled for the CPU."""

from dataclasses import dataclass, replace
from typing import Any

import onnx
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

from ...core.artifact import NHWC, Artifact
from ...core.errors import CaseError
from ..interface import Options, Workspace


@dataclass(frozen=True)
class RelaxBuild:
    executable: Any
    parameters: list[Any]  # to pass after the inputs
    imported: Any  # the module before its layout was changed
    module: Any
    weights: int  # how many the ONNX file has


def convert(artifact: Artifact, options: Options, workspace: Workspace) -> Artifact:
    model = onnx.load(str(artifact.path))
    weights = len(model.graph.initializer)
    imported = from_onnx(model, keep_params_in_input=not options["freeze_params"])
    imported, parameters = relax.frontend.detach_params(relax.transform.DecomposeOpsForInference()(imported))
    module = imported
    if options["layout"] == NHWC:
        module = relax.transform.ConvertLayout({"relax.nn.conv2d": ["NHWC", "OHWI"]})(imported)
    executable = tvm.compile(module, target="llvm")
    return replace(artifact, compiled=RelaxBuild(executable, parameters.get("main", []), imported, module, weights))


def check(artifact: Artifact, options: Options) -> None:
    compiled = artifact.compiled
    layout = options["layout"]
    convolutions = [str(call.attrs.data_layout).lower() for call in _calls(compiled.module, "relax.nn.conv2d")]
    stray = len(convolutions) - convolutions.count(layout)
    if stray:
        raise CaseError(f"layout={layout} did not take effect on {stray} of {len(convolutions)} convolutions")
    added = len(_calls(compiled.module, "relax.permute_dims")) - len(_calls(compiled.imported, "relax.permute_dims"))
    if (added > 0) != (layout == NHWC and bool(convolutions)):
        raise CaseError(f"layout={layout} added {added} layout transforms for {len(convolutions)} convolutions")
    arguments = [argument.name for argument in compiled.module["main"].params]
    names = arguments[int(compiled.imported["main"].attrs["num_input"]) :]
    if options["freeze_params"] and names:
        raise CaseError(f"freeze_params=true left {len(names)} parameters, such as {names[0]}")
    if not options["freeze_params"] and compiled.weights and not (names and all(names)):
        raise CaseError(f"freeze_params=false left none of {compiled.weights} weights as a named parameter")


def _calls(module: Any, operator: str) -> list[Any]:
    """The main function's calls of one operator."""
    nodes: list[Any] = []
    relax.analysis.post_order_visit(module["main"], nodes.append)
    return [node for node in nodes if isinstance(node, relax.Call) and getattr(node.op, "name", "") == operator]
