"""Learns what a converter refuses or gets wrong, by converting operators together and splitting a pack that fails."""

import pickle
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ... import targets
from ...case.converted import Converted
from ...case.origin import toolchain_for
from ...case.packs import plainly_right
from ...case.pipeline import run_case
from ...case.sandbox import Death, Sandbox
from ...case.stages import Stages
from ...compare.tolerance import SAMPLE_FLOOR, Rule
from ...core.artifact import NCHW
from ...core.case import Case, Job
from ...core.disk_cache import DiskCache
from ...core.environment import cpu_name, installed_stamp, package_stamp, stamp
from ...core.errors import PACKAGE, UsageError
from ...core.files import MIB, clear, digest, folder_name
from ...core.result import Result, Stage
from ...core.sample import Sample, SampleKind
from ...model.flat import Flat, Tensors
from ...model.subject import Subject
from ...verdict.evidence import Evidence
from ...verdict.strict import judge_file
from .building import traced
from .calls import StepCall
from .program import Program, ProgramModule, Values

_PACK = 64  # operators
_PACK_BYTES = 32 * MIB  # of their operands and results
_WAITING_BYTES = 1024 * MIB
_SECONDS = 300  # for one stage of one pack
_RANK = 4  # of a file's inputs and outputs, so that they are no reason to refuse it
_ONLY_OF_THE_WHOLE = ("precision", "io", "calibrator", "keep_float", "recipe", "dynamic", "rewrite", "max_rows")
_UNROLLED = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_WRONG_VALUES = "it converts, but its values are wrong"


@dataclass(frozen=True)
class Problem:
    reason: str = ""  # empty where there is none
    is_refusal: bool = False  # rather than a file that is wrong

    def __bool__(self) -> bool:
        return bool(self.reason)


@dataclass(frozen=True)
class Piece:
    """Some steps as a model of their own, with its inputs."""

    program: Program
    examples: Sequence[Tensors]

    @classmethod
    def of(cls, program: Program, examples: Sequence[Values]) -> "Piece":
        """Sizes become constants, and only the examples with the first one's sizes are kept."""
        first = examples[0]
        tensors = [value for value in program.inputs if value.dtype]

        def function(*given: Tensor) -> list[Tensor]:
            inside = {value: _inward(x, first[value]) for value, x in zip(tensors, given, strict=True)}
            return [_outward(y) for y in program.run([inside.get(value, first[value]) for value in program.inputs])]

        def sizes(values: Values) -> list[Any]:
            return [getattr(values[value], "shape", values[value]) for value in program.inputs]

        alike = [values for values in examples if sizes(values) == sizes(first)]
        inputs = [
            tuple(_outward(values[value].resolve_conj().contiguous()).clone() for value in tensors) for values in alike
        ]
        return cls(traced(function, inputs[0]), inputs)

    @property
    def may_tie(self) -> bool:
        """Whether it returns indices, which a file may give in another order where values are equal."""
        return any(output.dtype is torch.int64 for output in self.program.outputs)

    @property
    def names(self) -> set[str]:
        return {step.name for step in self.program.steps} - {"reshape"}


def _outward(x: Tensor) -> Tensor:
    x = torch.view_as_real(x) if x.is_complex() else x
    return x if 0 < x.ndim <= _RANK else x.reshape(1, -1)


def _inward(x: Tensor, like: Tensor) -> Tensor:
    return torch.view_as_complex(x.reshape(*like.shape, 2)) if like.is_complex() else x.reshape(like.shape)


class _Pack(nn.Module):
    def __init__(self, pieces: Sequence[Piece]) -> None:
        super().__init__()
        self._counts = [len(piece.program.inputs) for piece in pieces]
        for number, piece in enumerate(pieces):
            self.add_module(f"piece_{number}", ProgramModule(piece.program, f"piece_{number}"))

    def forward(self, *inputs: Tensor) -> dict[str, Any]:
        given = iter(inputs)
        pairs = zip(self.named_children(), self._counts, strict=True)
        return {name: piece(*[next(given) for _ in range(count)]) for (name, piece), count in pairs}


def _convert(job: Job, pickled: bytes) -> tuple[Result, list[int]]:
    """Return a pack's result, and the pieces whose values are right. It runs in the sandbox."""
    pieces: Sequence[Piece] = pickle.loads(pickled)
    count = max(len(piece.examples) for piece in pieces)
    calls = [
        tuple(x for piece in pieces for x in piece.examples[number % len(piece.examples)]) for number in range(count)
    ]
    right: list[int] = []

    def model() -> Flat:
        return Flat(_Pack(pieces).eval(), (calls[0], {}))

    def build(job: Job, stages: Stages) -> tuple[Converted, Subject]:
        flat = model()
        samples = [
            Sample(str(number), SampleKind.GIVEN, "", call, flat.evaluate(call)) for number, call in enumerate(calls)
        ]
        rule = Rule(needs_variation=False, floor=SAMPLE_FLOOR)
        tools = toolchain_for(job.case)
        return Converted(job, tools.baseline if tools.is_reduced else tools), Subject.of(flat, model, samples, rule)

    def compare(evidence: Evidence) -> None:
        if len(pieces) > 1:
            right.extend(plainly_right(evidence))
        elif not judge_file(evidence.subject, evidence.file).has_fault:  # which allows for rounding and ties
            right.append(0)

    return run_case(job, build, compare), right


class Trials:
    """One call stands for all of its kind, unless its values were wrong, or `is_thorough` is set."""

    def __init__(self, job: Job) -> None:
        self.is_thorough = False
        self.conversions = 0
        self._job = Job(_in_float(job.case), job.folder / "trials")
        self._plain_job = Job(_in_float(job.case, layout=NCHW), self._job.folder)
        self._sandbox = Sandbox()
        self._waiting: dict[str, StepCall] = {}
        self._has_learned = False
        self._by_configuration: dict[str, Problem] = {}
        self._remembered = _memory_of(job, self._job.case)
        self._by_kind = (self._remembered and self._remembered.read()) or {}

    def close(self) -> None:
        self._sandbox.stop()

    def forget_the_right(self) -> None:
        """There is a new example, on which they may be wrong."""
        self._by_configuration = {key: problem for key, problem in self._by_configuration.items() if problem}

    def problem(self, call: StepCall) -> Problem:
        """Return what is known against a call. One that has not been tried waits for `learn`."""
        if call.configuration in self._by_configuration:
            return self._by_configuration[call.configuration]
        of_kind = self._by_kind.get(call.kind)
        if of_kind is not None and (of_kind.is_refusal or not (of_kind or self.is_thorough)):
            return of_kind
        key = call.kind if of_kind is None else call.configuration
        self._waiting[key] = min(self._waiting.get(key, call), call, key=lambda one: one.bytes)
        if sum(one.bytes for one in self._waiting.values()) > _WAITING_BYTES:
            self._try_waiting()
        return Problem()

    def learn(self) -> bool:
        """Try the calls that wait. Return whether more is known than when this was last called."""
        self._try_waiting()
        has_learned, self._has_learned = self._has_learned, False
        return has_learned

    def _try_waiting(self) -> None:
        for calls in _packs(list(self._waiting.values())):
            self._try(sorted(calls, key=lambda call: call.kind))
        self._waiting.clear()

    def _try(self, calls: Sequence[StepCall]) -> None:
        pieces = [Piece.of(Program(call.step.reads, (call.step,), call.step.writes), call.operands) for call in calls]
        for call, problem in zip(calls, self.problems(pieces, is_plain=True), strict=True):
            print(f"{call.configuration}: {problem.reason or 'right'}", flush=True)
            self._by_configuration[call.configuration] = problem
            if problem or call.kind not in self._by_kind:
                self._by_kind[call.kind] = problem
        self._has_learned = True
        if self._remembered:
            self._remembered.write({**(self._remembered.read() or {}), **self._by_kind})

    def problems(self, pieces: Sequence[Piece], is_plain: bool = False) -> list[Problem]:
        """Return the problem of each piece. With `is_plain`, no change of layout stands beside its operators."""
        result, right = self._converted(pieces, self._plain_job if is_plain else self._job)
        refusals = result.gpu.refused if result.gpu else ()
        if not (result.failed or refusals):
            return [
                self.problems([piece], is_plain)[0]
                if number not in right and piece.may_tie and len(pieces) > 1
                else Problem("" if number in right else _WRONG_VALUES)
                for number, piece in enumerate(pieces)
            ]
        if len(pieces) == 1 and result.failed:
            return [Problem(result.message.partition("\n")[0], result.stage is Stage.CONVERT)]
        if len(pieces) == 1:
            return [Problem(f"the GPU refuses {refusals[0].op}: {refusals[0].reason}", is_refusal=True)]
        found: dict[int, Problem] = {}
        for part in _parts(pieces, " ".join([result.message, *(refusal.module for refusal in refusals)])):
            found.update(zip(part, self.problems([pieces[number] for number in part], is_plain), strict=True))
        return [found[number] for number in range(len(pieces))]

    def _converted(self, pieces: Sequence[Piece], job: Job) -> tuple[Result, list[int]]:
        self.conversions += 1
        clear(job.folder, ())
        # The connection's own pickler would move every tensor to shared memory.
        answer = self._sandbox.call(_convert, (job, pickle.dumps(pieces)), _SECONDS)
        if isinstance(answer, Death) and (answer.was_killed or answer.timeout):
            self._remembered = None  # the machine may be to blame, and later runs should not inherit that
        result, right = (answer.as_result(job), []) if isinstance(answer, Death) else answer
        if result.wrong_call:
            raise UsageError(result.message)
        if result.failed and result.stage is not Stage.CONVERT:
            self._sandbox.stop()  # a file that is malformed may have damaged the heap
        return result, right


def _packs(calls: Sequence[StepCall]) -> list[list[StepCall]]:
    """A pack that fails is converted again in parts, so whatever is slow to convert goes by itself."""
    packs: list[list[StepCall]] = [[]]
    for call in sorted(calls, key=lambda call: call.bytes):
        if call.step.name in _UNROLLED:
            packs.insert(0, [call])
        elif len(packs[-1]) < _PACK and sum(one.bytes for one in packs[-1]) + call.bytes <= _PACK_BYTES:
            packs[-1].append(call)
        else:
            packs.append([call])
    return [pack for pack in packs if pack]


def _parts(pieces: Sequence[Piece], message: str) -> list[list[int]]:
    """Return where to split a pack that failed: each piece that the message points to is alone, or else in halves."""
    numbers = list(range(len(pieces)))
    owners = [number for number, piece in enumerate(pieces) for _ in piece.program.outputs]
    suspects = {int(number) for number in re.findall(r"piece_(\d+)", message)}
    suspects |= {owners[int(place)] for place in re.findall(r"output_(\d+)_output", message)}
    words = set(re.findall(r"\w+", message.partition("\n")[0].lower()))
    suspects = suspects or {number for number in numbers if pieces[number].names & words}
    if not suspects or len(suspects) > len(numbers) // 2 + 1:
        return [numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]]
    others = [number for number in numbers if number not in suspects]
    return [*([number] for number in sorted(suspects)), *filter(None, [others])]


def _in_float(case: Case, layout: str = "") -> Case:
    """Return the case with the options that concern single operators."""
    options = {key: value for key, value in case.target.options if key not in _ONLY_OF_THE_WHOLE}
    if isinstance(options.get("layout"), tuple):
        del options["layout"]
    if layout and "layout" in targets.flow_of(case.target).options:
        options["layout"] = layout
    return replace(case, target=targets.make_spec(case.target.name, options, case.target.typed))


def _memory_of(job: Job, case: Case) -> DiskCache[dict[str, Problem]] | None:
    """The answers hold for as long as the converter, the runtime and this package stay as they are."""
    if job.memory_folder is None:
        return None
    packages = [package_stamp(name) for name in targets.flow_of(case.target).packages]
    key = digest(stamp([PACKAGE]), installed_stamp(), packages, cpu_name())
    return DiskCache(job.memory_folder / f"{folder_name(case.target.label)}.json", dict[str, Problem], key)
