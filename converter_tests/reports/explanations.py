"""The words for what `explain` has found: a layer that departs, or a quantized file that works."""

import math
from collections.abc import Iterator

from ..core.errors import some
from ..core.files import shown
from ..core.result import Culprit, FileFigures, LayerCost, Remedy, RemedyKind, Repair, Result
from ..core.task import counted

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
_WORTH_SAYING = 0.1  # milliseconds, below which the overhead of a call decides


def cost_words(layer: LayerCost) -> str:
    return "no numbers" if layer.noise is None else f"{layer.noise:.1%} noise"


def slower_line(repair: Repair | None) -> list[str]:
    """It comes before all else, since such a file may not be worth shipping."""
    if repair is None or not repair.file or len(repair.files) < 2:
        return []
    in_float, own = repair.files[0].latency_ms, repair.files[-1].latency_ms
    if in_float is None or own is None or own <= max(in_float, _WORTH_SAYING):
        return []
    return [f"slower than float: the repaired file takes {own:g} ms on this CPU, and the float file {in_float:g} ms"]


def _remedy_line(remedy: Remedy) -> str:
    before, after = ("does not run" if snr is None else f"{snr:g} dB" for snr in (remedy.snr_before_db, remedy.snr_db))
    won = "" if remedy.kind is RemedyKind.INPUTS else f": {before} -> {after}"
    return f"  {remedy.kind}{won}" + (f" ({remedy.detail})" if remedy.detail else "")


def _file_line(file: FileFigures) -> str:
    words = [f"{file.size / 1e6:.3g} MB", *([] if file.latency_ms is None else [f"{file.latency_ms:g} ms"])]
    words += [f"{file.reduced:.1%} of its multiply-adds quantized"] if file.reduced else []
    words += [f"{file.task.metric} {file.task.converted:.4g}"] if file.task else []
    return f"  {('plain' if file.name == 'failing' else file.name) + ':':7}{', '.join(words)}"


def repair_lines(repair: Repair) -> Iterator[str]:
    if repair.remedies:
        yield f"remedies, searched on {counted(repair.searched)}, each with the SNR before and after it:"
        yield from map(_remedy_line, repair.remedies)
    yield from (f"note: {note}" for note in repair.notes)
    if repair.layers:
        yield "the layers whose rounding makes the most noise:"
    for layer in repair.layers[:_NAMED]:
        yield f"  {layer.name} ({', '.join(layer.ops)}): {cost_words(layer)}"
        if layer.source:
            yield f"    {layer.source}"
    tried = f", of {repair.verdicts} that were checked" if repair.verdicts > 1 else ""
    yield f"the files{tried}:"
    yield from map(_file_line, repair.files)
    if repair.passes:
        return
    best = f"The best file, {shown(repair.file)}," if repair.file else "The plain file"
    state = "is in doubt" if repair.is_in_doubt else "still fails"
    if not repair.is_complete:
        yield f"the search ran out of time; give a larger --budget. {best} {state}"
    else:
        yield f"no fix is known{' for sure' * repair.is_in_doubt}. {best} {state}"
    if repair.is_complete and not repair.is_in_doubt:
        yield f"to try next: {_NEXT}"


def repaired_culprit_lines(culprit: Culprit) -> Iterator[str]:
    repair = culprit.repair
    assert repair
    if culprit.blame == "converter":
        yield f"at fault: the quantizer, which overflows a bias of {culprit.module}"
    else:
        yield "at fault: the precision, since the float file is right"
    yield from slower_line(repair)
    yield from repair_lines(repair)
    if repair.passes:
        yield f"fixed file: {shown(repair.file)}"
        yield "checked: the fixed file passes on inputs that the search did not use"
        yield f"to make it again: {repair.command}"
    elif repair.file:
        yield "because: " + repair.problem.partition("\n")[0]
