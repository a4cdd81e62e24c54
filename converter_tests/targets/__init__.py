"""The registry of targets, and T as typed. Importing a target's module imports no converter."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.case import Case, TargetSpec
from ..core.errors import UsageError, suggest
from ..core.files import shown
from ..core.syntax import format_value, parse_options
from .backend import Backend
from .existing import ExistingOnnx, ExistingTFLite
from .litert import Litert
from .onnx import Onnx
from .tensorrt import TensorRT
from .tinynn import TinyNN
from .tvm import Tvm
from .user import UsersBackend

DEFAULT = "tflite"
BUILTIN: dict[str, type[Backend]] = {kind.name: kind for kind in (Litert, TinyNN, Onnx, Tvm, TensorRT)}
_OTHERS: dict[str, type[Backend]] = {kind.name: kind for kind in (ExistingTFLite, ExistingOnnx)}


def default_converter() -> str:
    return Litert.name if TinyNN.missing() else TinyNN.name


def backend_class(spec: TargetSpec) -> type[Backend]:
    return UsersBackend if spec.file else BUILTIN.get(spec.name) or _OTHERS[spec.name]


def create(case: Case) -> Backend:
    return backend_class(case.target)(case)


def _split(text: str) -> tuple[str, str, dict[str, Any]]:
    """The name, the user's file if any, and the options."""
    text = text.strip()
    if (
        match := re.fullmatch(r"(.+?\.py)(?::(\w+))?(?::(.*))?", text, flags=re.IGNORECASE)
        if "=" not in text.partition(".py")[0]
        else None
    ):
        if not match[2]:
            raise UsageError(f"name the converter's class too: {match[1]}:Class")
        file = os.path.abspath(Path(match[1]).expanduser())
        return f"{shown(file)}:{match[2]}", file, parse_options(match[3] or "")
    name, _, options = text.partition(":")
    name = name.strip().lower()
    if name != DEFAULT and name not in BUILTIN:
        known = [DEFAULT, *BUILTIN]
        raise UsageError(f"unknown target {name!r}.{suggest(name, known) or ' The targets are: ' + ', '.join(known)}")
    return name, "", parse_options(options)


def make_spec(name: str, options: dict[str, Any], typed: str, file: str = "") -> TargetSpec:
    ordered = tuple(sorted(options.items()))
    label = name + (":" + ",".join(f"{key}={format_value(value)}" for key, value in ordered) if ordered else "")
    return TargetSpec(name, ordered, label, typed, file)


def resolve(text: str, must_be_installed: bool = True) -> TargetSpec:
    """T as typed, with `tflite` replaced by its converter and options at their defaults dropped."""
    name, file, options = _split(text)
    if file:
        if not os.path.isfile(file):
            raise UsageError(f"{shown(file)} does not exist")
        return make_spec(name, options, text, file)
    backend = BUILTIN[default_converter() if name == DEFAULT else name]
    options = backend.normalise(options)
    if must_be_installed and (problem := backend.missing()):
        raise UsageError(f"target {backend.name} is unavailable: {problem}")
    return make_spec(backend.name, options, text)


def spec_for_file(path: Path, options: dict[str, Any]) -> TargetSpec:
    """The stand-in target of `verify`."""
    backend = _OTHERS.get(f"{path.suffix.lower().lstrip('.')}-file")
    if backend is None or not path.is_file():
        raise UsageError(f"{shown(path)} is not a .tflite or .onnx file")
    if problem := backend.missing():
        raise UsageError(problem)
    return make_spec(backend.name, backend.normalise(options), backend.name)


@dataclass(frozen=True)
class Filter:
    """A blacklist entry's choice of targets."""

    names: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]

    def matches(self, spec: TargetSpec) -> bool:
        if spec.name not in self.names:
            return False
        values = {**backend_class(spec).defaults(), **dict(spec.options)}
        return all(key in values and values[key] == value for key, value in self.options)


def parse_filter(text: str) -> Filter:
    name, file, options = _split(text)
    names = (Litert.name, TinyNN.name) if name == DEFAULT else (name,)
    if not file:
        options = {key: BUILTIN[names[-1]].read_option(key, value) for key, value in options.items()}
    return Filter(names, tuple(options.items()))
