"""The interface between the pipeline and a converter with its runtime. Users' converters have a smaller one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from ..core.case import Case, Precision
from ..core.errors import UsageError, suggest
from ..core.result import TensorInfo
from ..core.syntax import format_value

if TYPE_CHECKING:
    import numpy as np

    from ..worker.flat import Flat, Tensors
    from ..worker.subject import Subject


@dataclass(frozen=True)
class TargetOption:
    default: Any
    help: str
    choices: tuple[Any, ...] = ()
    kind: type = str  # where there are no choices


def switch(default: bool, help: str) -> TargetOption:
    return TargetOption(default, help, (default, not default))


@dataclass(frozen=True)
class Runner:
    """A loaded file. It takes and returns arrays in PyTorch's order and layout."""

    run: Callable[[Sequence[np.ndarray]], Sequence[Any]]
    inputs: tuple[TensorInfo, ...] = ()
    outputs: tuple[TensorInfo, ...] = ()
    reset: Callable[[], None] = lambda: None  # forgets the state that calls have left in the file
    lacks: tuple[int, ...] = ()  # the positions of the model's inputs that the file does not have


@dataclass(frozen=True)
class Script:
    """A target's share of a reproducer: a template in ``explain/templates``, and the values that it uses."""

    template: str
    values: Mapping[str, Any]


class Backend:
    """One instance serves one conversion, so `convert` may leave behind what `load` needs."""

    name: ClassVar[str]
    summary: ClassVar[str]
    OPTIONS: ClassVar[Mapping[str, TargetOption]] = {}
    passes_options_on: ClassVar[bool] = False  # unknown options go to the converter
    preload: ClassVar[tuple[str, ...]] = ()  # imported once, before workers fork
    preload_runtime: ClassVar[tuple[str, ...]] = ()  # likewise, but not needed before the load stage
    editable: ClassVar[tuple[str, ...]] = ()  # packages whose files, not just versions, decide whether a pass holds
    gpus: ClassVar[int] = 0

    def __init__(self, case: Case) -> None:
        self.case = case
        self.options: dict[str, Any] = {**self.defaults(), **dict(case.target.options)}
        self.precision = Precision.FP32

    @classmethod
    def missing(cls) -> str:
        """Why the target cannot be used here, or nothing."""
        return ""

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return {key: option.default for key, option in cls.OPTIONS.items()}

    @classmethod
    def option_files(cls, options: Mapping[str, Any]) -> list[Path]:
        """The files that the options name."""
        return [
            Path(value).absolute()
            for key, value in options.items()
            if key in cls.OPTIONS and cls.OPTIONS[key].kind is Path
        ]

    @classmethod
    def export_options(cls, options: Mapping[str, Any]) -> tuple[Any, ...] | None:
        """Equal for targets whose conversion starts with the same export. None where there is nothing to share."""
        return None

    @classmethod
    def read_option(cls, key: str, value: Any) -> Any:
        option = cls.OPTIONS.get(key)
        if option is None:
            if cls.passes_options_on:
                return value
            hint = suggest(key, cls.OPTIONS) or f" Its options are: {', '.join(cls.OPTIONS)}"
            raise UsageError(f"target {cls.name} has no option {key!r}.{hint}")
        if option.choices:
            by_text = {format_value(choice): choice for choice in option.choices}
            if (text := format_value(value).lower()) not in by_text:
                raise UsageError(f"{cls.name}: {key} must be one of {', '.join(by_text)}, not {format_value(value)}")
            return by_text[text]
        if option.kind is tuple:
            return value if isinstance(value, tuple) else (value,)
        if option.kind is int and (type(value) is not int or value < 1):
            raise UsageError(f"{cls.name}: {key} must be a positive whole number, not {format_value(value)}")
        return str(value) if option.kind is Path else value

    @classmethod
    def normalise(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options, checked, without those at their defaults."""
        read = {key: cls.read_option(key, value) for key, value in options.items()}
        defaults = cls.defaults()
        for file in cls.option_files(read):
            if not file.is_file():
                raise UsageError(f"{cls.name}: {file} does not exist")
        cls.validate({**defaults, **read})
        return {key: value for key, value in read.items() if key not in defaults or value != defaults[key]}

    @classmethod
    def validate(cls, options: Mapping[str, Any]) -> None:
        """Refuse a combination of options that cannot work."""

    @property
    def needs_calibration(self) -> bool:
        return False

    def dynamic_axes(self, model: Flat, example: Tensors) -> dict[int, dict[int, str]]:
        """For each input's position, the axes whose size may vary, with their names."""
        return {}

    def convert(self, model: Flat, example: Tensors, folder: Path) -> Path:
        raise NotImplementedError

    def quantize(self, subject: Subject, float_file: Path) -> Path:
        """Called unless `precision` is FP32."""
        raise NotImplementedError

    def check(self, path: Path) -> None:
        """Raise if the file is malformed, or is not what the options asked for."""

    def load(self, path: Path) -> Runner:
        raise NotImplementedError

    def load_plainly(self, path: Path) -> tuple[str, Runner] | None:
        """The same file without the runtime's optimisations, and a phrase that says how."""
        return None

    def script(self) -> Script | None:
        return None
