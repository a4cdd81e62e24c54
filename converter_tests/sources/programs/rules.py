"""What a saved program of either kind may call, and what it may name its parts."""

import re

# The libraries of operators that only compute. Others read files, as `image` does, or talk to other processes.
LIBRARIES = (
    *("aten", "prim", "prims", "profiler", "sparse", "torchvision"),
    *("quantized", "_quantized", "quantized_decomposed", "torchao"),
    *("mkl", "mkldnn", "mkldnn_prepacked", "onednn", "prepacked"),
)
FILE_OPERATORS = "from_file|save"  # in aten
_REACHES_OUTSIDE = re.compile(rf"aten::({FILE_OPERATORS})|prim::(PythonOp|rpc_\w+)")


class Refused(Exception):
    """A program cannot be read as data. The text completes "the file is refused, since it ..."."""


def require_computing(operator: str) -> None:
    """Refuse an operator, given as ``aten::add``, unless it is known to do nothing but compute."""
    if operator.partition("::")[0] not in LIBRARIES or _REACHES_OUTSIDE.fullmatch(operator):
        raise Refused(f"calls {operator}, which is not one of PyTorch's operators that only compute")


def require_attribute_path(path: str) -> None:
    """Refuse a name such as ``body.0.weight`` if it could break out of the Python that torch.fx pastes it into."""
    if not path.isprintable() or re.search(r"""["'\\]|(^|\.)__\w+__(\.|$)""", path):
        raise Refused(f"has a part named {path!r}, which PyTorch would run as Python")
