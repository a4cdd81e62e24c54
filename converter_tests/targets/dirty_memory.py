"""Gives a runtime memory that is not zero.

Fresh memory is mostly zeros, so a file that leaves values unwritten would pass wherever zero is right. In an app, whose
memory has been used before, it returns garbage.
"""

import contextlib
import ctypes
from collections.abc import Iterator

_M_PERTURB = -6  # of glibc's mallopt
_PATTERN = 0xA5  # a new block is filled with its complement, which is 1.5e16 as a float32 and 90 as an int8
_mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)


@contextlib.contextmanager
def dirty_memory() -> Iterator[None]:
    _mallopt(_M_PERTURB, _PATTERN)
    try:
        yield
    finally:
        _mallopt(_M_PERTURB, 0)
