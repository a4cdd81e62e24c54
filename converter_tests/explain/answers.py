"""The worker's side of the search. `Searcher.ask` calls these functions by name."""

from collections import Counter
from dataclasses import replace

from ..case import process
from ..case.converted import Converted
from ..case.origin import toolchain_for
from ..case.pipeline import run_case
from ..case.stages import Stages
from ..core.artifact import Artifact
from ..core.case import Job
from ..core.errors import CaseError
from ..core.result import Culprit, Result, Stage
from ..model.exporting import is_python_decision, stopping_line
from ..model.subject import Subject
from .part import CallTree, Part, PartRequest
from .parts import modules
from .parts.blame import UNFREEZE, blame
from .parts.repair import repair
from .parts.subjects import exported, subject_of, whole
from .reproducers.writing import write_reproducer

__all__ = ["call_tree", "locate", "operators", "repair", "same_lines", "test_part", "write_reproducer"]

_OPERATORS_SHOWN = 30


def call_tree(request: PartRequest) -> CallTree:
    """Return the calls of modules that the whole model makes."""
    subject = whole(request.job)
    return modules.call_tree(subject.model.get(), subject.samples[0].inputs)


def operators(request: PartRequest) -> tuple[str, ...]:
    return exported(request.job, request.part).operators()


def same_lines(request: PartRequest) -> tuple[int, tuple[str, ...]]:
    """Return how often the whole model runs a part's operators from the part's lines, and its other operators."""
    part = request.part
    own = exported(request.job, replace(part, nodes=()))
    graph = exported(request.job, Part())
    caller = _caller(request.job, part)
    places = Counter((own.source_of([n]) or caller, own.nodes[n].target) for n in part.nodes or own.operators())
    everywhere = {name: (graph.source_of([name]), graph.nodes[name].target) for name in graph.operators()}
    found = Counter(everywhere.values())
    rest = tuple(name for name, place in everywhere.items() if place not in places)
    return min(found[place] // count for place, count in places.items()), rest


def _caller(job: Job, part: Part) -> str:
    if not part.module:
        return ""
    return modules.capture(whole(job).model.get(), whole(job).samples[0].inputs, part).caller


def test_part(request: PartRequest) -> Result:
    """Convert one part, and compare its file with it."""
    case = request.job.case
    # The budget of one of the whole model's outputs does not hold for a part's.
    criteria = replace(case.criteria, min_snr=tuple(pair for pair in case.criteria.min_snr if not pair[0]))
    if request.part.module or request.part.nodes:  # nor do the names of its layers
        options = tuple(option for option in case.target.options if option[0] != "keep_float")
        case = replace(case, target=replace(case.target, options=options))
    job = Job(replace(case, criteria=criteria), request.folder, low_memory=request.job.low_memory)

    def build(job: Job, stages: Stages) -> tuple[Converted, Subject]:
        tools = toolchain_for(replace(case, target=request.part.target or case.target))
        return (_Blamed if request.blame else Converted)(job, tools), subject_of(request.job, request.part)

    return run_case(job, build)


class _Blamed(Converted):
    """Its file is first run in the plainest way, to tell whether the converter or the runtime is at fault."""

    def supply(self, subject: Subject, stages: Stages) -> Artifact:
        artifact = super().supply(subject, stages)
        process.report((Stage.LOAD, stages.result))  # the plain runtime may crash too
        stages.record(culprit=blame(self.tools, subject, artifact))
        return artifact


def locate(request: PartRequest) -> Culprit:
    """Return a part's module, operators and source line. `request.failure` is the part's, with its culprit so far."""
    part = request.part
    failure = request.failure
    assert failure is not None and failure.culprit is not None
    caller = _caller(request.job, part)
    try:
        graph = exported(request.job, replace(part, nodes=()))
    except Exception as error:
        return _unexported(part, _named_line(request.job, part, failure) or caller, error, failure)
    names = part.nodes or graph.operators()
    module = ".".join(filter(None, (part.module, graph.module_of(names) if part.nodes else "")))
    ops = [graph.describe(name) for name in names[:_OPERATORS_SHOWN]]
    if len(names) > _OPERATORS_SHOWN:
        ops.append(f"and {len(names) - _OPERATORS_SHOWN} more")
    # Among operators that the search has not narrowed down, the last is no likelier than any other.
    has_line = len(graph.lines_of(names)) == 1 or (part.nodes and failure.culprit.complete)
    source = graph.source_of(names) if has_line else _named_line(request.job, part, failure)
    return Culprit(module, tuple(ops), source=source or caller)


def _named_line(job: Job, part: Part, failure: Result) -> str:
    """Return the first of a module's lines that calls an operator which the error names."""
    if not (failure.fault and failure.fault.operators):
        return ""
    subject = subject_of(job, replace(part, nodes=()))
    return modules.first_line_of(subject.model.get(), subject.samples[0].inputs, failure.fault.operators)


def _unexported(part: Part, other_line: str, error: Exception, failure: Result) -> Culprit:
    """Where the converter failed with export's own error, the line at which export stops is the culprit's."""
    is_the_failure = failure.fault is not None and failure.fault.kind == type(error).__name__
    line = stopping_line(error) if is_the_failure else ""
    if line and is_python_decision(error):
        note = f"that line makes a Python decision on a tensor's values, which no file can hold. {UNFREEZE}"
        return Culprit(part.module, source=line, blame="model", notes=(note,))
    untraced = "torch.export cannot trace this part, so it has no operators to list"
    note = str(error) if isinstance(error, CaseError) else untraced
    return Culprit(part.module, source=line or other_line, notes=(note,))
