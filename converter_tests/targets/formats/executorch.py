"""What a ``.pte`` file holds: its method, and what that and its XNNPACK delegates say about its precision."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from executorch.exir import schema
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.tensor import get_scalar_type
from executorch.runtime import Runtime

from ...core.artifact import Precision, TensorInfo
from ...core.errors import CaseError, UsageError, some
from ...core.trace import Grid, ReducedConstant, Roundings, StoredWeights, with_scales
from ...core.trees import read_tree
from .xnnpack import BACKEND, Delegate

_QUANTIZED = "quantized_decomposed::"
_QUANTIZE = f"{_QUANTIZED}quantize_per_tensor"
_DEQUANTIZE = f"{_QUANTIZED}dequantize_per_tensor"
_WEIGHTED = ("aten::convolution", "aten::addmm", "aten::mm", "aten::linear")
_REDUCED_TYPES = ("int8", "uint8", "float16")


class Graph:
    """One method of a file. By default it is the only one, or else `forward`."""

    def __init__(self, file: Any, method: str) -> None:
        plans = {plan.name: plan for plan in file.program.execution_plan}
        name = method or (next(iter(plans)) if len(plans) == 1 else "forward")
        if name not in plans:
            raise UsageError(f"choose one of the file's methods with --signature: {some(plans)}")
        self.file = file
        self.plan = plans[name]
        self.values = [value.val for value in self.plan.values]
        calls = [instruction.instr_args for chain in self.plan.chains for instruction in chain.instructions]
        self._kernels = [
            (self.plan.operators[call.op_index].name, call.args)
            for call in calls
            if isinstance(call, schema.KernelCall)
        ]
        self._delegated = [call for call in calls if isinstance(call, schema.DelegateCall)]

    @functools.cached_property
    def delegates(self) -> dict[int, Delegate]:
        store = self.file.named_data
        named = {key: store.buffers[entry.buffer_index] for key, entry in store.pte_data.items()} if store else {}
        return {
            number: Delegate(self.file.program.backend_delegate_data[one.processed.index].data, named, number)
            for number, one in enumerate(self.plan.delegates)
            if one.id == BACKEND
        }

    def ends(self, side: str) -> dict[str, int]:
        """Return the places of the "inputs" or the "outputs" among the method's values, by name."""
        trees = self.plan.container_meta_type
        if side == "inputs":
            return dict(zip(_names(trees.encoded_inp_str, "input", skip=1), self.plan.inputs, strict=False))
        names = _names(trees.encoded_out_str, "output", skip=0)
        # An input that the model writes to comes back too, before the model's own outputs.
        ends = zip(names, self.plan.outputs[len(self.plan.outputs) - len(names) :], strict=True)
        return {name: place for name, place in ends if isinstance(self.values[place], schema.Tensor)}

    def tensors(self, side: str) -> tuple[TensorInfo, ...]:
        found = []
        for name, place in self.ends(side).items():
            held = self.values[place]
            order = tuple(held.dim_order)
            spread = [axis for axis in order if held.sizes[axis] > 1]
            found.append(
                TensorInfo(
                    name,
                    tuple(held.sizes),
                    _dtype(held),
                    is_bounded=bool(held.shape_dynamism),
                    memory_order=() if spread == sorted(spread) else order,
                )
            )
        return with_scales(found, self.ranges(side) if any("int" in one.dtype for one in found) else {})

    def varying_axes(self) -> list[tuple[str, int]]:
        """Return the axes of the inputs whose size the method asks for. The file does not list its dynamic ones."""
        names = {place: name for name, place in self.ends("inputs").items()}
        asked = (args for name, args in self._kernels if name == "aten::sym_size")
        return [(names[args[0]], self.values[args[1]].int_val) for args in asked if args[0] in names]

    def _is_stored(self, place: int) -> bool:
        value = self.values[place]
        if not isinstance(value, schema.Tensor) or value.allocation_info:
            return False
        is_beside = value.extra_tensor_info and value.extra_tensor_info.location == schema.TensorDataLocation.EXTERNAL
        return bool(value.data_buffer_idx or is_beside)

    def _casts(self, *kinds: str) -> Iterator[tuple[list[int], Grid]]:
        """Yield the arguments of each such cast of an activation that has a fixed scale, with its grid."""
        for name, args in self._kernels:
            if name in kinds and not self._is_stored(args[0]) and isinstance(self.values[args[1]], schema.Double):
                integers = self.values[args[-1] if name == _QUANTIZE else args[0]]
                yield args, Grid.of(self.values[args[1]].double_val, self.values[args[2]].int_val, _dtype(integers))

    def ranges(self, side: str) -> dict[str, Grid]:
        """What each of the "inputs" or "outputs" can represent, by name. A float one has its cast's range."""
        ends = self.ends(side)
        grids: dict[int, Grid | None] = {}
        for args, grid in self._casts(_QUANTIZE, _DEQUANTIZE):
            grids[args[0] if side == "inputs" else args[-1]] = grid
        for call in (call for call in self._delegated if call.delegate_index in self.delegates):
            for number, place in enumerate(call.args):
                if place in ends.values() and not grids.get(place):
                    grids[place] = self.delegates[call.delegate_index].grid_at(number)
        return {name: found for name, place in ends.items() if (found := grids.get(place))}

    def activation_grids(self) -> list[Grid]:
        delegated = (grid for delegate in self.delegates.values() for grid in delegate.result_grids())
        return [*(grid for _, grid in self._casts(_QUANTIZE)), *delegated]

    def _delegated_kinds(self) -> set[str]:
        return {value.kind for delegate in self.delegates.values() for value in delegate.values.values()}

    @property
    def precision(self) -> Precision:
        if self.activation_grids() or any(self._casts(_DEQUANTIZE)):
            return Precision.INT8
        kinds = self._delegated_kinds()
        if any(kind.startswith("q") for kind in kinds) or any(name.startswith(_QUANTIZED) for name, _ in self._kernels):
            return Precision.INT8_DYNAMIC
        has_halves = any(isinstance(value, schema.Tensor) and _dtype(value) == "float16" for value in self.values)
        return Precision.FP16 if has_halves or "fp16" in kinds else Precision.FP32

    @property
    def label(self) -> str:
        kinds = self._delegated_kinds()
        if not kinds & {"qcint4", "qbint4"}:
            return self.precision.value
        if self.precision is Precision.INT8:
            return "int8 with int4 weights"
        return "int4-blockwise" if "qbint4" in kinds else "int4-dynamic"

    def stored_shape(self, key: Any) -> tuple[int, ...]:
        return ()  # only a trace names tensors

    def float_ops(self) -> tuple[str, ...]:
        """The operators with weights that compute in float32."""
        counts = Counter(
            name for name, args in self._kernels if name in _WEIGHTED and _dtype(self.values[args[0]]) == "float32"
        )
        for delegate in self.delegates.values():
            counts.update(kind for kind, key in delegate.layers() if delegate.values[key].kind == "fp32")
        return tuple(f"{name} x{count}" for name, count in counts.most_common())

    def reduced_constants(self) -> list[ReducedConstant]:
        found = [
            ReducedConstant(place, f"constant {place}", math.prod(value.sizes))
            for place, value in enumerate(self.values)
            if self._is_stored(place) and _dtype(value) in _REDUCED_TYPES
        ]
        for number, delegate in self.delegates.items():
            found += [
                ReducedConstant((number, key), f"constant {key} of delegate {number}", math.prod(value.shape))
                for key, value in delegate.values.items()
                if value.bits or (value.constant and value.kind == "fp16")
            ]
        return found

    def roundings(self) -> Roundings | None:
        """Return None if the file stores reduced constants or computes in reduced precision."""
        halves = {
            place
            for place, one in enumerate(self.values)
            if isinstance(one, schema.Tensor) and _dtype(one) == "float16"
        }
        computing = (args for name, args in self._kernels if "copy" not in name)
        if self.reduced_constants() or any(halves.intersection(args) for args in computing):
            return None
        for delegate in self.delegates.values():
            results = (node.get("output_id") for kind, node in delegate.nodes if kind != "XNNConvert")
            if any(delegate.values[key].kind not in ("fp32", "int32") for key in results if key in delegate.values):
                return None
        return Roundings([], bool(halves) or "fp16" in self._delegated_kinds(), len(set(self.activation_grids())))


def _dtype(tensor: Any) -> str:
    return str(get_scalar_type(tensor.scalar_type)).removeprefix("torch.")


def _names(encoded: str, word: str, skip: int) -> list[str]:
    """The file names no tensor, but it has the keys of keyword arguments and of dicts. The rest are numbered."""
    numbers = itertools.count()
    keys = [path[skip:] for path in read_tree(encoded).paths()]
    return [".".join(map(str, key)) if key and None not in key else f"{word}_{next(numbers)}" for key in keys]


def read_graph(path: Path, signature: str = "") -> Graph:
    try:
        Runtime.get().load_program(path)  # it verifies the file, which the reader below does not
    except RuntimeError as error:
        raise CaseError(f"{path.name} is truncated or damaged, or not an ExecuTorch file: {error}") from error
    return Graph(deserialize_pte_binary(path.read_bytes()), signature)


def stored_weights(graph: Graph) -> Iterator[StoredWeights]:
    """Yield the weights of each layer that XNNPACK runs."""
    for delegate in graph.delegates.values():
        yield from delegate.stored_weights()
