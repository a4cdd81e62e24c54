"""Reads a ``.pt2`` file in place of ``torch.export.load``, which unpickles objects and loads compiled libraries.

PyTorch also evaluates some strings of the graph, imports others, and pastes the rest into the Python source of the
module that it builds. So a string must be a plain word, unless its field has a rule of its own here.
"""

import ast
import dataclasses
import io
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import sympy
import torch
from torch._export.serde import schema, serialize
from torch._export.serde.union import _Union
from torch.export import ExportedProgram
from torch.export.pt2_archive import PT2ArchiveReader, _package, constants
from torch.utils._sympy import functions as size_functions

from ...core.trees import read_tree
from .rules import Refused, require_attribute_path, require_computing

_MODEL = "model"  # the name under which torch.export.save stores its program
_FLAT_GRAPH = "serialized_exported_program.json"  # up to PyTorch 2.7, the archive had no folders
_SIZE_ARITHMETIC = re.compile(
    r"_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|[lr]shift|and_|or_|not_|eq|ne|[lg][te])"
    r"|math\.(ceil|floor|trunc)|torch\._?sym_[a-z]+"
)
# These call only the graphs and operators that they are given, which are checked too.
_CONTROL_FLOW = re.compile(
    r"torch\.ops\.higher_order\.(cond|while_loop|map_impl|scan|associative_scan|invoke_subgraph|flex_attention"
    r"|wrap_with_set_grad_enabled|wrap_with_autocast|hints_wrapper|out_dtype|with_effects|auto_functionalized(_v2)?)"
)
# What export records of torch.vmap and torch.func.jvp.
_TRANSFORMS = re.compile(
    r"torch\._functorch\.predispatch\.(lazy_load_decompositions|_(add|remove)_batch_dim|_unwrap_for_grad"
    r"|_(vmap|jvp)_(in|de)crement_nesting|_(make|unpack)_dual|_(enter|exit)_dual_level)"
)
_FORMULA_SYNTAX = (
    *(ast.Expression, ast.Call, ast.keyword, ast.Tuple, ast.Load),
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop),
)


def read_exported(path: Path) -> ExportedProgram:
    with zipfile.ZipFile(path) as archive:
        if _FLAT_GRAPH in archive.namelist():
            parts = (archive.read(f"serialized_{part}.pt") for part in ("state_dict", "constants", "example_inputs"))
            return _assemble(archive.read(_FLAT_GRAPH), *parts)
    with path.open("rb") as file, PT2ArchiveReader(file) as reader:
        graph = constants.MODELS_FILENAME_FORMAT.format(_MODEL)
        if graph not in reader.get_file_names():
            raise Refused("holds no graph from torch.export.save, and compiled code such as AOTInductor's is never run")
        _require_raw_tensors(reader)
        return _assemble(
            reader.read_bytes(graph),
            _package._load_state_dict(reader, _MODEL),
            _package._load_constants(reader, _MODEL),
            reader.read_bytes(constants.SAMPLE_INPUTS_FILENAME_FORMAT.format(_MODEL)),
        )


def _require_raw_tensors(reader: PT2ArchiveReader) -> None:
    """Refuse the weights and constants that PyTorch's readers would unpickle."""
    prefixes = {
        constants.WEIGHTS_CONFIG_FILENAME_FORMAT.format(_MODEL): "",
        constants.CONSTANTS_CONFIG_FILENAME_FORMAT.format(_MODEL): constants.TENSOR_CONSTANT_FILENAME_PREFIX,
    }
    for listing in prefixes.keys() & reader.get_file_names():
        for name, payload in _package._load_payload_config(reader, listing).config.items():
            if payload.use_pickle or not payload.path_name.startswith(prefixes[listing]):
                raise Refused(f"holds `{name}` as a pickled object, and unpickling could run code")


def _assemble(graph: bytes, weights: Any, fixed: Any, inputs: bytes) -> ExportedProgram:
    program = serialize._bytes_to_dataclass(schema.ExportedProgram, graph)
    _make_inert(program)
    # The deserializer unpickles whatever it is given as bytes, so it gets none.
    weights = dict(_unpickled(weights, "weights"))
    fixed = dict(_unpickled(fixed, "constants"))
    examples = tuple(_unpickled(inputs, "example inputs"))
    for name in (*weights, *fixed):
        require_attribute_path(name)
    return serialize.ExportedProgramDeserializer().deserialize(program, weights, fixed, examples)


def _unpickled(part: Any, what: str) -> Any:
    """Return a part of the archive as tensors in plain containers, if it is still a pickle."""
    if not isinstance(part, bytes):
        return part
    if not part:
        return ()
    try:
        return torch.load(io.BytesIO(part), map_location="cpu", weights_only=True) or ()
    except pickle.UnpicklingError as error:
        held = re.search(r"GLOBAL (\S+)", str(error))
        name = held[1] if held else "object"
        raise Refused(f"has a pickled {name} among its {what}, and unpickling could run code") from None


def _make_inert(program: schema.ExportedProgram) -> None:
    """Drop or rewrite what computing does not need, and refuse the program if anything else could run as Python."""
    program.guards_code = []
    for owner in _records(program):
        if isinstance(owner, schema.Node | schema.GraphModule):
            owner.metadata = {}
        if isinstance(owner, schema.ModuleCallSignature):
            _make_specs_plain(owner)
        for field, value in _fields(owner):
            for text in _leaves(value):
                if isinstance(text, str) and field not in _NEVER_RUN:
                    _RULES.get(field, _require_word)(text)


def _fields(record: Any) -> list[tuple[str, Any]]:
    if isinstance(record, _Union):
        return [(str(record.type), record.value)]
    return [(field.name, getattr(record, field.name)) for field in dataclasses.fields(record)]


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _records(record: Any) -> Iterator[Any]:
    """Yield a record of the schema, and all those inside it."""
    yield record
    for _, value in _fields(record):
        for leaf in _leaves(value):
            if dataclasses.is_dataclass(leaf):
                yield from _records(leaf)


def _make_specs_plain(signature: schema.ModuleCallSignature) -> None:
    inputs = read_tree(signature.in_spec)
    for group in inputs.children:  # the keys at this depth are the names of keyword arguments
        for keyword in group.keys or ():
            _require_word(str(keyword))
    signature.in_spec = inputs.encode()
    signature.out_spec = read_tree(signature.out_spec).encode()


def _require_word(text: str) -> None:
    if not re.fullmatch(r"\w*", text):
        raise Refused(f"has the name {text!r}, which PyTorch would run as Python")


def _require_operator(target: str) -> None:
    if any(known.fullmatch(target) for known in (_SIZE_ARITHMETIC, _CONTROL_FLOW, _TRANSFORMS)):
        return
    operator = re.fullmatch(r"torch\.ops\.(\w+)\.(\w+)\.(?!__)\w+", target)
    require_computing(f"{operator[1]}::{operator[2]}" if operator else target.replace("::", "."))


def _require_formula(text: str) -> None:
    """Refuse the formula of a dynamic size unless it is arithmetic on symbols, since sympy gives it to `eval`."""
    nodes = list(ast.walk(ast.parse(text, mode="eval")))
    # Other functions of sympy would evaluate a string in turn.
    quoted = [
        node.args[0]
        for node in nodes
        if isinstance(node, ast.Call) and node.args and ast.unparse(node.func) in ("Symbol", "Float")
    ]
    for node in nodes:
        if isinstance(node, ast.Name):
            allowed = _is_mathematical(node.id)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            allowed = node in quoted and bool(re.fullmatch(r"\w+|[-+.e\d]+", node.value))
        elif isinstance(node, ast.Constant):
            allowed = isinstance(node.value, int | float)
        else:
            allowed = isinstance(node, _FORMULA_SYNTAX)
        if not allowed:
            raise Refused(f"gives a size as {text[:200]!r}, which is Python and not a formula")


def _is_mathematical(name: str) -> bool:
    known = getattr(size_functions, name, getattr(sympy, name, None))
    is_class = isinstance(known, type) and issubclass(known, sympy.Basic)
    return is_class or isinstance(known, sympy.Basic) or bool(re.fullmatch(r"[a-z]{1,2}\d+", name))


# String arguments are written out with repr(), the specs have been rewritten, and the version is only kept.
_NEVER_RUN = ("as_string", "as_strings", "in_spec", "out_spec", "torch_version")
_RULES: dict[str, Callable[[str], None]] = {
    "target": _require_operator,
    "as_operator": _require_operator,
    "expr_str": _require_formula,
    **dict.fromkeys(("parameter_name", "buffer_name", "tensor_constant_name", "fqn"), require_attribute_path),
}
