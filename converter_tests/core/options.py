"""How a setting is declared. Its flag, its variable and its key in ``setup.cfg`` are all made from that one place."""

import dataclasses
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, StrEnum
from pathlib import Path
from typing import Any

from .errors import UsageError
from .files import shown
from .syntax import parse_bool, parse_sizes, split

# What stands between the values of a repeatable setting, in a variable or in setup.cfg.
LINES = "\n"
WORDS_OR_COMMAS = " \t\n,"


class Requires(Enum):
    """What a case must have for a setting to have any effect. The values complete "it needs ..."."""

    REDUCED = "a quantized target, such as tflite:precision=int8, or float16"
    QUANTIZED = "a quantized target"
    INT8 = "a target with precision=int8"
    IMAGES = "images in --input"
    NO_PROCESSOR = "a model without a processor of its own"
    NO_PROCESSED_INPUT = "a model without a processor of its own, or no --input"
    OPERATOR = "an operator, such as ops/add"
    MODEL = "a model, and not an operator"
    CHECKPOINT = "--checkpoint"
    LABELS = "--labels"
    TASK = "a quantized or float16 target, --input or --labels"


@dataclass(frozen=True)
class Form:
    """How one value is written."""

    metavar: str  # empty for a switch
    parse: Callable[[str], Any]
    show: Callable[[Any], str] = str  # the inverse of `parse`


@dataclass(frozen=True)
class Option:
    form: Form
    help: str
    commands: tuple[str, ...]  # those that have a flag for it
    separators: str = ""  # a repeatable setting has some
    commas_in_flag: bool = False  # one flag may hold several values too
    has_options: bool = False  # a value may end in ``:a=1,b=2``, whose commas separate no values
    requires: tuple[Requires, ...] = ()
    names_data: bool = (
        False  # it speaks of one model's weights, inputs or outputs, so `check` takes it only as a keyword
    )

    @property
    def repeatable(self) -> bool:
        return bool(self.separators)


def setting(default: Any, form: Form, help: str, commands: tuple[str, ...], **more: Any) -> Any:
    """Declare a field of `Settings`, `Recipe` or `Criteria` as a setting. The other keywords are those of `Option`."""
    metadata = {"option": Option(form, help, commands, **more)}
    if callable(default):
        return dataclasses.field(default_factory=default, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def options_of(*kinds: type) -> dict[str, Option]:
    """Return the settings that these dataclasses declare, by name."""
    fields = (field for kind in kinds for field in dataclasses.fields(kind))
    return {field.name: field.metadata["option"] for field in fields if "option" in field.metadata}


def as_flags(group: Any) -> list[str]:
    """Return the flags that give a dataclass of settings its values. Those at their defaults are left out."""
    defaults = type(group)()
    words = []
    for name, option in options_of(type(group)).items():
        value = getattr(group, name)
        flag = name.replace("_", "-")
        if value == getattr(defaults, name):
            continue
        if option.form is SWITCH:
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            values = value if option.repeatable else [value]
            words += [f"--{flag}={option.form.show(one)}" for one in values]
    return words


def text(metavar: str) -> Form:
    return Form(metavar, str)


def number(metavar: str, least: float = -math.inf, kind: type = float) -> Form:
    def parse(typed: str) -> Any:
        try:
            value = kind(typed)
            if math.isfinite(value) and value >= least:
                return value
        except (ValueError, OverflowError):
            pass
        what = "a whole number" if kind is int else "a number"
        bound = f" of at least {least:g}" if math.isfinite(least) else ""
        raise UsageError(f"expected {what}{bound}, not {typed!r}")

    return Form(metavar, parse)


def count(least: int) -> Form:
    return number("N", least, int)


def numbers(metavar: str, least: float = -math.inf) -> Form:
    def parse(typed: str) -> tuple[float, ...]:
        return tuple(map(number(metavar, least).parse, split(typed.strip("()[]"), ", ")))

    return Form(metavar, parse, _with_commas)


def choice(metavar: str, kind: type[StrEnum]) -> Form:
    def parse(typed: str) -> Any:
        if typed.lower() not in list(kind):
            raise UsageError(f"expected one of {', '.join(kind)}, not {typed!r}")
        return kind(typed.lower())

    return Form(metavar, parse)


def any_path(typed: str) -> Path:
    return Path(typed).expanduser().absolute()


def existing_path(typed: str) -> Path:
    if not any_path(typed).exists():
        raise UsageError(f"{typed} does not exist")
    return any_path(typed)


def existing(metavar: str) -> Form:
    return Form(metavar, existing_path, shown)


def _with_commas(values: tuple[object, ...]) -> str:
    return ",".join(map(str, values))


def _shard(typed: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,4})\s*/\s*([0-9]{1,4})", typed)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"expected I/N with I from 1 to N, such as 2/4, not {typed!r}")
    return int(match[1]), int(match[2])


def _image_size(typed: str) -> tuple[int, ...]:
    sizes = parse_sizes(typed)
    if len(sizes) > 2 or max(sizes) > 16384:
        raise UsageError(f"expected one size or HEIGHTxWIDTH, of at most 16384, not {typed!r}")
    return sizes if len(sizes) == 2 else sizes * 2


def _labels(typed: str) -> str | Path:
    return typed.lower() if typed.lower() in ("filename", "folder", "next") else existing_path(typed)


def by_output(form: Form) -> Form:
    """A value for one output, or without a name for the others."""

    def parse(typed: str) -> tuple[str, Any]:
        name, _, value = typed.rpartition("=")
        return name.strip(), form.parse(value.strip())

    def show(pair: tuple[str, Any]) -> str:
        name, value = pair
        return f"{name}={value:g}".lstrip("=") if isinstance(value, float) else f"{name}={value}".lstrip("=")

    return Form(f"[OUTPUT=]{form.metavar}", parse, show)


def _share(typed: str) -> float:
    share = float(number("SHARE", least=0).parse(typed.removesuffix("%"))) / (100 if typed.endswith("%") else 1)
    if share >= 1:
        raise UsageError(f"expected a share under 1, such as 0.02 or 2%, not {typed!r}")
    return share


def _function(typed: str) -> tuple[Path, str]:
    file, _, name = typed.rpartition(":")
    if not (file.endswith(".py") and name.isidentifier()):
        raise UsageError(f"expected FILE.py:NAME, not {typed!r}")
    return existing_path(file), name


SWITCH = Form("", parse_bool)
SHARD = Form("I/N", _shard)
IMAGE_SIZE = Form("HxW", _image_size, _with_commas)
LABELS = Form("SOURCE", _labels, shown)
SHARE = Form("SHARE", _share)
FUNCTION = Form("FILE.py:NAME", _function, lambda pair: f"{shown(pair[0])}:{pair[1]}")
