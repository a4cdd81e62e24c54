"""Reads YAML as nodes, and not as values: a node knows its line, text such as 1e3 or no stays text, and no tag runs."""

from pathlib import Path

import yaml

from .errors import UsageError
from .files import read_text, shown


def read_nodes(path: Path, nesting: int) -> yaml.Node | None:
    text = read_text(path).replace("\u00a0", " ")  # as pasted from a web page
    try:
        depth = 0
        for event in yaml.parse(text, Loader=yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > nesting:
                line = event.start_mark.line + 1 if event.start_mark else 1
                raise UsageError(f"{shown(path)}, line {line}: nested deeper than the limit of {nesting}")
        return yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{shown(path)}, line {line}: bad YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise UsageError(f"{shown(path)}: bad YAML: {' '.join(str(error).split())}") from None
