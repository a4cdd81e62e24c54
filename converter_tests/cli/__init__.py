"""The command line. Commands import what they need when called, so that ``--help`` starts at once."""

import io
import os
import signal
import sys
from typing import NoReturn

from ..core.errors import UsageError, describe
from . import (
    converting,  # noqa: F401 (importing them registers their commands)
    inspecting,  # noqa: F401 (importing them registers their commands)
    running,  # noqa: F401 (importing them registers their commands)
)
from .app import app


def _interrupt(*_: object) -> NoReturn:
    raise KeyboardInterrupt


def main() -> None:
    for stop in (signal.SIGTERM, signal.SIGHUP):  # a cancelled CI job, or a closed terminal
        if signal.getsignal(stop) is not signal.SIG_IGN:  # as under nohup
            signal.signal(stop, _interrupt)
    # Python has None for a stream that the shell has closed.
    sys.stdout, sys.stderr = (stream or io.StringIO() for stream in (sys.stdout, sys.stderr))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name need not fit the terminal's encoding
    try:
        app(prog_name="converter-tests")
    except BrokenPipeError:
        os._exit(1)
    except (UsageError, OSError) as error:
        print(f"converter-tests: {describe(error)}", file=sys.stderr)
        sys.exit(2)
