"""Converts forms of a model, quantizes their files, and measures each file on the inputs of the search."""

import contextlib
import itertools
import math
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import fx

from ...case.converted import compiled, fill_heap_gaps
from ...core.artifact import Artifact, Precision
from ...core.errors import CaseError, OutOfTime, UsageError, describe
from ...core.files import clear
from ...core.result import Remedy
from ...core.sample import Outputs
from ...model.flat import to_numpy
from ...model.subject import Subject
from ...model.tracing import in_form
from ...targets.interface import Model, NewWeights, Tuning, Workspace
from ...targets.protocols import Tunable
from ...targets.toolchain import Toolchain
from ...targets.wiring import connect
from ...verdict.evidence import open_and_run
from ...verdict.strict import judge_file
from .files import FloatFile
from .network import Inputs, ModelOperator, Network
from .noise import Range, Reference
from .ranges import best_ranges, with_room

NO_RESULT = -math.inf  # the SNR of a file that cannot be made, or does not run
_TIMED_CALLS = 15
_TIMED_SECONDS = 2.0  # after which it stops at two calls
_ROOM_IN_INT16 = 4.0  # times the observed range


class NotEqual(CaseError):
    pass


@dataclass(frozen=True)
class Calibrated:
    """An equal form of the model, with its float file and that file's ranges."""

    file: FloatFile
    ranges: dict[str, Range] = field(default_factory=dict)  # by the names of the file's tensors
    observed: dict[str, Range] = field(default_factory=dict)
    node_ranges: dict[fx.Node, Range] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    """All that makes one quantized file."""

    form: Calibrated
    weights: Mapping[str, NewWeights] = field(default_factory=dict)  # by operator
    in_int16: frozenset[ModelOperator] = frozenset()
    in_float: frozenset[ModelOperator] = frozenset()

    @property
    def tuning(self) -> Tuning:
        file = self.form.file
        in_float = file.names_of(self.in_float | file.masked)
        weights = {name: own for name, own in self.weights.items() if name not in in_float}
        ranges = self.form.ranges | _int16_ranges(self)
        return Tuning(ranges, weights, in_float, file.names_of(self.in_int16 - file.masked))


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    artifact: Artifact | None  # None if the quantizer refuses
    snr: float  # in dB
    remedies: tuple[Remedy, ...] = ()  # those that led to it


def _int16_ranges(plan: Plan) -> dict[str, Range]:
    """A tensor that only int16 operators touch has steps to spare, so it need clip nothing."""
    file = plan.form.file
    ranges = {}
    for keys, origins in file.shared_scales():
        for key in keys if origins and origins <= plan.in_int16 else ():
            if key in file.twins and (name := file.name_of(key)) in plan.form.observed:
                ranges[name] = with_room(file.twins[key], plan.form.observed[name], _ROOM_IN_INT16)
    return ranges


class Bench:
    def __init__(
        self, tools: Toolchain, subject: Subject, reference: Reference, samples: Sequence[Inputs], folder: Path
    ) -> None:
        self.tools = tools
        self.reference = reference
        self.samples = samples  # to fit scales and weights to. The reference has others
        self.deadline = math.inf
        self._subject = subject
        self._folders = (folder / str(number) for number in itertools.count(1))

    def check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTime

    def _workspace(self, tuning: Tuning | None = None) -> Workspace:
        self.check_time()
        folder = next(self._folders)
        clear(folder)
        return Workspace(folder, self.tools.threads, tuning=tuning)

    def convert(self, network: Network, model: Model | None = None) -> FloatFile:
        """`model` is converted in the network's place."""
        tools = self.tools
        workspace = self._workspace()
        model = model or network.to_convert()
        with fill_heap_gaps(model.module):
            taken = in_form(model, tools.flow.converters[0].takes(tools.options))
            artifact = compiled(tools.exporter.convert(taken, tools.options, workspace), tools, workspace)
        return FloatFile(tools, artifact.set_aside(), network, self.samples[0])

    def proven(self, file: FloatFile) -> FloatFile:
        """Raise unless it computes what the original model does, on every input and probe."""
        tools = replace(self.tools.on_cpu, precision=Precision.FP32)
        judgement = judge_file(self._subject, open_and_run(tools, file.artifact, self._subject))
        if judgement.has_fault:
            raise NotEqual(f"its float file differs from the model: {judgement.findings[0].message}")
        return file

    def calibrated(self, file: FloatFile) -> Calibrated:
        self.check_time()
        observed = file.observed_ranges([*self.samples, *self.reference.samples])
        self.check_time()
        of_twins: dict[fx.Node, Range] = {}
        for key, node in file.twins.items():
            if node.meta["origin"] not in file.masked:
                of_twins.setdefault(node, observed[key])
        best = best_ranges(file.network, of_twins, self.reference)
        # A tensor may have been like its twin on one input only.
        chosen = {key: best[node] for key, node in file.twins.items() if observed[key] == of_twins.get(node)}
        by_name = ({file.name_of(key): own for key, own in one.items()} for one in (observed | chosen, observed))
        return Calibrated(file, next(by_name), next(by_name), best)

    def trial(self, plan: Plan) -> Candidate:
        file = plan.form.file
        workspace = self._workspace(plan.tuning)
        try:
            artifact = self.tools.quantizer.quantize(file.artifact, file.network.model, self.tools.options, workspace)
        except UsageError:
            raise
        except Exception as error:
            print(f"the quantizer refuses: {describe(error)}")
            return Candidate(plan, None, NO_RESULT)
        snr = self.snr(artifact)
        print(f"{len(plan.in_int16)} operators in int16 and {len(plan.in_float)} in float: {snr:.1f} dB", flush=True)
        return Candidate(plan, artifact, snr)

    def placed(self, trial: Candidate, folder: Path) -> Artifact:
        """Copy a file into a folder beside its float file, with all that a verdict needs."""
        assert trial.artifact is not None
        assert isinstance(self.tools.quantizer, Tunable)
        source = trial.plan.form.file.artifact
        clear(folder, sparing=())
        for made in (trial.artifact, source):
            shutil.copytree(made.path.parent, folder, dirs_exist_ok=True)
        tuned = None
        if weights := trial.plan.tuning.weights:
            tuned = replace(source, path=source.path.parent.with_name("tuned") / source.path.name)
            clear(tuned.path.parent)
            self.tools.quantizer.write_tuned(source, weights, tuned.path)
        unquantized = replace(source, path=folder / source.path.name)
        return replace(trial.artifact, path=folder / trial.artifact.path.name, unquantized=unquantized, tuned=tuned)

    @contextlib.contextmanager
    def _running(self, artifact: Artifact, tools: Toolchain) -> Iterator[Callable[[Inputs], Outputs]]:
        """An output of a fixed size comes with its padding, as the network returns it."""
        whole = tuple(replace(port, count="", is_count=False) for port in artifact.outputs)
        with tools.open(artifact) as file:
            runner = connect(file, replace(artifact, outputs=whole))
            yield lambda inputs: [output.copy() for output in runner.run(list(map(to_numpy, inputs)))]

    def snr(self, artifact: Artifact) -> float:
        try:
            with self._running(artifact, self.tools) as run:
                return self.reference.snr(list(map(run, self.reference.samples)))
        except UsageError:
            raise
        except Exception as error:  # not every mix of types has kernels
            print(f"that file does not run: {describe(error)}")
            return NO_RESULT

    def latencies(self, artifacts: Sequence[Artifact]) -> list[float | None]:
        """Return each file's fastest call, in milliseconds of one thread. They take turns, to meet the same load."""
        times: dict[Path, list[float]] = {artifact.path: [] for artifact in artifacts}
        deadline = time.monotonic() + _TIMED_SECONDS
        with contextlib.ExitStack() as files:
            runs = {}
            for artifact in artifacts:
                with contextlib.suppress(Exception):  # the plain file may be one that does not run
                    run = files.enter_context(self._running(artifact, replace(self.tools.on_cpu, threads=1)))
                    run(self.samples[0])
                    runs[artifact.path] = run
            for done in range(_TIMED_CALLS):
                for path, run in runs.items() if done < 2 or time.monotonic() < deadline else ():
                    started = time.process_time()
                    run(self.samples[0])
                    times[path].append(time.process_time() - started)
        return [round(1000 * min(own), 2) if own else None for own in times.values()]
