"""Keeps users' text as text, in a terminal and in Markdown."""

import re
from pathlib import Path
from typing import Any

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Without control characters, which would steer a terminal or break XML."""
    return _UNPRINTABLE.sub("\ufffd", text)


def escape(text: str) -> str:
    """Text that stays text on one line of Markdown, in a table too."""
    return re.sub(r"([\\`*_{}\[\]<>#+!|~&$@:])", r"\\\1", " ".join(printable(text).split()))


def render(template: Path, **values: Any) -> str:
    """Fill in a template that is not HTML. Its filter `text` is `escape`."""
    import jinja2

    environment = jinja2.Environment(
        trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["text"] = escape
    return environment.from_string(template.read_text()).render(**values)
