"""``blacklist.yaml``: what is skipped and why."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..core.case import ModelRef, TargetSpec
from ..core.errors import PACKAGE, UsageError, suggest
from ..core.files import shown
from ..core.result import Stage
from ..core.syntax import parse_bool
from ..core.yaml_files import read_nodes
from ..targets import Filter, parse_filter

MAX_NESTING = 4
_KEYS = ("pattern", "targets", "reason", "stage", "flaky")


@dataclass(frozen=True)
class Entry:
    pattern: re.Pattern[str]
    place: str
    targets: tuple[Filter, ...] = ()
    reason: str = "no reason given"
    stage: Stage | None = None
    flaky: bool = False

    def __str__(self) -> str:
        return f"{self.place}: '{self.pattern.pattern}'"

    def names(self, model: ModelRef) -> bool:
        return bool(self.pattern.fullmatch(model.name) or self.pattern.fullmatch(model.short_name))

    def covers(self, model: ModelRef, target: TargetSpec) -> bool:
        return self.names(model) and (not self.targets or any(wanted.matches(target) for wanted in self.targets))


def find(entries: Iterable[Entry], model: ModelRef, target: TargetSpec) -> Entry | None:
    return next((entry for entry in entries if entry.covers(model, target)), None)


def load_blacklist(path: Path | None = None) -> list[Entry]:
    """The named file, or the working directory's, or ours."""
    if path is None and not Path("blacklist.yaml").exists():
        return list(_our_entries())
    return _read_entries(path or Path("blacklist.yaml"))


@functools.cache  # each suite of a process asks for them
def _our_entries() -> list[Entry]:
    return _read_entries(PACKAGE / "blacklist.yaml")


def _read_entries(path: Path) -> list[Entry]:
    root = read_nodes(path, MAX_NESTING)
    if root is None or _is_null(root):
        return []
    if not isinstance(root, yaml.SequenceNode):
        raise UsageError(f"{_place(path, root)}: expected a list, each entry starting with '- '")
    return [_entry(path, node) for node in root.value if not _is_null(node)]


def _place(path: Path, node: Any) -> str:
    return f"{shown(path)}, line {node.start_mark.line + 1}"


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _entry(path: Path, node: yaml.Node) -> Entry:
    values: dict[str, Any] = {}
    pairs = node.value if isinstance(node, yaml.MappingNode) else [(None, node)]
    for key_node, value in pairs:
        try:
            key = "pattern" if key_node is None else _text(key_node).lower()
            if key not in _KEYS:
                raise UsageError(f"unknown key {key!r}.{suggest(key, _KEYS)}")
            if key in values:
                raise UsageError(f"{key} is given twice; does a '- ' belong before it?")
            if not _is_null(value):
                values[key] = _field(key, value)
        except UsageError as error:
            raise UsageError(f"{_place(path, value)}: {error}") from None
    if "pattern" not in values:
        raise UsageError(f"{_place(path, node)}: the entry has no pattern")
    return Entry(place=_place(path, node), **values)


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise UsageError("expected text here; quote it if it holds ': ' or starts with '['")
    return str(node.value).strip()


def _field(key: str, node: yaml.Node) -> Any:
    if key == "targets":
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        return tuple(parse_filter(_text(item)) for item in items)
    text = _text(node)
    if key == "pattern":
        try:
            return re.compile(text)
        except (re.error, RecursionError, OverflowError) as error:
            raise UsageError(f"bad regular expression {text[:80]!r}: {error}") from None
    if key == "stage":
        if text.lower() not in list(Stage):
            raise UsageError(f"stage must be one of {', '.join(Stage)}, not {text!r}")
        return Stage(text.lower())
    return parse_bool(text) if key == "flaky" else text
