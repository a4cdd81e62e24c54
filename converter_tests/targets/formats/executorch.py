"""A ``.pte`` file in its own terms: one method, with its inputs and outputs."""

import itertools
from pathlib import Path
from typing import Any

from executorch.exir import schema
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.tensor import get_scalar_type
from executorch.runtime import Runtime

from ...core.artifact import TensorInfo
from ...core.errors import CaseError, UsageError, some
from ...core.trees import read_tree


class PteMethod:
    """One method of a file. By default it is the only one, or else `forward`."""

    def __init__(self, file: Any, method: str) -> None:
        plans = {plan.name: plan for plan in file.program.execution_plan}
        name = method or (next(iter(plans)) if len(plans) == 1 else "forward")
        if name not in plans:
            raise UsageError(f"choose one of the file's methods with --signature: {some(plans)}")
        self.file = file
        self.plan = plans[name]
        self.values = [value.val for value in self.plan.values]
        instructions = (one.instr_args for chain in self.plan.chains for one in chain.instructions)
        self.calls = [call for call in instructions if isinstance(call, schema.KernelCall | schema.DelegateCall)]

    def name_of(self, call: Any) -> str:
        """Return the kernel or the delegate that a call runs."""
        if isinstance(call, schema.KernelCall):
            return str(self.plan.operators[call.op_index].name)
        return str(self.plan.delegates[call.delegate_index].id)

    def ports(self, side: str) -> dict[str, int]:
        """Return the places of the "inputs" or the "outputs" among the method's values, by name."""
        trees = self.plan.container_meta_type
        if side == "inputs":
            return dict(zip(_names(trees.encoded_inp_str, "input", skip=1), self.plan.inputs, strict=False))
        names = _names(trees.encoded_out_str, "output", skip=0)
        # An input that the model writes to comes back too, before the model's own outputs.
        named = zip(names, self.plan.outputs[len(self.plan.outputs) - len(names) :], strict=True)
        return {name: place for name, place in named if isinstance(self.values[place], schema.Tensor)}

    def tensors(self, side: str) -> tuple[TensorInfo, ...]:
        found = []
        for name, place in self.ports(side).items():
            held = self.values[place]
            order = tuple(held.dim_order)
            spread = [axis for axis in order if held.sizes[axis] > 1]
            found.append(
                TensorInfo(
                    name,
                    tuple(held.sizes),
                    dtype_of(held),
                    is_bounded=bool(held.shape_dynamism),
                    memory_order=() if spread == sorted(spread) else order,
                )
            )
        return tuple(found)

    def varying_axes(self) -> list[tuple[str, int]]:
        """Return the axes of the inputs whose size the method asks for. The file does not list its dynamic ones."""
        names = {place: name for name, place in self.ports("inputs").items()}
        asked = (call.args for call in self.calls if self.name_of(call) == "aten::sym_size")
        return [(names[args[0]], self.values[args[1]].int_val) for args in asked if args[0] in names]


def dtype_of(tensor: Any) -> str:
    return str(get_scalar_type(tensor.scalar_type)).removeprefix("torch.")


def _names(encoded: str, word: str, skip: int) -> list[str]:
    """The file names no tensor, but it has the keys of keyword arguments and of dicts. The rest are numbered."""
    numbers = itertools.count()
    keys = [path[skip:] for path in read_tree(encoded).paths()]
    return [".".join(map(str, key)) if key and None not in key else f"{word}_{next(numbers)}" for key in keys]


def read_method(path: Path, signature: str = "") -> PteMethod:
    try:
        Runtime.get().load_program(path)  # it verifies the file, which the reader below does not
    except RuntimeError as error:
        raise CaseError(f"{path.name} is truncated or damaged, or not an ExecuTorch file: {error}") from error
    return PteMethod(deserialize_pte_binary(path.read_bytes()), signature)
