"""What the user asked for: flags, then ``CONVERTER_TESTS_<NAME>``, then ``setup.cfg``, validated in one place."""

import configparser
import contextlib
import dataclasses
import difflib
import fnmatch
import glob
import itertools
import os
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from .. import targets
from ..core import options, resources
from ..core.artifact import Precision
from ..core.case import Case, ModelRef
from ..core.errors import UsageError, suggest
from ..core.files import read_text, shown
from ..core.model_settings import Criteria, Recipe
from ..core.options import LINES, SWITCH, WORDS_OR_COMMAS, Form, Requires, options_of, setting
from ..core.syntax import split, unquote, with_their_options

PREFIX = "CONVERTER_TESTS_"
SECTION = "converter_tests"
_CONFIG = Path("setup.cfg")
_SELECTING = ("run", "onnx-data")
_RUNNING = (*_SELECTING, "explain")
_CONVERTING = (*_RUNNING, "convert")
_WITH_WORKERS = (*_CONVERTING, "verify", "list")
_Group = TypeVar("_Group", Recipe, Criteria)


def is_ci(environ: Mapping[str, str] = os.environ) -> bool:
    return (environ.get("IS_CI", "").strip() or environ.get("CI", "")).strip().lower() in ("1", "true", "yes")


@dataclass(frozen=True)
class Settings:
    """The settings of a run, and the layers from which each model's own are drawn."""

    models: tuple[str, ...] = setting(
        (), options.text("MODEL"), "The models to take when none is named.", (), separators=WORDS_OR_COMMAS
    )
    target: tuple[str, ...] = setting(
        ("tflite",),
        options.text("T"),
        "NAME[:option=value,...] or file.py:Class. Repeatable. Default: tflite.",
        (*_CONVERTING, "list"),
        separators=WORDS_OR_COMMAS,
        has_options=True,
    )
    jobs: int | None = setting(
        None, options.count(least=1), "Cases at once. Default: as many as cores and memory allow.", _RUNNING
    )
    memory: float | None = setting(
        None, options.number("GIB", least=0.5), "Memory that running cases may share. Default: what is free.", _RUNNING
    )
    timeout: float = setting(
        1800, options.number("SECONDS", least=0.1), "Time limit of one case. Default: 1800.", _WITH_WORKERS
    )
    out: Path = setting(
        lambda: options.any_path("out"),
        Form("DIR", options.any_path),
        "The output folder. Default: out.",
        (*_WITH_WORKERS, "draft-blacklist"),
    )
    force: bool = setting(False, SWITCH, "Run cases that have already passed.", _SELECTING)
    keep: bool = setting(False, SWITCH, "Keep the converted files of passing cases.", _SELECTING)
    save_data: bool = setting(
        False,
        SWITCH,
        "Keep the TFLite or ONNX file with its inputs and expected outputs.",
        ("run", "verify", "convert"),
    )
    shard: tuple[int, int] | None = setting(
        None, options.SHARD, "Run the I-th of N balanced parts of the selection.", (*_SELECTING, "list")
    )
    blacklist: Path | None = setting(
        None, options.existing("FILE"), "Default: blacklist.yaml here, or else the package's own.", (*_RUNNING, "list")
    )
    audit_blacklist: bool = setting(
        False, SWITCH, "Run the blacklisted cases, and fail on entries that are untrue.", ("run",)
    )
    ray: str = setting("", options.text("ADDRESS"), "Run the cases on this Ray cluster.", ("run",))
    ship: tuple[Path, ...] = setting(
        (),
        options.existing("PATH"),
        "A file or folder that models read on Ray's nodes. Repeatable.",
        ("run",),
        separators=LINES,
    )
    budget: float = setting(
        900,
        options.number("SECONDS", least=0),
        "Time limit of the search. Default: 900.",
        ("explain", "convert", "run"),
    )
    repeats: int = setting(
        3, options.count(least=1), "Conversions before a part counts as sound. Default: 3.", ("explain",)
    )
    factor: float = setting(
        10, options.number("X", least=1), "Growth of an error that counts as a regression. Default: 10.", ("diff",)
    )
    snr_drop: float = setting(
        3, options.number("DB", least=0), "Drop in SNR that counts as a regression. Default: 3.", ("diff",)
    )
    ci: bool = False
    general: Mapping[str, Any] = field(default_factory=dict)
    sections: Sequence[tuple[str, Mapping[str, Any]]] = ()
    overrides: Mapping[str, Any] = field(default_factory=dict)

    @property
    def workers(self) -> int:
        return self.jobs or (1 if self.ci else resources.cores())

    def for_model(self, kind: type[_Group], model: ModelRef) -> _Group:
        values = dict(self.general)
        for pattern, section in self.sections:
            if section_matches(pattern, model):
                values.update(section)
        return kind(**_taken_by(kind, {**values, **self.overrides}))


MODEL_OPTIONS = options_of(Recipe, Criteria)
OPTIONS = options_of(Settings, Recipe, Criteria)


def section_matches(pattern: str, model: ModelRef) -> bool:
    """A file stands for all its models, however its path is spelled."""
    patterns = [pattern]
    file = re.fullmatch(r"(.+?\.py)(:.*)?", pattern, flags=re.IGNORECASE)
    if file:
        path = shown(os.path.abspath(os.path.expanduser(file[1])))
        patterns += [one + (file[2] or ":*") for one in (path, glob.escape(path))] + [path]
    for one, name in itertools.product(patterns, (model.name, model.short_name)):
        with contextlib.suppress(re.error):
            if one == name or fnmatch.fnmatchcase(name, one) or re.fullmatch(one, name):
                return True
    return False


def _taken_by(kind: type, values: Mapping[str, Any]) -> dict[str, Any]:
    return {f.name: values[f.name] for f in dataclasses.fields(kind) if f.name in values}


def load_settings(flags: Mapping[str, Any] | None = None) -> Settings:
    """`flags` holds text as typed: a list for a repeatable flag, and None for one not given."""
    general, sections = _read_config(_CONFIG)
    overrides = {}
    for key, value in os.environ.items():
        if not value.strip():
            continue
        if key.startswith(PREFIX):
            name = key.removeprefix(PREFIX).lower()
            overrides[name] = _parse(name, value, key)
        elif _resembles_ours(key):
            _refuse_variable(key)
    for name, value in (flags or {}).items():
        if value is not None and value != []:
            overrides[name] = _parse(name, value, "--" + name.replace("_", "-"))
    chosen = _taken_by(Settings, {**general, **overrides})
    return Settings(**chosen, ci=is_ci(), general=general, sections=sections, overrides=overrides)


def _resembles_ours(title: str) -> bool:
    """Whether our name stands anywhere in it, with a slip or two, and whatever its case and punctuation."""
    letters = re.sub("[^a-z]", "", title.lower())
    ours = SECTION.replace("_", "")
    pieces = [letters[start : start + len(ours)] for start in range(len(letters))]
    return bool(difflib.get_close_matches(ours, pieces, cutoff=0.8))


def _refuse_variable(key: str) -> None:
    """It is meant for us if it also ends in one of our settings."""
    names = [name for name in OPTIONS if key.lower().replace("-", "_").endswith(f"_{name}")]
    if names:
        raise UsageError(f"the variable {key} is not a setting. Did you mean {PREFIX}{max(names, key=len).upper()}?")


def _parse(name: str, value: Any, origin: str) -> Any:
    if name not in OPTIONS:
        raise UsageError(f"{origin}: there is no setting {name!r}.{suggest(name, OPTIONS)}")
    option = OPTIONS[name]
    try:
        if not option.repeatable:
            return option.form.parse(unquote(str(value).strip()))
        words = value if isinstance(value, list) else [unquote(word) for word in split(value, option.separators)]
        if option.has_options and not isinstance(value, list):
            words = with_their_options(words)
        if option.commas_in_flag:
            words = [word.strip() for one in words for word in one.split(",")]
        return tuple(option.form.parse(word) for word in words)
    except UsageError as error:
        raise UsageError(f"{origin}: {error}") from None


def output_folder(flag: str | None) -> Path:
    """Return the folder that a run would write to, even if its other settings are wrong."""
    texts = [flag or "", os.environ.get(f"{PREFIX}OUT", "")]
    with contextlib.suppress(UsageError):
        parser = _parsed(_CONFIG)
        general = [title for title in parser.sections() if title.strip().lower().replace("-", "_") == SECTION]
        texts += [parser.get(title, "out", fallback="") for title in reversed(general)]
    folder: Path = _parse("out", next(filter(str.strip, texts), "out"), "--out")
    return folder


def _parsed(path: Path) -> configparser.ConfigParser:
    # No section is inherited: a [DEFAULT] in the file belongs to other tools.
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=("#", ";"), default_section="\0")
    if path.is_file():
        try:
            parser.read_string(read_text(path).replace("\u00a0", " "), source=str(path))
        except configparser.Error as error:
            raise UsageError(" ".join(str(error).split())) from None
    return parser


def _read_config(path: Path) -> tuple[dict[str, Any], list[tuple[str, dict[str, Any]]]]:
    """The general settings, and the models' sections."""
    general: dict[str, Any] = {}
    sections: list[tuple[str, dict[str, Any]]] = []
    parser = _parsed(path)
    for title in parser.sections():
        head, _, pattern = (part.strip() for part in title.partition(":"))
        if head.lower().replace("-", "_") != SECTION:
            # Its keys tell it from another tool's section that has our name in it, such as [mypy-converter_tests.*].
            keys = (key.replace("-", "_") for key in parser.options(title))
            if _resembles_ours(title) and any(difflib.get_close_matches(key, OPTIONS, cutoff=0.8) for key in keys):
                raise UsageError(f"{path}: [{title}] is not ours. Did you mean [{SECTION}] or [{SECTION}:MODEL]?")
            continue
        values = {}
        for key, value in parser.items(title):
            if value.strip():
                name = key.replace("-", "_")
                values[name] = _parse(name, value, f"{path}, [{title}] {key}")
        stray = values.keys() - MODEL_OPTIONS.keys()
        if not pattern:
            general.update(values)
        elif stray:
            raise UsageError(f"{path}, [{title}]: {min(stray)} applies to a whole run; move it to [{SECTION}]")
        else:
            sections.append((pattern, values))
    return general, sections


# Warnings for settings that apply to none of the selected cases.


def _precision(case: Case) -> str:
    return dict(case.target.options).get("precision", Precision.FP32)


_MEETS: dict[Requires, Callable[[Case], object]] = {
    # Only a worker can look into a file that was converted elsewhere.
    Requires.REDUCED: lambda case: not case.procedure.converts or targets.is_reduced(case.target),
    Requires.QUANTIZED: lambda case: _precision(case) != Precision.FP32,
    Requires.INT8: lambda case: _precision(case) == Precision.INT8,
    Requires.IMAGES: lambda case: case.recipe.input or case.recipe.calibration,
    Requires.NO_PROCESSOR: lambda case: not case.model.source.hub,
    Requires.NO_PROCESSED_INPUT: lambda case: not (case.model.source.hub and case.recipe.input),
    Requires.OPERATOR: lambda case: case.procedure.has_samples,
    Requires.MODEL: lambda case: not case.procedure.has_samples,
    Requires.CHECKPOINT: lambda case: case.recipe.checkpoint,
    Requires.LABELS: lambda case: case.recipe.labels,
    Requires.TASK: lambda case: case.recipe.labels or case.recipe.input or _MEETS[Requires.REDUCED](case),
}


def idle_settings(settings: Settings, cases: Sequence[Case], only: Container[str] | None = None) -> Iterator[str]:
    """With `only`, just the models' settings of those names are looked at."""
    models = {case.model for case in cases}
    for pattern, _ in settings.sections:
        if not any(section_matches(pattern, model) for model in models):
            names = {name for model in models for name in (model.name, model.short_name)}
            yield f"setup.cfg: [{SECTION}:{pattern}] applies to no selected model.{suggest(pattern, sorted(names))}"
    defaults = {**vars(Recipe()), **vars(Criteria())}
    given = [(case, {**vars(case.recipe), **vars(case.criteria)}) for case in cases]
    for name, option in MODEL_OPTIONS.items():
        having = [case for case, values in given if values[name] != defaults[name]]
        if not having or (only is not None and name not in only):
            continue
        for requirement in option.requires:
            if not any(map(_MEETS[requirement], having)):
                yield f"--{name.replace('_', '-')} applies to no selected case: it needs {requirement.value}"
    if settings.keep and any(case.procedure.has_samples for case in cases):
        yield "--keep keeps no file of an operator's right samples; name one sample, as in 'ops/add(0)'"
    if settings.ship and not settings.ray:
        yield "--ship applies to no selected case: it needs --ray"
    if settings.memory and settings.ray:
        yield "--memory applies to no selected case: with --ray, the cluster shares out its own memory"
