"""The wrapper that every converter gets: tensors in, tensors out.

Objects that hold tensors, such as a transformer's cache, count as containers among the inputs and outputs.
"""

import contextlib
import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from ..core.errors import CaseError, NoOutputs, UsageError
from ..sources.built import Call
from .state import Snapshot, is_plain_object

Tensors = tuple[torch.Tensor, ...]
Mode = Callable[[], contextlib.AbstractContextManager[Any]]
_Item = TypeVar("_Item")
MAX_NESTING = 32
_DEPTH = 4  # of objects in objects


def named_leaves(value: Any, name: str = "", depth: int = 0, in_objects: bool = True) -> Iterator[tuple[str, Any]]:
    """Everything inside nested tuples, lists, dicts, dataclasses and objects, by dotted name. None is left out."""
    if depth > MAX_NESTING:
        raise CaseError(f"the output is nested deeper than the limit of {MAX_NESTING}")
    items: Any
    if isinstance(value, Mapping):
        items = value.items()
    elif dataclasses.is_dataclass(value):
        items = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    elif isinstance(value, tuple | list):
        items = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    elif in_objects and (fields := _tensor_fields(value)):
        items = fields.items()
    else:
        if value is not None:
            yield name, value
        return
    for key, item in items:
        yield from named_leaves(item, f"{name}.{key}" if name else str(key), depth + 1, in_objects)


def tensors_in(value: Any) -> Tensors:
    return tuple(leaf for _, leaf in named_leaves(value) if isinstance(leaf, torch.Tensor))


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A copy that shares nothing with the model."""
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach().resolve_conj()
    return np.array((tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(), order="C")


def _unique(names: Sequence[str], taken: Sequence[str] = ()) -> tuple[str, ...]:
    seen = list(taken)
    for name in names:
        while name in seen:
            name += "_"
        seen.append(name)
    return tuple(seen[len(taken) :])


class Flat(nn.Module):
    """Calls `model` as in an example call, with the example's tensors replaced by its own arguments."""

    def __init__(self, model: nn.Module, example: Call) -> None:
        super().__init__()
        self.model = model
        self.training = False
        self.copies_inputs = False  # set when the model turns out to write to an input
        self.output_names: tuple[str, ...] = ()
        self.selected: tuple[int, ...] | None = None  # the places of the outputs that it returns, if not all
        self.around: Callable[[Callable[[], Any]], Any] | None = None  # it makes each call of the model, if it is set
        self.in_objects: set[str] = set()  # the inputs and outputs that an object holds, as a cache does
        self.ignored: tuple[str, ...] = ()
        self.initial: Snapshot | None = None  # the state to return to after each evaluation
        self.changed: dict[str, None] = {}  # the names of what evaluations have changed in it
        self.state: tuple[str, ...] = ()  # those names, once they are known to affect the outputs
        paths, self._spec = pytree.tree_flatten_with_path(open_objects(example))
        self._slots = [index for index, (_, leaf) in enumerate(paths) if isinstance(leaf, torch.Tensor)]
        self._constants = [None if isinstance(leaf, torch.Tensor) else leaf for _, leaf in paths]
        self.input_names = _unique([self._input_name(paths[index][0]) for index in self._slots])
        plain = {pytree.keystr(path) for path, _ in pytree.tree_flatten_with_path(example)[0]}
        slots = zip(self.input_names, self._slots, strict=True)
        self.in_objects.update(name for name, index in slots if pytree.keystr(paths[index][0]) not in plain)
        self._has_objects = bool(self.in_objects)

    def _input_name(self, path: Sequence[Any]) -> str:
        keys = [next(getattr(key, kind) for kind in ("idx", "key", "name") if hasattr(key, kind)) for key in path]
        if keys[0] == 0:
            names = positional_names(self.model)
            keys[1] = names[keys[1]] if keys[1] < len(names) else f"input_{keys[1]}"
        return re.sub(r"\W", "_", "_".join(map(str, keys[1:])))

    def flatten(self, call: Call) -> Tensors:
        leaves, spec = pytree.tree_flatten(open_objects(call))
        others = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        if spec != self._spec or others != self._constants:
            raise UsageError("the inputs differ from one another in more than their tensors' values")
        return tuple(leaves[index].detach().cpu() for index in self._slots)

    def nested(self, *tensors: torch.Tensor) -> Any:
        """The model's own output."""
        leaves = list(self._constants)
        for index, tensor in zip(self._slots, tensors, strict=True):
            leaves[index] = tensor.clone() if self.copies_inputs else tensor
        call = pytree.tree_unflatten(leaves, self._spec)
        args, kwargs = close_objects(call) if self._has_objects else call
        return self.around(lambda: self.model(*args, **kwargs)) if self.around else self.model(*args, **kwargs)

    def forward(self, *tensors: torch.Tensor) -> Tensors:
        return self._chosen(tensors_in(self.nested(*tensors)))

    def select(self, places: Sequence[int]) -> None:
        """From now on, return only these of the model's outputs."""
        self.selected = tuple(places)
        self.output_names = self._chosen(self.output_names) if self.output_names else ()

    def _chosen(self, outputs: Sequence[_Item]) -> tuple[_Item, ...]:
        return tuple(outputs if self.selected is None else (outputs[place] for place in self.selected))

    @contextlib.contextmanager
    def called(self, after: Sequence[Tensors] = ()) -> Iterator[None]:
        """For whatever calls the model: one with state first gets the calls in `after`, and is reset at the end."""
        try:
            for sample in after if self.state else ():
                self.call(sample)
            yield
        finally:
            if self.initial:
                self.changed.update(dict.fromkeys(self.initial.changed()))
                self.initial.restore()

    def evaluate(
        self, tensors: Tensors, after: Sequence[Tensors] = (), mode: Mode = contextlib.nullcontext
    ) -> list[np.ndarray]:
        """The outputs of one call, made within `mode()`."""
        with self.called(after):
            return self.call(tensors, mode)

    def evaluate_each(self, calls: Sequence[Tensors], mode: Mode = contextlib.nullcontext) -> list[list[np.ndarray]]:
        """Return the outputs for each call. With state they are consecutive calls, and otherwise separate ones."""
        return self.evaluate_calls(calls, mode) if self.state else [self.evaluate(call, mode=mode) for call in calls]

    def evaluate_calls(self, calls: Sequence[Tensors], mode: Mode = contextlib.nullcontext) -> list[list[np.ndarray]]:
        """The outputs of consecutive calls, with no reset between them."""
        with self.called():
            return [self.call(tensors, mode) for tensors in calls]

    @torch.no_grad()
    def call(self, tensors: Tensors, mode: Mode = contextlib.nullcontext) -> list[np.ndarray]:
        """Run eagerly on copies, and learn the outputs' names. Its state stays as the call leaves it."""
        copies = [tensor.clone() for tensor in tensors]
        versions = [copy._version for copy in copies]
        with mode():
            result = self.nested(*copies)
        leaves = list(named_leaves(result))
        self.copies_inputs |= versions != [copy._version for copy in copies]
        outputs = self._chosen([(name, leaf) for name, leaf in leaves if isinstance(leaf, torch.Tensor)])
        self.ignored = tuple(name or "output" for name, leaf in leaves if not isinstance(leaf, torch.Tensor))
        if not outputs:
            raise NoOutputs("the model returns no tensor, so there is nothing to compare")
        if not self.output_names:
            names = [f"output_{name}" if name[:1].isdigit() else name or "output" for name, _ in outputs]
            # Siblings keep a common parent, by which rows that belong together are known.
            self.output_names = _unique(names, self.input_names)
            plain = dict(named_leaves(result, in_objects=False))
            pairs = zip(self.output_names, outputs, strict=True)
            self.in_objects.update(name for name, (place, _) in pairs if place not in plain)
        elif len(outputs) != len(self.output_names):
            raise CaseError("the number of the model's outputs depends on its input, which no converted file can do")
        return [to_numpy(leaf) for _, leaf in outputs]


def positional_names(model: nn.Module, required: bool = False) -> list[str]:
    try:
        parameters = inspect.signature(model.forward).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD and not (required and p.default is not p.empty)
    ]


def _tensor_fields(value: Any, depth: int = 0) -> dict[str, Any]:
    """The public attributes that hold tensors. Nothing, unless it is a plain object."""
    if callable(value) or depth > _DEPTH or not is_plain_object(value):
        return {}
    return {
        name: item
        for name, item in vars(value).items()
        if not name.startswith("_")
        and any(isinstance(leaf, torch.Tensor) or _tensor_fields(leaf, depth + 1) for leaf in pytree.tree_leaves(item))
    }


@dataclass(frozen=True)
class _ObjectSpec:
    """What an object is besides its tensors. The first example's stands for every example's."""

    kind: Any
    names: tuple[str, ...]
    others: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ObjectSpec) and (self.kind, self.names) == (other.kind, other.names)

    def __hash__(self) -> int:
        return hash((self.kind, self.names))


@dataclass(frozen=True)
class _OpenedObject:
    spec: _ObjectSpec
    fields: list[Any]


pytree.register_pytree_node(
    _OpenedObject,
    lambda node: (node.fields, node.spec),
    lambda fields, spec: _OpenedObject(spec, list(fields)),
    flatten_with_keys_fn=lambda node: (
        list(zip(map(pytree.GetAttrKey, node.spec.names), node.fields, strict=True)),
        node.spec,
    ),
)


def open_objects(value: Any, depth: int = 0) -> Any:
    """With such objects in a form that pytrees see into."""

    def open_one(leaf: Any) -> Any:
        fields = _tensor_fields(leaf, depth)
        if not fields:
            return leaf
        others = {name: item for name, item in vars(leaf).items() if name not in fields}
        return _OpenedObject(
            _ObjectSpec(type(leaf), tuple(fields), others), open_objects(list(fields.values()), depth + 1)
        )

    return pytree.tree_map(open_one, value)


def close_objects(value: Any) -> Any:
    """The inverse of `open_objects`. The objects are new, since a call may change them."""

    def close_one(leaf: Any) -> Any:
        if not isinstance(leaf, _OpenedObject):
            return leaf
        made = object.__new__(leaf.spec.kind)
        vars(made).update(pytree.tree_map(lambda item: item, leaf.spec.others))
        vars(made).update(zip(leaf.spec.names, close_objects(leaf.fields), strict=True))
        return made

    return pytree.tree_map(close_one, value, is_leaf=lambda node: isinstance(node, _OpenedObject))
