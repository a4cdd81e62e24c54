"""Reads a TorchScript file, once it is known to do nothing but compute.

TorchScript cannot call Python, but it has operators that read and write files, and ``torch.jit.load`` already runs
each class's ``__setstate__`` and each argument's default value. So a copy of the code is compiled first, in which the
words that lead to those operators are misspelt. Code that uses them does not compile, while a model's own attribute
called ``save`` is merely renamed throughout. Then the compiled graphs are looked through.
"""

import io
import pickle
import pickletools
import re
import zipfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from .rules import FILE_OPERATORS, LIBRARIES, Refused, require_attribute_path, require_computing

_EMPTY_MODULE = "class Empty(Module):\n  __parameters__ = []\n  __buffers__ = []\n  training : bool\n"
_MISSPELT = "_is_refused"
# A name in quotes could be spelt with escapes or in pieces, so getattr may take only one plain string. Older versions
# of PyTorch nest such calls, as in getattr(getattr(self, "0").body, "1").
_PLAIN_ARGUMENTS = "|".join(
    r"\(" + r"getattr\(" * depth + r'[\w.]+, "[^"\\\n]*"\)' + r'[\w.]*, "[^"\\\n]*"\)' * depth for depth in range(8)
)
_RISKY_WORDS = re.compile(
    rf"\b(?:__setstate__|{FILE_OPERATORS})\b"
    rf"|\bgetattr\b(?!{_PLAIN_ARGUMENTS})"
    rf"|(?<![\w.])ops\b(?!\.(?:{'|'.join(LIBRARIES)})\.)"
)


def read_torchscript(path: Path) -> Any:
    data = path.read_bytes()
    if data[4:8] == b"PTMF":  # torch.jit.load would read that, and not the archive that is checked here
        raise Refused("is a FlatBuffers file for the mobile interpreter, whose code cannot be checked")
    for function in _compile(_code_alone(data)):
        _check(function.graph)
    module = torch.jit.load(io.BytesIO(data), map_location="cpu")
    for name in (*module.state_dict(), *dict(module.named_modules())):
        require_attribute_path(name)
    return module


def _compile(archive: bytes) -> Any:
    """Return every function and method that loading an archive compiles."""
    native: Any = torch._C  # its type stubs are wrong about these calls
    unit = native.CompilationUnit()
    try:
        native.import_ir_module_from_buffer(unit, archive, torch.device("cpu"), {}, False)
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        word = re.search(rf"([\w:]+){_MISSPELT}", cause)
        if not word:
            raise
        raise Refused(f"uses {word[1]} to reach beyond PyTorch's operators that only compute") from None
    return unit.get_functions()


def _code_alone(data: bytes) -> bytes:
    """Return an archive that has the same code, but runs none of it when it is loaded."""
    reader: Any = torch._C.PyTorchFileReader(io.BytesIO(data))
    copy = io.BytesIO()
    with zipfile.ZipFile(copy, "w") as archive:
        archive.writestr("copy/data.pkl", _naming_classes(reader.get_record("data.pkl")))
        archive.writestr("copy/code/__torch__/converter_tests_empty.py", _EMPTY_MODULE)
        for name in set(reader.get_all_records()):
            if name.startswith("code/") and name.endswith(".py"):
                code = reader.get_record(name).decode()
                archive.writestr(f"copy/{name}", _RISKY_WORDS.sub(rf"\g<0>{_MISSPELT}", code))
            elif name.startswith("constants/") or name in ("constants.pkl", "version", ".data/version", "byteorder"):
                archive.writestr(f"copy/{name}", reader.get_record(name))
    return copy.getvalue()


def _naming_classes(original: bytes) -> bytes:
    """Return the pickle of an empty module that names each class of the original, so that those are compiled."""
    steps = pairwise(pickletools.genops(original))
    classes = dict.fromkeys(original[start:end] for (code, _, start), (_, _, end) in steps if code.name == "GLOBAL")
    module = b"c__torch__.converter_tests_empty\nEmpty\n" + pickle.EMPTY_TUPLE + pickle.NEWOBJ
    training = pickle.BINUNICODE + b"\x08\0\0\0training" + pickle.NEWFALSE
    unused = pickle.BININT1 + b"\0" + pickle.MARK + b"".join(classes) + pickle.TUPLE
    state = pickle.EMPTY_DICT + pickle.MARK + training + unused + pickle.SETITEMS
    return pickle.PROTO + b"\x02" + module + state + pickle.BUILD + pickle.STOP


def _check(block: Any) -> None:
    for node in block.nodes():
        require_computing(node.kind())
        if node.kind() in ("prim::GetAttr", "prim::SetAttr"):
            require_attribute_path(node.s("name"))
        subgraphs = [node.g(name) for name in node.attributeNames() if node.kindOf(name) == "g"]
        for inner in (*node.blocks(), *subgraphs):
            _check(inner)
