"""The words for what `explain` has found: a layer that departs, or a quantized file that works."""

import math
from collections.abc import Iterator

from ..core.errors import some
from ..core.files import shown
from ..core.result import Culprit, FileFigures, LayerCost, Repair, Result

# The words for what `explain MODEL FILE` has found.

_NOISIEST = 3
_EXACT = 60.0  # dB


def departure_lines(culprit: Culprit) -> Iterator[str]:
    departure = culprit.departure
    assert departure
    if departure.is_exact:
        yield f"culprit: {culprit.module or 'the forward of the model itself'} ({culprit.ops[0]})"
        if len(departure.layers) > 1:
            yield f"  the file computes these as one: {', '.join(departure.layers)}"
    elif departure.layers:
        yield "culprit: one of these layers; the values do not show which"
        yield from (f"  {layer}" for layer in departure.layers)
    else:
        yield "culprit: the runtime's optimised kernels. Without them, every layer is right"
    if culprit.source:
        yield f"source: {culprit.source}"
    if departure.file_ops:
        yield f"in the file: {'; '.join(departure.file_ops)}"
    if culprit.cause:
        yield f"what is wrong: {culprit.cause}"
    if culprit.error:
        yield f"there: {culprit.error}"
    if departure.is_confirmed and culprit.blame == "converter":
        yield "checked: given the file's value there, the layers that follow agree again"
    if departure.others:
        yield f"it also departs at: {some(departure.others)}"
    yield from (f"note: {note}" for note in culprit.notes)


def noisiest_line(result: Result) -> Iterator[str]:
    """Where a file fails and no layer is to blame, even the slightest difference is a lead."""
    limit = math.inf if result.failed and not result.culprit else _EXACT
    noisy = sorted((one for one in result.layers if one.snr_db < limit and not one.departs), key=lambda one: one.snr_db)
    if noisy:
        words = (f"{one.name or 'forward'} ({one.op}, {one.snr_db} dB)" for one in noisy[:_NOISIEST])
        yield f"the noisiest of the layers that agree: {', '.join(words)}"


# The search for a quantized file that works, in words.

_NAMED = 5  # layers
_NEXT = "calibrate on more of its real inputs, take precision=int8-dynamic or fp16, or train with quantization"


def cost_words(layer: LayerCost) -> str:
    return "no numbers" if layer.loss is None else f"{max(layer.loss, 0):.1%} loss, {layer.noise:.1%} noise"


def _file_line(file: FileFigures) -> str:
    words = [f"{file.task.metric} {file.task.converted:.4g}" if file.task else "no metric", f"{file.size / 1e6:.3g} MB"]
    words += [] if file.latency_ms is None else [f"{file.latency_ms} ms"]
    return f"  {file.name + ':':9}{', '.join(words)}, {file.reduced:.1%} of its multiply-adds quantized"


def repair_lines(repair: Repair) -> Iterator[str]:
    yield "at fault: the precision, since the float file is right"
    if repair.calibration:
        yield "ranges taken from the inputs that the search used did better than those of the calibration data"
    if repair.layers:
        yield "the layers that cost most, each quantized alone:"
    for layer in repair.layers[:_NAMED]:
        yield f"  {layer.name} ({', '.join(layer.ops)}): {cost_words(layer)}"
        if layer.source:
            yield f"    {layer.source}"
    inputs = next((file.task.inputs for file in repair.files if file.task), None)
    yield f"searched on {repair.searched} inputs" + (f", and checked on {inputs} others:" if inputs else "")
    yield from map(_file_line, repair.files)
    problem = repair.problem.partition("\n")[0]
    if repair.passes:
        yield f"fixed file: {shown(repair.file)}"
        yield "checked: the fixed file passes"
    elif repair.is_in_doubt:
        yield f"no fix is known for sure. The best file, {shown(repair.file)}, is blind: {problem}"
    else:
        yield f"no fix is known. The best file, {shown(repair.file)}, still fails: {problem}"
        yield f"to try next: {_NEXT}"
    if not repair.is_complete:
        yield "note: the time budget ended the search, so a better file may exist; see --budget"
    yield f"to make it again: {repair.command}"
    yield f"the quantizer's own recipe for it: {shown(repair.recipe)}"
