"""Keeps PyTorch's side of a zoo model between runs and targets: its probes, their outputs, and its layers' visibility.

An entry is one ``.npz`` file. One that is damaged or missing is simply computed again.
"""

import contextlib
import io
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from ..core import store
from ..core.arrays import read_npz
from ..core.errors import UsageError
from ..core.files import GIB, write_bytes
from ..core.finding import Finding
from ..core.result import Visibility
from ..core.sample import Sample, SampleKind
from ..model.fingerprint import digest_of
from ..model.flat import to_numpy
from ..model.subject import Subject, WeightsInUse

MAX_BYTES = GIB  # of all entries. Those that were used longest ago go first
_ENTRY = re.compile(r"[0-9a-f]{24}-[0-9a-f]{24}\.npz")


@dataclass(frozen=True)
class _Description:
    probes: list[tuple[str, str, bool]]  # each one's id, its words, and whether it is in range
    visibility: Visibility | None
    weights: WeightsInUse
    findings: tuple[Finding, ...]


def studied_once(subject: Subject, stem: Path | None, study: Callable[[Subject], Subject]) -> Subject:
    """Return what `study` does. `stem` is named after all that is known of the model before it is built.

    The entry's name adds the ordinary inputs and outputs that were just computed, so PyTorch must agree to the bit.
    """
    if stem is None:
        return study(subject)
    arrays = (array for one in subject.samples for array in (*map(to_numpy, one.inputs), *one.expected))
    entry = stem.with_name(f"{stem.name}-{digest_of(arrays, f'{subject.dynamic_axes}{subject.findings}')}.npz")
    with contextlib.suppress(OSError, UsageError, ValueError, KeyError):
        return _recall(subject, entry)
    studied = study(subject)
    with contextlib.suppress(OSError, UsageError):  # a full disk costs only the next run's time
        _keep(studied, entry)
    return studied


def _recall(subject: Subject, entry: Path) -> Subject:
    arrays = read_npz(entry)
    description = store.decode(_Description, json.loads(arrays["description"].item()))
    probes = []
    for number, (name, words, in_range) in enumerate(description.probes):
        inputs = tuple(torch.from_numpy(arrays[f"{number}-in-{place}"]) for place in range(len(subject.input_names)))
        expected = [arrays[f"{number}-out-{place}"] for place in range(len(subject.names))]
        probes.append(Sample(name, SampleKind.PROBE, words, inputs, expected, in_range))
    entry.touch()
    print("the probes' outputs and the layers' visibility are those that an earlier case computed")
    return replace(
        subject,
        samples=[*subject.samples, *probes],
        visibility=description.visibility,
        weights=description.weights,
        findings=description.findings,
    )


def _keep(subject: Subject, entry: Path) -> None:
    probes = [sample for sample in subject.samples if sample.is_probe]
    described = [(probe.id, probe.words, probe.in_range) for probe in probes]
    description = _Description(described, subject.visibility, subject.weights, tuple(subject.findings))
    arrays = {"description": np.array(store.to_json(description))}
    for number, probe in enumerate(probes):
        arrays.update({f"{number}-in-{place}": to_numpy(tensor) for place, tensor in enumerate(probe.inputs)})
        arrays.update({f"{number}-out-{place}": array for place, array in enumerate(probe.expected)})
    data = io.BytesIO()
    np.savez(data, allow_pickle=False, **arrays)
    entry.parent.mkdir(exist_ok=True)
    write_bytes(entry, data.getvalue())
    _trim(entry.parent)


def _trim(folder: Path) -> None:
    entries = [(file.stat(), file) for file in folder.iterdir() if _ENTRY.fullmatch(file.name)]
    total = 0
    for status, file in sorted(entries, key=lambda pair: -pair[0].st_mtime_ns):
        total += status.st_size
        if total > MAX_BYTES:
            file.unlink(missing_ok=True)
