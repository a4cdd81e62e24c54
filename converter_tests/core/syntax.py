"""The small languages of flags and settings: lists, shapes, option values and call arguments."""

import ast
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .errors import UsageError, some, suggest

MAX_TEXT = 10_000
MAX_NESTING = 8
MAX_ELEMENTS = 1 << 28
DTYPES = ("float32", "float16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool")
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class InputShape:
    sizes: tuple[int, ...]
    dtype: str = "float32"
    keyword: str = ""

    def __str__(self) -> str:
        """As `parse_shape` reads it."""
        keyword = f"{self.keyword}=" if self.keyword else ""
        dtype = "" if self.dtype == "float32" else f":{self.dtype}"
        return keyword + "x".join(map(str, self.sizes)) + dtype


def split(text: str, separators: str) -> list[str]:
    """Split at separators that stand outside brackets and quotes."""
    if len(text) > MAX_TEXT:
        raise UsageError(f"a value is longer than the limit of {MAX_TEXT} characters")
    parts = []
    start = 0
    depth = 0
    quote = ""
    for index, character in enumerate(text):
        if quote:
            quote = "" if character == quote else quote
        elif character in "'\"" and (index == 0 or not text[index - 1].isalnum()):
            quote = character
        elif character in "([{":
            depth += 1
            if depth > MAX_NESTING:
                raise UsageError(f"brackets are nested deeper than the limit of {MAX_NESTING}")
        elif character in ")]}":
            depth -= 1
            if depth < 0:
                break
        elif character in separators and depth == 0:
            parts.append(text[start:index])
            start = index + 1
    if depth or quote:
        raise UsageError(f"unbalanced brackets or quotes in {text!r}")
    return [part.strip() for part in [*parts, text[start:]] if part.strip()]


def with_their_options(words: list[str]) -> list[str]:
    """Join each ``option=value`` to the word before it, where a list was split at commas."""
    joined: list[str] = []
    for word in words:
        if joined and re.match(r"\w+=", word):
            joined[-1] += f",{word}"
        else:
            joined.append(word)
    return joined


def unquote(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def parse_bool(text: str) -> bool:
    word = text.strip().lower()
    if word not in {*_WORDS, "0", "1"}:
        raise UsageError(f"expected true or false, not {text!r}")
    return _WORDS.get(word, word == "1")


def parse_value(text: str) -> Any:
    """An option's value: a truth value, a number, none, a tuple for ``[a,b]``, or else text."""
    if text.startswith("[") and text.endswith("]"):
        return tuple(parse_value(part) for part in split(text[1:-1], ","))
    if text.lower() in ("true", "false", "none"):
        return _WORDS.get(text.lower())
    if re.fullmatch(r"[-+]?[0-9]{1,18}", text):
        return int(text)
    if re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?", text):
        return float(text)
    return unquote(text)


def format_value(value: Any) -> str:
    """The inverse of `parse_value`."""
    if isinstance(value, tuple):
        return f"[{','.join(map(format_value, value))}]"
    if isinstance(value, str):
        plain = re.fullmatch(r"[\w./:+-]+", value) and parse_value(value) == value
        return value if plain else f"'{value}'" if '"' in value else f'"{value}"'
    return str(value).lower()


def parse_options(text: str) -> dict[str, Any]:
    """``a=1,b=[x,y]`` as a dictionary."""
    options: dict[str, Any] = {}
    for part in split(text, ","):
        name, equals, value = (piece.strip() for piece in part.partition("="))
        if not equals or not name.isidentifier() or not value:
            raise UsageError(f"expected option=value, not {part!r} (a list goes in brackets: name=[a,b])")
        if name in options:
            raise UsageError(f"option {name} is given twice")
        options[name] = parse_value(value)
    return options


def parse_sizes(text: str) -> tuple[int, ...]:
    """``1x3x224x224``, ``1,3,224,224`` or ``(1, 3, 224, 224)``."""
    inner = text.strip()
    if inner[:1] + inner[-1:] in ("()", "[]"):
        inner = inner[1:-1].strip().removesuffix(",")
    words = re.split(r"\s*[xX\u00d7,]\s*|\s+", inner.strip())
    if not all(re.fullmatch(r"[0-9]{1,10}", word) and int(word) > 0 for word in words):
        raise UsageError(f"{text!r} is not a shape: write positive sizes, such as 1x3x224x224")
    sizes = tuple(map(int, words))
    if len(sizes) > 8 or math.prod(sizes) > MAX_ELEMENTS:
        raise UsageError(f"shape {text} is past the limit of 8 dimensions and {MAX_ELEMENTS:,} elements")
    return sizes


def parse_shape(text: str) -> InputShape:
    """``[keyword=]SIZES[:dtype]``."""
    keyword, _, rest = text.rpartition("=")
    sizes, _, dtype = rest.partition(":")
    dtype = dtype.strip().lower() or "float32"
    if dtype not in DTYPES:
        raise UsageError(f"unknown dtype {dtype!r} in {text!r}: use one of {', '.join(DTYPES)}")
    return InputShape(parse_sizes(sizes), dtype, keyword.strip())


def parse_arguments(text: str) -> tuple[list[Any], dict[str, Any]]:
    """The literals in ``(8, depth=2)``. Nothing is evaluated."""
    if not text:
        return [], {}
    split(text, "")  # for its limits
    try:
        call = ast.parse(f"f{text}", mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            raise ValueError(text)
        keywords = {word.arg: ast.literal_eval(word.value) for word in call.keywords if word.arg}
        if len(keywords) != len(call.keywords):
            raise ValueError(text)
        return [ast.literal_eval(argument) for argument in call.args], keywords
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise UsageError(f"constructor arguments must be Python literals, as in (8, act='relu'): {text}") from None


# Which of a model's tensors a name in a setting stands for.


def named(name: str, names: Sequence[str]) -> list[int]:
    """The place of that tensor, or else of each tensor inside it: `past` stands for `past.0` and `past_0_keys`."""
    wanted, *plain = (re.sub(r"\W", "_", one) for one in (name, *names))
    exact = [place for place, one in enumerate(plain) if one == wanted]
    return exact or [place for place, one in enumerate(plain) if one.startswith(f"{wanted}_")]


def require_named(name: str, names: Sequence[str], setting: str, kind: str) -> list[int]:
    places = named(name, names)
    if not places:
        raise UsageError(f"{setting} names no {kind}: {name}.{suggest(name, names) or f' They are: {some(names)}'}")
    return places
