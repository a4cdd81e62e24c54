"""The phrases that every report shares."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..core.artifact import Arithmetic, GpuUse, Refusal, TensorInfo
from ..core.errors import cause_of, some, some_inputs
from ..core.files import shown
from ..core.model_settings import Weights
from ..core.result import INFINITE, Culprit, Quantization, Result, Rewrite, Status, Support
from ..core.store import SELECTION
from ..core.task import RELATIVE, Chosen, TaskKind, TaskResult, loss_words
from ..core.text import printable
from ..sources import OPS
from .explanations import departure_lines, noisiest_line, repair_lines, repaired_culprit_lines, slower_line

# The support matrix: operators by targets, with what became of each sample.


def is_operator(result: Result) -> bool:
    return result.model.startswith(f"{OPS.name}/") and (bool(result.trials) or result.status is Status.SKIPPED)


def matrix(results: Iterable[Result]) -> dict[str, dict[str, Result]]:
    """By operator and by target. An operator that has no sample on any target is not in it."""
    rows: dict[str, dict[str, Result]] = {}
    for result in filter(is_operator, results):
        rows.setdefault(result.model.partition("/")[2], {})[result.target] = result
    return {name: row for name, row in rows.items() if any(result.trials for result in row.values())}


def sample_counts(results: Iterable[Result]) -> str:
    """Such as "7 right, 2 refused"."""
    found = Counter(trial.support for result in results for trial in result.trials)
    return ", ".join(f"{found[kind]} {kind}" for kind in Support if found[kind])


_LAYERS = 5  # that are named
_REFUSED = 5  # operators that are named
_EXACT = 120  # dB
_REWRITES = 2  # lines of the model that the terminal quotes for one method
_LINE = 800  # characters of one line of a message, on the terminal
_LARGE_ERROR = 0.01  # of an output's scale. Only huge or unstable values pass with more
_BLIND = "blind means that no fault was found, but that the evidence is too weak for a pass:"
# The findings on which the reader of a pass cannot act. The reports have them, and the terminal leaves them out.
_MINOR = {
    *("files-read", "conditioned", "copy-compared", "excused"),
    *("invalid-probes", "unstable-probes", "probes-past-limit", "probes-not-held", "probes-loosely"),
    *("probes-in-float32", "overflows-unwatched", "drift-unstable", "few-steps"),
    *("undefined-rows", "padding-left-out", "samples-refused"),
    *("unmeasured-layers", "weights-unread", "weights-unmatched", "weights-undecided"),
}
_ON_IMAGES = ("images-prepared", "unlike-training", "other-colour-order")  # notes that every front end shows


def tally(results: Iterable[Result]) -> str:
    results = [result for result in results if result.key != SELECTION]  # that one stands for no case
    counts = Counter("unfinished" if result.is_missing else result.status for result in results)
    resumed = sum(result.cached for result in results)
    parts = [
        f"{counts[status]} {status}" + (f" ({resumed} resumed)" if status is Status.PASS and resumed else "")
        for status in (*Status, "unfinished")
        if counts[status]
    ]
    return ", ".join(parts) or "no results"


def outcome(result: Result) -> str:
    if result.is_missing:
        return "unfinished"
    return (
        f"{result.status} at {result.stage}"
        if result.status in (Status.ERROR, Status.CRASH, Status.TIMEOUT)
        else result.status
    )


def _figure(result: Result) -> tuple[str, str]:
    """Return the one number that says how close the converted model is, and a format that names it."""
    for finding in result.findings:
        if finding.code == "saturation-costs":
            metric = str(finding.data["metric"]).removeprefix(RELATIVE)
            return f"loses {finding.data['loss']:.1%}", f"%s in {metric} on this processor"
    metrics = [task for task in result.tasks if task.labelled or task.task is not TaskKind.VALUES]
    if metrics and result.quantization:
        worst = max(metrics, key=lambda task: task.loss)
        about = "" if all(task.labelled for task in result.tasks) else "about "
        return f"loses {about}{max(worst.loss, 0):.1%}", "%s in " + worst.metric.removeprefix(RELATIVE)
    if result.snr_db is not None:
        return f"{result.snr_db:.1f} dB", "SNR %s"
    wrong = [output for output in result.outputs if output.problem]
    if any(output.nans for output in wrong):
        return "NaN", "%s in an output"
    error = result.relative_error
    # The error of the floats says nothing about a wrong shape or integer beside them.
    if error is None or (wrong and all(output.relative_error is None for output in wrong)):
        return "", "%s"
    shares = [output.in_tolerances for output in result.outputs if output.in_tolerances is not None]
    if result.status is Status.PASS and error > _LARGE_ERROR and shares:
        return f"{max(shares):.0%} of the tolerance", "error %s"
    if error >= INFINITE:
        return "infinite", "%s error"
    return f"{error:.1e}", "error %s of the output's scale"


def figure(result: Result) -> str:
    """For a table that says what its figures are."""
    return _figure(result)[0]


def named_figure(result: Result) -> str:
    number, words = _figure(result)
    return words.replace("%s", number, 1)


def machine(environment: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The environment as labelled lines. A file from another release may lack any of it."""
    labels = {
        "command": "Command",
        "started": "Started",
        "seconds": "Seconds",
        "platform": "Platform",
        "cpu": "CPU",
        "cores": "Cores",
    }
    labels |= {"memory_gib": "Memory (GiB)", "python": "Python", "packages": "Packages", "merged_from": "Merged from"}
    lines = []
    for key, label in labels.items():
        value = environment.get(key)
        if isinstance(value, Mapping):
            value = [f"{name} {version}" for name, version in value.items()]
        if value is not None:
            lines.append((label, printable(", ".join(map(str, value)) if isinstance(value, list) else str(value))))
    return lines


def by_cause(results: Iterable[Result]) -> list[tuple[str, list[Result]]]:
    """The failures in groups, largest first."""
    groups: dict[str, list[Result]] = {}
    for result in results:
        if result.failed:
            broken = (one.message for one in result.trials if one.support is Support.BROKEN and one.message)
            cause = cause_of(next(broken, result.message))
            detail = "" if result.status in (Status.MISMATCH, Status.BLIND) else f": {cause}"
            place = f" on {result.target}" if result.target else ""
            groups.setdefault(f"{outcome(result)}{place}{detail}", []).append(result)
    return sorted(groups.items(), key=lambda group: -len(group[1]))


def _layout(tensor: TensorInfo) -> str:
    if tensor.is_channels_last_in_memory:
        return "with its channels last in memory"
    if tensor.memory_order:
        return f"in the memory order {list(tensor.memory_order)}"
    return {3: "NWC", 5: "NDHWC"}.get(len(tensor.shape), tensor.layout.upper()) if tensor.layout else ""


def tensor_line(tensor: TensorInfo) -> str:
    shape = "x".join(map(str, tensor.shape)) or "scalar"
    words = [tensor.name, tensor.dtype, f"up to {shape}" if tensor.is_bounded else shape, _layout(tensor)]
    if tensor.scale is not None:
        words.append(f"scale {tensor.scale:.9g}, zero point {tensor.zero_point}")
    line = " ".join(filter(None, words))
    if tensor.is_count:
        return f"{line}; a count of rows, which the model does not have"
    if tensor.count:
        line += f", padded along axis {tensor.row_axis} past the count in {tensor.count}"
    if tensor.model_name and (tensor.model_name != tensor.name or tensor.model_dtype):
        line += f"; the model's `{tensor.model_name}`"
    return f"{line}, which is {tensor.model_dtype} there" if tensor.model_dtype else line


def fix_check(culprit: Culprit) -> str:
    whole = {True: ", and so does the whole model", False: ", but the whole model still fails", None: ""}
    if culprit.fixed_file:
        return f"the whole model passes with it, as {shown(culprit.fixed_file)}"
    return f"this part passes with the fix{whole[culprit.fixes_model]}"


def culprit_lines(culprit: Culprit) -> list[str]:
    if culprit.repair:
        return list(repaired_culprit_lines(culprit))
    if culprit.departure:
        return list(departure_lines(culprit))
    others = {True: "others remain without this part", False: "none: the rest of the model passes", None: "not checked"}
    lines = [f"culprit: {culprit.module or 'the forward of the model itself'}", *(f"  {op}" for op in culprit.ops)]
    if culprit.source:
        lines.append(f"source: {culprit.source}")
    lines += [f"there: {culprit.error}", f"failed: {culprit.failures} of {culprit.attempts} conversions"]
    lines += [f"at fault: {culprit.blame}"]
    lines += [f"other faults: {'the same line again' if culprit.same_line else others[culprit.others_remain]}"]
    if culprit.fix:
        advice, *code = culprit.fix.splitlines()
        lines += [f"fix: {advice}", *(f"    {line}" for line in code), f"checked: {fix_check(culprit)}"]
    else:
        lines.append("fix: none is known")
    if culprit.reproducer:
        lines.append(f"reproducer: {shown(culprit.reproducer)} (it contains this part's weights and inputs)")
    return [*lines, *(f"note: {note}" for note in culprit.notes)]


def fault_lines(groups: Sequence[Sequence[Result]], failures: Sequence[Result]) -> list[str]:
    """How a hunt ends. Each group holds the explained failures that have one cause."""
    lines = [f"{len(groups)} distinct fault{'s' * (len(groups) != 1)}"] if failures else []
    for number, group in enumerate(groups, 1):
        assert group[0].culprit
        head = f"\nfault {number}, {outcome(group[0])} on {group[0].target}, in {some(one.model for one in group)}"
        lines.append(indented(head, [printable(line) for line in culprit_lines(group[0].culprit)]))
    explained = {one.key for group in groups for one in group}
    rest = [one.model for one in failures if one.key not in explained]
    if rest:
        lines.append(printable(f"\nnot explained, for lack of --budget or of a layer to find: {some(rest)}"))
    return lines


def _cost_lines(cost: Quantization, with_layers: bool) -> list[str]:
    line = cost.precision + ("" if cost.arithmetic == Arithmetic.FLOAT32 else ", computed in float16")
    line += f": {cost.size / 1e6:.3g} MB" + ("" if cost.latency_ms is None else f", {cost.latency_ms} ms")
    lines = [line + (f"; float: {cost.float_size / 1e6:.3g} MB, {cost.float_latency_ms} ms" if cost.float_size else "")]
    noisy = [layer for layer in cost.layers[:_LAYERS] if layer.snr_db < _EXACT]
    if noisy and with_layers:
        lines.append("the noisiest layers, each by itself:")
        lines += [f"  {layer.snr_db:5.1f} dB  {layer.name} ({layer.op})" for layer in noisy]
    return lines


def _gpu_lines(gpu: GpuUse) -> list[str]:
    line = f"{'software ' * gpu.software}GPU: {gpu.adapter}; it ran {gpu.on_gpu} of {gpu.operators} operators"
    if gpu.partitions > 1:
        line += f", in {gpu.partitions_on_gpu} of the {gpu.partitions} partitions that its refusals leave"
    kinds: dict[tuple[str, str], list[Refusal]] = {}
    for refusal in gpu.refused:
        kinds.setdefault((refusal.op, refusal.reason), []).append(refusal)
    return [line] + [
        f"  refused: {op} x{sum(one.count for one in group)} in {some((one.module for one in group), 4)} ({reason})"
        for (op, reason), group in kinds.items()
    ]


def rewrite_lines(rewrites: Iterable[Rewrite], brief: bool = False) -> list[str]:
    """Two lines for each line of the model, however many modules run it. In brief, one for a much-used method."""
    methods: dict[str, dict[tuple[str, str], list[str]]] = {}
    for rewrite in rewrites:
        places = methods.setdefault(rewrite.method, {})
        places.setdefault((rewrite.operator, rewrite.source), []).append(rewrite.module or "forward")
    lines = []
    for method, places in methods.items():
        if brief and len(places) > _REWRITES:
            operators = dict.fromkeys(operator for operator, _ in places)
            modules = dict.fromkeys(name for names in places.values() for name in names)
            lines.append(f"rewritten: {some(operators)} at {len(places)} places in {some(modules, 3)}, as {method}")
            continue
        for (operator, source), names in places.items():
            what = f"{operator} in {some(names, 3)}, as " if operator else ""
            lines.append(f"rewritten: {what}{method}")
            lines += [f"  {source}"] if source else []
    return lines


def task_words(task: TaskResult) -> str:
    how = {Chosen.GIVEN: "as --task says", Chosen.LABELS: "by its labels", Chosen.INFERRED: "inferred"}
    return f"task {task.task}, {how[task.chosen]}" if task.chosen in how else "task unknown, so plain values"


def _task_line(task: TaskResult) -> str:
    return f"{task.output} ({task_words(task)}): {loss_words(task)}"


def _minor(result: Result) -> set[str]:
    return {finding.message for finding in result.findings if finding.code in _MINOR}


def _minor_words(count: int) -> str:
    return f"{count} minor point{'s' * (count != 1)}, listed in the full results"


def _note_lines(result: Result, brief: bool) -> list[str]:
    minor = _minor(result) if brief else set()
    unchecked = [note for note in result.unchecked if note not in minor]
    if len(unchecked) < len(result.unchecked):
        unchecked.append(_minor_words(len(result.unchecked) - len(unchecked)))
    notes = [note for note in result.notes if note not in result.unchecked and note not in minor]
    return [*(f"not checked: {note}" for note in unchecked), *(f"note: {note}" for note in notes)]


def facts(result: Result, brief: bool = False) -> list[str]:
    """What is worth saying about a result besides its message, pass or not."""
    lines = list(map(_task_line, result.tasks))
    counts = result.recognition
    if counts:
        lines.append(
            f"top-1 on {counts.images} inputs: PyTorch {counts.pytorch_correct}, converted {counts.converted_correct}; "
            f"they agree on {counts.agreeing}"
        )
    for output in result.outputs:
        has_task = any(task.output == output.name for task in result.tasks)
        if output.snr_db is not None and not (brief and has_task):
            limit = "" if output.min_snr_db is None else f" (noise limit {output.min_snr_db:g} dB)"
            line = f"{output.name}: SNR {output.snr_db:.1f} dB{limit}"
            if output.cosine is not None:
                line += f", cosine similarity {output.cosine:.4f}"
            if output.top1_agreement is not None and output.top5_agreement is not None and not has_task:
                line += f", top-1 agreement {output.top1_agreement:.0%}, top-5 {output.top5_agreement:.0%}"
            lines.append(line)
        if output.agreement is not None:
            lines.append(f"{output.name}: {output.agreement:.1%} of its values are equal")
        if output.top1_changed and not (has_task or brief):
            lines.append(f"  another top class: {some_inputs(output.top1_changed)}")
    drift = result.drift
    if drift:
        lines.append(
            f"drift over {len(drift)} steps, each side on its own state: {drift[0]:.1e} on the first, "
            f"{drift[-1]:.1e} on the last, {max(drift):.1e} at most"
        )
    if len(result.trials) > 1:
        lines.append(f"samples: {sample_counts([result])}")
        refused = [trial for trial in result.trials if trial.support is Support.REFUSED]
        if result.status is not Status.SKIPPED:
            for trial in refused[:_REFUSED]:
                lines += [f"  refused: {trial.call}", f"    {trial.message[:150]}"]
    if result.quantization and not result.repair:  # a repair lists its files itself
        lines += _cost_lines(result.quantization, not (brief or result.failed))  # a failure's message names them
    lines += noisiest_line(result)
    lines += rewrite_lines(result.rewrites, brief)
    if result.repair:
        lines += repair_lines(replace(result.repair, layers=()) if brief else result.repair)
    if result.latency and result.repair:  # which has given the file's
        lines.append(f"PyTorch: {result.latency.pytorch_ms:g} ms")
    elif result.latency:
        lines.append(f"latency on one thread: {result.latency.file_ms:g} ms; PyTorch: {result.latency.pytorch_ms:g} ms")
    if result.gpu:
        lines += _gpu_lines(result.gpu)
    if result.status is Status.PASS and result.visibility:
        seen = result.visibility
        measured = seen.layers > len(seen.unmeasured)
        fault = "a gross fault" if result.quantization else "a fault"
        layers = f"; {fault} would show in {seen.visible} of {seen.layers} layers" if measured else ""
        weights = "the model's own" if result.weights == Weights.UNTOUCHED else result.weights
        if result.checkpoint and result.weights != Weights.CONDITIONED:
            weights = "the checkpoint's"
        lines.append(f"checked: {weights} weights, {len(result.probes) or 'no'} probes{layers}")
    lines += _note_lines(result, brief)
    if result.checkpoint and not brief:
        lines.append(f"checkpoint: {shown(result.checkpoint)}")
    if result.failing_input and result.failing_input.file:
        lines.append(f"that input: {shown(result.failing_input.file)}")
    if result.artifact:
        lines.append(f"file: {shown(result.artifact)}")
    if result.artifact and result.sha256:
        if result.weights == Weights.CONDITIONED:
            lines.append("do not ship it: its weights were replaced with ones made for the test")
        lines.append(f"sha256: {result.sha256}")
        lines += [f"input: {tensor_line(tensor)}" for tensor in result.file_inputs]
        lines += [f"output: {tensor_line(tensor)}" for tensor in result.file_outputs]
    return lines


def pass_summary(results: Sequence[Result]) -> list[str]:
    """What must be said of passes whose details are not shown: how images were prepared, and what was not checked."""
    findings = (finding for result in results if result.status is Status.PASS for finding in result.findings)
    prepared = dict.fromkeys(finding.message for finding in findings if finding.code in _ON_IMAGES)
    return [*(printable(f"note: {line}") for line in prepared), *unchecked_summary(results)]


def unchecked_summary(results: Iterable[Result], limit: int = 20) -> list[str]:
    """What the passes did not check, with what several share said once. Nothing, if they checked everything."""
    passes = [result for result in results if result.status is Status.PASS and result.unchecked]
    if not passes:
        return []
    models: dict[tuple[str, str], list[str]] = {}
    minor = 0
    for result in passes:
        for line in result.unchecked:
            if line in _minor(result):
                minor += 1
            else:
                models.setdefault((result.target, line), []).append(result.model)
    groups: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for (target, line), names in models.items():
        groups.setdefault((target, tuple(names)), []).append(line)
    lines = [f"not checked by {len(passes)} of the passes:"]
    for (target, sharing), unchecked in list(groups.items())[:limit]:
        shortened = [textwrap.shorten(line, 200, placeholder=" ...") for line in unchecked[:3]]
        if len(unchecked) > 3:
            shortened.append(f"and {len(unchecked) - 3} more")
        lines += [f"  {some(sharing)} on {target}:", *(f"    {line}" for line in shortened)]
    if len(groups) > limit:
        lines.append(f"  and {len(groups) - limit} more, which are in report.html")
    if minor:
        lines.append(f"  {_minor_words(minor)}")
    return [printable(line) for line in lines]


def _cut(line: str) -> str:
    """The end stays, since it names the model's line."""
    if len(line) <= _LINE:
        return line
    start, end = line[: _LINE // 2], line[-_LINE // 4 :]
    return f"{start} [{len(line) - len(start) - len(end)} characters are left out] {end}"


def details(result: Result, for_terminal: bool = False) -> list[str]:
    brief = for_terminal and not result.failed
    lines = slower_line(result.repair)
    lines += [_BLIND] if result.status is Status.BLIND else []
    lines += [_cut(line) if for_terminal else line for line in result.message.splitlines()]
    lines += [*(f"hint: {hint}" for hint in result.hints), *facts(result, brief)]
    if result.failed and result.log and not result.wrong_call:
        lines.append(f"log: {shown(result.log)}")
    if result.culprit:
        lines += culprit_lines(result.culprit)
    elif result.explain_command and not result.repair:
        lines.append(f"to find the layer: {result.explain_command}")
    return [printable(line) for line in lines]


def indented(head: str, lines: Sequence[str]) -> str:
    return "\n  ".join([printable(head), *"\n".join(lines).splitlines()])


def result_text(result: Result) -> str:
    figure = f" ({named_figure(result)})" if named_figure(result) else ""
    head = f"{result.model} on {result.target}: {outcome(result)}{' (resumed)' * result.cached}{figure}"
    return indented(head, details(result, for_terminal=True))


def failure_text(result: Result) -> str:
    return indented(f"{result.model} on {result.target}: {outcome(result)}", details(result, for_terminal=True))
