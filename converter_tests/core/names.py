"""Which of a model's tensors a name in a setting stands for."""

import re
from collections.abc import Sequence

from .errors import UsageError, some, suggest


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
