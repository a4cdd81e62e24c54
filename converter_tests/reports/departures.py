"""The words for what `explain MODEL FILE` has found."""

import math
from collections.abc import Iterator

from ..core.errors import some
from ..core.result import Culprit, Result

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
