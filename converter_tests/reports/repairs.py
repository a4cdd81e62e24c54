"""The search for a quantized file that works, in words."""

from collections.abc import Iterator

from ..core.files import shown
from ..core.repair import FileFigures, LayerCost, Repair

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
