"""What a model remembers between calls: buffers that it writes to, and attributes that it sets."""

import enum
import types
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..core import recording

_DEPTH = 4  # of containers and plain objects below a module
_SMALL = 1 << 20  # values; a frozen parameter of at most this many may be state in disguise
_MACHINERY = frozenset(vars(nn.Module())) - {"_buffers", "_parameters"}
_OPAQUE = (nn.Module, type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType)


class Snapshot:
    """A model's state at one moment. Its trainable weights are not part of it."""

    def __init__(self, model: nn.Module, spare: Sequence[torch.Tensor] = ()) -> None:
        """The values of the tensors in `spare` are left out."""
        # Owners rather than their `__dict__`s, which a deep copy of the model would not carry along.
        self._holders: list[tuple[str, Any, Any]] = []
        self._tensors: list[tuple[str, torch.Tensor, torch.Tensor]] = []
        self._first_hook = RemovableHandle.next_id
        seen = set(map(id, spare))
        for name, module in model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                for key, buffer in module.named_buffers(recurse=False):
                    self._visit(_joined(name, key), buffer, seen, 0)
            else:
                self._hold(name, module, seen, 0)

    def _visit(self, name: str, value: Any, seen: set[int], depth: int) -> None:
        if id(value) in seen or depth > _DEPTH or isinstance(value, _OPAQUE):
            return
        if isinstance(value, torch.Tensor):
            weight = isinstance(value, nn.Parameter) and (value.requires_grad or value.numel() > _SMALL)
            if not weight and value.layout is torch.strided and not (value.is_quantized or value.is_meta):
                seen.add(id(value))
                self._tensors.append((name, value, value.detach().clone()))
        elif isinstance(value, tuple):
            for index, item in enumerate(value):
                self._visit(f"{name}.{index}", item, seen, depth + 1)
        elif isinstance(value, dict | list | deque | set) or is_plain_object(value):
            self._hold(name, value, seen, depth)

    def _hold(self, name: str, owner: Any, seen: set[int], depth: int) -> None:
        seen.add(id(owner))
        saved = _items(owner)
        self._holders.append((name, owner, saved))
        for key, item in saved.items():
            if not (isinstance(owner, nn.Module) and key in _MACHINERY):
                inner = name if key in ("_buffers", "_parameters") else _joined(name, key)
                self._visit(inner, item, seen, depth + 1)

    def changed(self) -> list[str]:
        """The dotted names of what is no longer as it was."""
        names = [name for name, tensor, saved in self._tensors if not _equal(tensor, saved)]
        for name, owner, saved in self._holders:
            now = _items(owner)
            keys = [key for key in {**saved, **now} if not _equal(saved.get(key, ...), now.get(key, ...))]
            names += [name] if keys and isinstance(owner, list | deque | set) else [_joined(name, key) for key in keys]
        return list(dict.fromkeys(names))

    @torch.no_grad()
    def restore(self) -> None:
        for _, owner, saved in self._holders:
            if isinstance(owner, nn.Module):
                self._drop_new_hooks(owner)
            now = _items(owner)
            if now.keys() != saved.keys() or any(now[key] is not item for key, item in saved.items()):
                contents = owner if isinstance(owner, dict | list | deque | set) else vars(owner)
                contents.clear()
                if isinstance(contents, list | deque):
                    contents.extend(saved.values())
                else:
                    contents.update(saved if isinstance(contents, dict) else saved.values())
        for _, tensor, saved in self._tensors:
            if not _equal(tensor, saved):
                if tensor.shape == saved.shape:
                    tensor.data.copy_(saved)  # in place, since other tensors may be views of it
                else:
                    tensor.data = saved.to(tensor.dtype, copy=True)
            if tensor.grad_fn and not saved.requires_grad and not tensor._is_view():
                tensor.detach_()  # a call with gradients has written to it

    def _drop_new_hooks(self, module: nn.Module) -> None:
        """A model may add hooks on its first call. Once it has forgotten that call, it would add them again."""
        for hooks in (module._forward_hooks, module._forward_pre_hooks):
            for number, hook in list(hooks.items()):
                home = getattr(getattr(hook, "func", hook), "__module__", None)
                if number >= self._first_hook and home != recording.__name__:  # which removes its own
                    del hooks[number]


def is_plain_object(value: Any) -> bool:
    """Loggers and the like lead to all of the program, and are no part of what the model computes."""
    library = type(value).__module__.partition(".")[0]
    return isinstance(getattr(value, "__dict__", None), dict) and library not in ("logging", "threading", "torch")


def _joined(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def _items(owner: Any) -> dict[Any, Any]:
    if isinstance(owner, list | deque | set):
        return dict(enumerate(owner))
    return dict(owner if isinstance(owner, dict) else vars(owner))


def _equal(before: Any, now: Any, depth: int = 0) -> bool:
    if before is now:
        return True
    if isinstance(before, torch.Tensor) and isinstance(now, torch.Tensor):
        if before.shape != now.shape or before.layout is not torch.strided or now.layout is not torch.strided:
            return False
        return bool(((before == now) | ((before != before) & (now != now))).all())
    if type(before) is not type(now):
        return False
    if isinstance(before, list | tuple) and depth < _DEPTH:
        return len(before) == len(now) and all(_equal(a, b, depth + 1) for a, b in zip(before, now, strict=True))
    return isinstance(before, int | float | str) and before == now
