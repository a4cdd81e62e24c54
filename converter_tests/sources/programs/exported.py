"""Reads a ``.pt2`` file in place of ``torch.export.load``, which unpickles objects and loads compiled libraries."""

import io
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch._export.serde import schema, serialize
from torch.export import ExportedProgram
from torch.export.pt2_archive import PT2ArchiveReader, _package, constants

from .exported_graph import make_inert
from .rules import Refused, require_attribute_path

_MODEL = "model"  # the name under which torch.export.save stores its program
_FLAT_GRAPH = "serialized_exported_program.json"  # up to PyTorch 2.7, the archive had no folders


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
    make_inert(program)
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
