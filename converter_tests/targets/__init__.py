"""From a target as typed to its flow. Nothing here imports a converter or a runtime."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.artifact import Arithmetic, Precision
from ..core.case import Case, TargetSpec
from ..core.errors import UsageError, suggest
from ..core.files import shown
from ..core.model_settings import Weights
from ..core.syntax import format_value, parse_options
from .flow import Flow
from .registry import BY_SUFFIX, FLOWS, TORCH_ONNX, USERS

DEFAULT = "tflite"
BUILTIN = {flow.name: flow for flow in FLOWS}
PACKAGES = tuple(dict.fromkeys(package for flow in FLOWS for package in flow.packages))
_BY_NAME = {flow.name: flow for flow in (*FLOWS, *BY_SUFFIX.values())}


def default_converter() -> str:
    return "litert" if BUILTIN["tinynn"].missing() else "tinynn"


def flow_of(spec: TargetSpec) -> Flow:
    return USERS if spec.file else _BY_NAME[spec.name]


def needs_gpu(spec: TargetSpec) -> bool:
    flow = flow_of(spec)
    return flow.runtime.needs_gpu(flow.with_defaults(dict(spec.options)))


def is_reduced(spec: TargetSpec) -> bool:
    """Whether its options choose less precision than float32, for the file or for the arithmetic."""
    flow = flow_of(spec)
    options = flow.with_defaults(dict(spec.options))
    precision = Precision(options["precision"]) if flow.quantizer else Precision.FP32
    return precision is not Precision.FP32 or flow.runtime.arithmetic(options, precision) is not Arithmetic.FLOAT32


def may_shrink(case: Case) -> bool:
    """Whether a smaller input than the model's own may stand in: nobody has asked for these weights or this size.

    The budgets of reduced precision are for native sizes, and a dynamic axis is probed from its native length.
    """
    recipe = case.recipe
    is_zoo = case.model.source.takes_images and case.weights is Weights.CONDITIONED and case.procedure.converts
    is_chosen = recipe.native_size or recipe.checkpoint or recipe.input or recipe.input_shape or case.model.trained
    return is_zoo and not (is_chosen or is_reduced(case.target) or "dynamic" in dict(case.target.options))


def runs_tflite(spec: TargetSpec) -> bool:
    return flow_of(spec).runtime.suffix == ".tflite"


def runs_onnx(spec: TargetSpec) -> bool:
    """Whether it exports an ONNX file, and runs that with the file's own inputs and outputs."""
    exporters = [converter.module for converter in flow_of(spec).converters[:1]]
    return exporters == [TORCH_ONNX.module] and not runs_tflite(spec)


def _split(text: str) -> tuple[str, str, dict[str, Any]]:
    """The name, the user's file if any, and the options."""
    text = text.strip()
    match = re.fullmatch(r"(.+?\.py)(?::(\w+))?(?::(.*))?", text, flags=re.IGNORECASE)
    if match and "=" not in text.partition(".py")[0]:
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


def writer_of(suffix: str) -> str:
    """Return the first target that writes such files."""
    return next(flow.name for flow in FLOWS if flow.runtime.suffix == suffix)


def resolve(text: str, must_be_installed: bool = True, rewrites: bool = False) -> TargetSpec:
    """T as typed, with `tflite` replaced by its converter and options at their defaults dropped.

    With `rewrites`, the option `rewrite` is on unless the text turns it off.
    """
    name, file, options = _split(text)
    if file:
        if not os.path.isfile(file):
            raise UsageError(f"{shown(file)} does not exist")
        return make_spec(name, options, text, file)
    flow = BUILTIN[default_converter() if name == DEFAULT else name]
    options = flow.normalise({"rewrite": True, **options} if rewrites and "rewrite" in flow.options else options)
    problem = flow.missing(options) if must_be_installed else ""
    if problem:
        raise UsageError(f"target {flow.name} is unavailable: {problem}")
    return make_spec(flow.name, options, text)


def workarounds(spec: TargetSpec) -> list[TargetSpec]:
    """The same target with one option changed, which may avoid a fault. There are none in reduced precision."""
    flow = flow_of(spec)
    changed = (flow.normalise({**dict(spec.options), **options}) for options in flow.workarounds)
    others = [make_spec(spec.name, options, spec.typed) for options in changed]
    return [other for other in others if other.label != spec.label and not is_reduced(spec)]


def is_converted_file(name: str) -> bool:
    return Path(name).suffix.lower() in BY_SUFFIX


def spec_for_file(path: Path, options: dict[str, Any]) -> TargetSpec:
    """The stand-in target of `verify`."""
    flow = BY_SUFFIX.get(path.suffix.lower())
    if flow is None or not path.is_file():
        raise UsageError(f"{shown(path)} is not a file that `verify` can run: {', '.join(BY_SUFFIX)}")
    options = flow.normalise(options)
    problem = flow.missing(options)
    if problem:
        raise UsageError(problem)
    return make_spec(flow.name, options, flow.name)


@dataclass(frozen=True)
class Filter:
    """A blacklist entry's choice of targets."""

    names: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]

    def matches(self, spec: TargetSpec) -> bool:
        # What the converter fails on as it is says nothing about the model once it is rewritten.
        if spec.name not in self.names or (spec.rewrites and "rewrite" not in dict(self.options)):
            return False
        values = flow_of(spec).with_defaults(dict(spec.options))
        return all(key in values and values[key] == value for key, value in self.options)


def parse_filter(text: str) -> Filter:
    name, file, options = _split(text)
    names = ("litert", "tinynn") if name == DEFAULT else (name,)
    if not file:
        options = {key: BUILTIN[names[-1]].read_option(key, value) for key, value in options.items()}
    return Filter(names, tuple(options.items()))
