"""Errors whose text is meant for the user, and how anybody else's errors are put into words."""

import difflib
import re
import signal
import sysconfig
import textwrap
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
_LIBRARIES = tuple({sysconfig.get_path(kind) for kind in ("stdlib", "platstdlib", "purelib", "platlib")})
_MESSAGE_LIMIT = 700
_OPERATOR = re.compile(r"\b\w+::\w+|\b(?:aten|prims?|tfl|tf|mhlo|stablehlo|relax)\.\w+|\b[A-Z][A-Z0-9]*_[A-Z0-9_]+\b")


class OutOfTime(Exception):
    """A search has reached its time limit."""


class CaseError(Exception):
    """A case cannot go on. The text is shown as it is."""


class UsageError(CaseError):
    """The call or a setting is wrong: exit status 2."""


class CannotHold(CaseError):
    """An input has values that the file's narrower type does not."""


class NoOutputs(CaseError):
    """A model returns no tensor."""


class Reworded(CaseError):
    """It says more about its cause, which is the real error."""


@dataclass(frozen=True)
class Fault:
    """An error or a crash without its file names and sizes, so that two can be told to be the same."""

    kind: str  # the exception's class, or the exit code of a crash
    operators: tuple[str, ...] = ()  # those that its message names
    gist: str = ""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known words, or nothing."""
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower, n=3)
    return f" Did you mean {' or '.join(by_lower[name] for name in close)}?" if close else ""


def some(names: Iterable[object], limit: int = 8) -> str:
    """A list of names that stays short."""
    words = [str(name) for name in names]
    return ", ".join(words[:limit]) + (f" and {len(words) - limit} more" if len(words) > limit else "")


def some_inputs(words: Sequence[str], limit: int = 5) -> str:
    """A short list of inputs, whose words may hold commas."""
    return "; ".join(words[:limit]) + (f"; and {len(words) - limit} more" if len(words) > limit else "")


def is_users(filename: str) -> bool:
    """Whether a source file is neither ours nor an installed library's."""
    installed = filename.startswith(_LIBRARIES) or "site-packages" in filename or "dist-packages" in filename
    return not installed and not filename.startswith(f"{PACKAGE}/") and Path(filename).is_file()


def _unwrapped(error: BaseException) -> BaseException:
    # torch.onnx wraps the real error in a page of advice.
    while error.__cause__ and (isinstance(error, Reworded) or type(error).__module__.startswith("torch.onnx")):
        error = error.__cause__
    return error


def _lines(error: BaseException) -> list[str]:
    return [line.strip() for line in re.sub(r"\x1b\[[0-9;]*m", "", str(error)).splitlines() if line.strip()]


def fault_of(error: BaseException) -> Fault:
    error = _unwrapped(error)
    line = "".join(_lines(error)[:1])
    return Fault(type(error).__name__, tuple(sorted(set(_OPERATOR.findall(line)))), cause_of(line))


def describe(error: BaseException) -> str:
    """One short message for an exception, with the user's own line where there is one."""
    if isinstance(error, CaseError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    error = _unwrapped(error)
    text = "\n".join(_lines(error)[:4])
    if len(text) > _MESSAGE_LIMIT:
        text = f"{text[: _MESSAGE_LIMIT // 2]} ... {text[-_MESSAGE_LIMIT // 2 :]}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    place = f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {text}{place}" if text else f"{type(error).__name__}{place}"


def cause_of(message: str) -> str:
    """A message's first line without what varies between models, so that equal causes compare equal."""
    line = message.partition("\n")[0].partition(": %")[0]  # MLIR goes on to print the instruction
    line = re.sub(r" \(at .*:\d+\)$", "", line)
    line = re.sub(r"(?<!\w)/[^\s'\"]+", "PATH", line)
    line = re.sub(r"0x[0-9a-f]+|(?<![A-Za-z\d])-?\d+(\.\d+)?(e[-+]?\d+)?|(?<=\bu)\d+", "N", line)
    return textwrap.shorten(re.sub(r"N([x,] ?N)+", "N", line), 180, placeholder=" ...")


# How a worker ended, in words.


def cause_of_death(code: int | None) -> str:
    if code is None:
        return "the worker died"
    if code >= 0:
        return f"the worker exited with status {code} before it had a result"
    if code == -signal.SIGKILL:
        return "the worker was killed (SIGKILL), most likely because memory ran out"
    name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
    return f"the worker died of {name} ({signal.strsignal(-code)})"
