"""Finds the weights that a ``.pte`` file keeps in ``.ptd`` files beside it."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from executorch.exir import schema
from executorch.exir._serialize._cord import Cord
from executorch.exir._serialize.data_serializer import DataPayload
from executorch.extension.flat_tensor.serialize.serialize import FlatTensorHeader, FlatTensorSerializer

from ...core.errors import CaseError, describe, some

# XNNPACK names each weight by its SHA-256, which its payload holds as a FlatBuffers string of 64 characters.
_DELEGATE_KEY = re.compile(rb"\x40\0\0\0([0-9a-f]{64})\0")


def external_weights(path: Path, file: Any, plan: Any, scratch: Path) -> Path | None:
    """Return one ``.ptd`` file with all the weights that the method lacks, or None if it lacks none.

    The program names its weights but not their files. A file with the program's own stem is asked first.
    """
    wanted = _external_keys(file, plan)
    if not wanted:
        return None
    own = path.with_suffix(".ptd")
    payloads = {own: _read(own)} if own.is_file() else {}
    holders = {key: own for key in wanted if payloads and key in payloads[own].named_data}
    elsewhere = wanted - holders.keys()
    if elsewhere:
        payloads |= {other: _read(other) for other in sorted(path.parent.glob("*.ptd")) if other != own}
        holders |= {key: _holder(key, payloads, path) for key in sorted(elsewhere)}
    files = set(holders.values())
    if len(files) == 1:
        return files.pop()
    return _join({key: payloads[holder] for key, holder in holders.items()}, scratch / "joined.ptd")


def _external_keys(file: Any, plan: Any) -> set[str]:
    infos = [value.val.extra_tensor_info for value in plan.values if isinstance(value.val, schema.Tensor)]
    keys = {info.fully_qualified_name for info in infos if info and info.location == schema.TensorDataLocation.EXTERNAL}
    for delegate in plan.delegates:
        payload = file.program.backend_delegate_data[delegate.processed.index].data
        keys.update(key.decode() for key in _DELEGATE_KEY.findall(payload))
    return keys - set(file.named_data.pte_data if file.named_data else ())


def _read(path: Path) -> DataPayload:
    data = path.read_bytes()
    try:
        payload = FlatTensorSerializer().deserialize(Cord(data))
    except Exception as error:
        raise CaseError(f"{path.name} is truncated or damaged, or not a .ptd file: {describe(error)}") from None
    header = FlatTensorHeader.from_bytes(data[8:])
    if len(data) < header.segment_base_offset + header.segment_data_size:
        raise CaseError(f"{path.name} is truncated: it ends before its last weight does")
    return payload


def _holder(key: str, payloads: dict[Path, DataPayload], program: Path) -> Path:
    holders = [path for path, payload in payloads.items() if key in payload.named_data]
    if not holders:
        raise CaseError(
            f"{program.name} keeps weights in a .ptd file, but none beside it holds `{key}`. "
            "Put the file that write_tensor_data_to_file wrote in the same folder"
        )
    if len(holders) > 1:
        raise CaseError(
            f"the weight `{key}` of {program.name} could be that in any of {some(path.name for path in holders)}. "
            f"Name the right one {program.stem}.ptd"
        )
    return holders[0]


def _join(sources: dict[str, DataPayload], destination: Path) -> Path:
    """Write the weights of several files into one, since the runtime takes only one."""
    buffers = []
    entries = {}
    for index, (key, payload) in enumerate(sources.items()):
        entry = payload.named_data[key]
        buffers.append(payload.buffers[entry.buffer_index])
        entries[key] = replace(entry, buffer_index=index)
    with destination.open("wb") as joined:
        FlatTensorSerializer().serialize(DataPayload(buffers, entries)).write_to_file(joined)
    return destination
