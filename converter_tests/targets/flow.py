"""A target as plain data: which modules convert and run, their options, and what they need.

The parent works from this alone. Only workers import the modules.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

from ..core.artifact import Arithmetic, Precision
from ..core.environment import missing_extra
from ..core.errors import UsageError, suggest
from ..core.syntax import format_value
from .interface import Options


@dataclass(frozen=True)
class TargetOption:
    default: Any
    help: str
    choices: tuple[Any, ...] = ()
    kind: type = str  # where there are no choices: str, int, tuple, or Path for a JSON file
    per_tensor: bool = False  # it also takes a list of NAME:CHOICE, with a bare choice for the other tensors


def choice(help: str, *values: Any) -> TargetOption:
    """An option whose default is the first of its values."""
    return TargetOption(values[0], help, values)


@dataclass(frozen=True)
class Tool:
    """What converters and runtimes have in common."""

    module: str  # its name in ``converters`` or ``runtimes``
    # They must be installed, and reports give their versions. When their files change, earlier passes run again.
    packages: tuple[str, ...] = ()
    options: Mapping[str, TargetOption] = field(default_factory=dict)
    preload: tuple[str, ...] | None = None  # imported once, before workers fork. By default, the packages
    why_missing: Callable[[], str] | None = None  # why it cannot be used here. It replaces the search for the packages
    files: Callable[[], list[Path]] = list  # those of a program that it runs, which count as its packages' do


class Takes(Enum):
    """The modules that a converter can start from."""

    ANY = auto()
    EXPORTABLE = auto()  # by torch.export
    TRACEABLE = auto()  # by a tracer that knows only Python modules and whole scripts


@dataclass(frozen=True)
class Converter(Tool):
    """Its module is an `Exporter` if it comes first in its flow, and otherwise a `Compiler` or the `Quantizer`."""

    takes_other_options: bool = False  # it finds them in ``options["arguments"]``
    takes: Callable[[Options], Takes] = lambda options: Takes.ANY


@dataclass(frozen=True)
class Runtime(Tool):
    """Its module is a `FileOpener`."""

    extra: str = ""  # the one that installs all that its flows need
    suffix: str = ""  # of the files that it opens as they are. It is the runtime of `verify` for those
    inspector: str = ""  # a module in ``formats`` that is an `Inspector`
    tracer: str = ""  # a module in ``runtimes`` that is a `Tracer`
    plain: Options | None = None  # the options that turn its optimisations off, so that `explain` can place the blame
    plain_words: str = ""  # they complete "the same file is right ..."
    late_imports: Callable[[Options], tuple[str, ...]] = lambda options: ()  # large, and not needed before a file loads
    needs_gpu: Callable[[Options], bool] = lambda options: False
    arithmetic: Callable[[Options, Precision], Arithmetic] = lambda options, precision: Arithmetic.FLOAT32
    # Where the options or the file choose float16 or a GPU, those of the run that it is checked against.
    baseline: Callable[[Options, Precision], Options] = lambda options, precision: {}
    lacks: Callable[[Options], str] = lambda options: ""  # what these options need that the machine does not have

    @property
    def shows_layers(self) -> bool:
        return bool(self.tracer)


@dataclass(frozen=True)
class Flow:
    name: str
    summary: str
    converters: tuple[Converter, ...]
    runtime: Runtime
    quantizer: Converter | None = None  # it runs last, unless the option `precision` is fp32
    validate: Callable[[Options], None] = lambda options: None  # refuses a combination that cannot work
    cost: float = 1  # the time of its cases, against other flows'
    workarounds: tuple[Options, ...] = ()  # options that `explain` tries on a part that fails

    @property
    def tools(self) -> tuple[Tool, ...]:
        return *self.converters, self.runtime, *filter(None, [self.quantizer])

    @property
    def options(self) -> dict[str, TargetOption]:
        return {key: option for tool in self.tools for key, option in tool.options.items()}

    @property
    def packages(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(package for tool in self.tools for package in tool.packages))

    @property
    def preload(self) -> list[str]:
        return [name for tool in self.tools for name in (tool.packages if tool.preload is None else tool.preload)]

    def missing(self, options: Options | None = None) -> str:
        """Why the target cannot be used here, or nothing."""
        packages = dict.fromkeys(package for tool in self.tools if not tool.why_missing for package in tool.packages)
        reasons = [tool.why_missing() for tool in self.tools if tool.why_missing]
        reasons.append(self.runtime.lacks(self.with_defaults(options or {})))
        return "; ".join(filter(None, [*reasons, missing_extra(self.runtime.extra, *packages)]))

    def with_defaults(self, options: Options) -> dict[str, Any]:
        return {**{key: option.default for key, option in self.options.items()}, **options}

    def option_files(self, options: Options) -> dict[str, Path]:
        """The files that options name."""
        named = (key for key, option in self.options.items() if option.kind is Path and options.get(key))
        return {key: Path(options[key]).absolute() for key in named}

    def read_option(self, key: str, value: Any) -> Any:
        option = self.options.get(key)
        if option is None:
            if any(converter.takes_other_options for converter in self.converters):
                return value
            hint = suggest(key, self.options) or f" Its options are: {', '.join(self.options) or 'none'}"
            raise UsageError(f"target {self.name} has no option {key!r}.{hint}")
        if option.per_tensor and isinstance(value, tuple):
            items = [str(item).rpartition(":") for item in value]
            return tuple(f"{name}{colon}{self.read_option(key, word)}" for name, colon, word in items)
        if option.choices:
            by_text = {format_value(one): one for one in option.choices}
            text = format_value(value).lower()
            if text not in by_text:
                raise UsageError(f"{self.name}: {key} must be one of {', '.join(by_text)}, not {format_value(value)}")
            return by_text[text]
        if option.kind is tuple:
            return value if isinstance(value, tuple) else (value,)
        if option.kind is int and (type(value) is not int or value < 1):
            raise UsageError(f"{self.name}: {key} must be a positive whole number, not {format_value(value)}")
        return str(value) if option.kind is Path else value

    def normalise(self, options: Options) -> dict[str, Any]:
        """The options, checked, without those at their defaults."""
        read = {key: self.read_option(key, value) for key, value in options.items()}
        defaults = self.with_defaults({})
        for file in self.option_files(read).values():
            if not file.is_file():
                raise UsageError(f"{self.name}: {file} does not exist")
        self.validate(self.with_defaults(read))
        return {key: value for key, value in read.items() if key not in defaults or value != defaults[key]}
