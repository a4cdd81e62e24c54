"""Without gradients, PyTorch runs a transformer layer as one operator that no tracer or dispatch mode sees into."""

import contextlib
from collections.abc import Iterator

from torch.backends import mha


@contextlib.contextmanager
def without_fast_path() -> Iterator[None]:
    was = mha.get_fastpath_enabled()
    mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        mha.set_fastpath_enabled(was)
