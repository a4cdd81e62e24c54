"""What happened to a case: plain frozen data, stored as it is in ``results.json``."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from .artifact import GpuUse, TensorInfo
from .errors import Fault
from .finding import Finding, FindingKind, Severity
from .task import TaskResult

# How a file from elsewhere agrees with PyTorch, layer by layer. It is stored in ``results.json``.


@dataclass(frozen=True)
class LayerAgreement:
    """What one of PyTorch's operators computes, against its twin in the file. Both start from the file's values."""

    name: str  # of the module
    op: str
    file_op: str
    snr_db: float
    departs: bool = False


@dataclass(frozen=True)
class Departure:
    """A place at which the file computes something else than PyTorch."""

    layers: tuple[str, ...]  # those that the file computes together there, or between which the fault lies
    file_ops: tuple[str, ...]
    is_exact: bool  # one layer is to blame, rather than a span
    is_confirmed: bool  # given the file's value there, PyTorch agrees with the file again
    others: tuple[str, ...] = ()  # the other places that depart


# What the search for a quantized file that works has found.


class RemedyKind(StrEnum):
    INPUTS = "calibration on the inputs"
    RANGES = "safe biases and better ranges"
    EQUALISATION = "channel equalisation"
    ROUNDING = "better rounding and bias correction"
    CORRECTION = "bias correction for the activations"
    INT16 = "16-bit activations"
    FLOAT = "operators in float"


@dataclass(frozen=True)
class Remedy:
    """The outputs' SNR is on the inputs of the search. It is None for a file that does not run."""

    kind: RemedyKind
    snr_before_db: float | None = None
    snr_db: float | None = None
    detail: str = ""


@dataclass(frozen=True)
class LayerCost:
    """What rounding this layer's result costs."""

    name: str
    ops: tuple[str, ...]
    source: str
    loss: float | None  # of the task. It is no longer measured
    noise: float | None  # against what the output varies by
    share: float  # of the model's multiply-adds
    is_kept: bool


@dataclass(frozen=True)
class FileFigures:
    name: str  # float, failing, and fixed or best
    size: int
    latency_ms: float | None
    reduced: float  # the share of its multiply-adds that lies in quantized layers
    task: TaskResult | None  # on inputs that the search did not use


@dataclass(frozen=True)
class Repair:
    options: dict[str, Any]  # this, `recipe` and `calibration` are empty, except in results of earlier releases
    passes: bool  # on the inputs that the search did not use
    problem: str  # why not
    file: str  # empty if the time ran out before there was one
    recipe: str
    calibration: str
    searched: int  # inputs
    files: tuple[FileFigures, ...]
    layers: tuple[LayerCost, ...]  # the costliest first. They are measured only if 8 bits are not enough
    is_complete: bool  # false if the time ran out
    is_in_doubt: bool = False  # the best file does not fail, but nothing vouches for it
    command: str = ""  # it makes that file again
    remedies: tuple[Remedy, ...] = ()  # those that the file has
    verdicts: int = 0  # files that were checked on the inputs, with this one
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Rewrite:
    """An operator that the converter was given in another form."""

    module: str  # empty for the model's own forward
    operator: str
    source: str  # the model's line that calls it
    method: str


@dataclass(frozen=True)
class Latency:
    """Of one call, on one thread of this machine's processor."""

    file_ms: float
    pytorch_ms: float


class Status(StrEnum):
    PASS = "pass"
    MISMATCH = "mismatch"
    BLIND = "blind"
    ERROR = "error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    SKIPPED = "skipped"


class Stage(StrEnum):
    BUILD = "build"
    CONVERT = "convert"
    QUANTIZE = "quantize"
    CHECK = "check"
    LOAD = "load"
    RUN = "run"
    COMPARE = "compare"


class Support(StrEnum):
    RIGHT = "right"
    WRONG = "wrong"
    REFUSED = "refused"  # the converter raised an error
    BROKEN = "broken"  # a crash, or a file that does not load or run


INFINITE = 1e300  # stands for an infinite error, or a NaN on one side, where JSON needs a number
SUCCESS = "success"
FAIL = "fail"
Key = tuple[str, str]  # a model's name and a target's label


@dataclass(frozen=True)
class OutputResult:
    """One output, on the input where it did worst. A figure that does not apply is None."""

    name: str
    shape: tuple[int, ...] = ()
    dtype: str = ""
    problem: str = ""  # empty when the output matches
    blind: bool = False
    sample: int = 0
    max_error: float | None = None
    relative_error: float | None = None  # the largest error, in units of `scale`
    mismatched: int = 0
    worst_index: tuple[int, ...] | None = None
    scale: float | None = None
    rtol: float | None = None
    atol: float | None = None
    widened: bool = False
    snr_db: float | None = None
    min_snr_db: float | None = None
    top1_agreement: float | None = None
    top5_agreement: float | None = None
    scatter: tuple[tuple[float, ...], ...] = ()  # (expected, converted), for a mismatch
    error_map: tuple[tuple[float, ...], ...] = ()  # 1 is the tolerance
    input: str = ""  # `sample` in words
    tolerance: float | None = None  # the error allowed at `worst_index`
    in_tolerances: float | None = None  # the error there, in units of that
    excused: int = 0  # values that differ, but that rounding moves as far in PyTorch
    unstable: bool = False  # rounding moves most of it so far that this input shows nothing
    cosine: float | None = None  # the lowest over the inputs
    top1_changed: tuple[str, ...] = ()  # the inputs on which the top class is another, in words
    agreement: float | None = None  # the share of equal values, for integers in reduced precision
    nans: int = 0  # values that are NaN on one side only
    map_shape: tuple[int, ...] = ()  # the sizes of the two axes that `error_map` covers
    coarse: str = ""  # what a pass lost to the output's scale


@dataclass(frozen=True)
class Visibility:
    """Of the layers that the model calls, those in which a fault would change the verdict."""

    layers: int
    visible: int
    hidden: tuple[str, ...] = ()  # even a fault as large as the layer's whole output would pass
    unmeasured: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()  # those of the hidden ones on which no compared output depends at all

    @property
    def is_mostly_hidden(self) -> bool:
        """Whether half or more of the layers that the outputs depend on are hidden."""
        hidden = len(self.hidden) - len(self.unused)
        return hidden > 0 and 2 * hidden >= self.layers - len(self.unused)


@dataclass(frozen=True)
class FailingInput:
    """The input that a failure's message is about."""

    sample: int
    words: str
    probe: bool = False
    file: str | None = None
    id: str = ""  # of its sample


@dataclass(frozen=True)
class LayerNoise:
    """One operator of a quantized file against its float twin, both on the same input."""

    name: str
    op: str
    snr_db: float  # all the noise that the layer adds
    arithmetic_snr_db: float  # without the rounding and clipping of its output


@dataclass(frozen=True)
class Quantization:
    precision: str  # of the file. It may be finer than the option: int4-dynamic, int4-blockwise, int16
    size: int = 0
    latency_ms: float | None = None
    float_size: int | None = None
    float_latency_ms: float | None = None
    float_outputs: tuple[OutputResult, ...] = ()
    float_failed: bool = False  # the file was already wrong before it was quantized
    float_ops: tuple[str, ...] = ()
    calibration: tuple[str, ...] = ()
    saturated: dict[str, int] = field(default_factory=dict)  # on how many inputs, by tensor
    min_layer_snr_db: float | None = None
    layers: tuple[LayerNoise, ...] = ()  # noisiest first
    arithmetic: str = "float32"  # of the runtime
    out_of_range: bool = False  # a layer overflows or underflows float16


@dataclass(frozen=True)
class Recognition:
    """Counts of labelled images."""

    images: int
    pytorch_correct: int
    converted_correct: int
    agreeing: int
    max_errors: int | None = None  # None where `--max-loss` decides


@dataclass(frozen=True)
class Culprit:
    """The smallest part found that fails as the whole does. `module` is empty for the model's own forward."""

    module: str
    ops: tuple[str, ...] = ()
    reproducer: str | None = None
    source: str = ""
    error: str = ""
    failures: int = 0
    attempts: int = 0
    blame: str = "unknown"  # converter, runtime, model, precision or unknown
    others_remain: bool | None = None
    complete: bool = True  # false when the time budget ended the search
    notes: tuple[str, ...] = ()
    fix: str = ""  # a replacement or an option, with which the part was seen to pass
    fixes_model: bool | None = None  # whether the whole model passes with that fix
    same_line: bool = False  # the other faults are other calls of the same line
    cause: str = ""  # the name of the fault, if it is a known one
    fixed_file: str | None = None  # a quantized file that was seen to pass, on inputs that the search did not use
    repair: Repair | None = None
    departure: Departure | None = None  # for a file from elsewhere, whose `cause` says in words what is wrong


@dataclass(frozen=True)
class Trial:
    """One sample of an operator, or one random graph."""

    number: int
    call: str  # a line of Python
    support: Support
    message: str = ""


FLOAT_FILE_RIGHT = FindingKind(
    "float-file-right", Severity.NOTE, "the float file, {subject}, is right, so it is quantizing that breaks it"
)


@dataclass(frozen=True)
class Result:
    model: str
    target: str
    status: Status
    stage: Stage | None = None  # None when skipped
    message: str = ""
    seconds: float = 0.0
    cached: bool = False
    artifact: str | None = None
    outputs: tuple[OutputResult, ...] = ()
    stages: dict[str, str] = field(default_factory=dict)
    stage_seconds: dict[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    log: str | None = None
    explain_command: str = ""
    wrong_call: bool = False
    fingerprint: str = ""
    sha256: str | None = None
    file_inputs: tuple[TensorInfo, ...] = ()
    file_outputs: tuple[TensorInfo, ...] = ()
    quantization: Quantization | None = None
    recognition: Recognition | None = None
    culprit: Culprit | None = None
    peak_memory: int | None = None  # resident bytes of its worker
    weights: str = ""  # those in the converted file: conditioned, pretrained or untouched
    conditioned_copy: Status | None = None  # of a second conversion, where the model's own weights hide layers
    visibility: Visibility | None = None
    probes: tuple[str, ...] = ()  # those that the file was compared on, in words
    failing_input: FailingInput | None = None
    unchecked: tuple[str, ...] = ()  # those of the notes that say what the comparison could not check
    fault: Fault | None = None  # of an error or a crash
    finished: str = ""  # when, in UTC
    gpu: GpuUse | None = None
    trials: tuple[Trial, ...] = ()
    drift: tuple[float, ...] = ()  # with `feedback`, each step's largest error in units of the output's scale
    hints: tuple[str, ...] = ()  # what would explain a mismatch
    checkpoint: str | None = None
    findings: tuple[Finding, ...] = ()  # `notes`, `unchecked` and `hints` are made from them, and so is a verdict
    tasks: tuple[TaskResult, ...] = ()
    layers: tuple[LayerAgreement, ...] = ()  # from `explain MODEL FILE`, in the order in which they run
    rewrites: tuple[Rewrite, ...] = ()
    latency: Latency | None = None  # from `convert`, and of a rewritten file
    repair: Repair | None = None  # how this file was made, if the plain quantized one failed

    def __bool__(self) -> bool:
        """Only a pass is true, so that ``assert check(model)`` means what it seems to."""
        return self.status is Status.PASS

    @property
    def key(self) -> Key:
        return self.model, self.target

    @property
    def is_missing(self) -> bool:
        """It stands in a report for a case that has no result."""
        return self.status is Status.ERROR and self.stage is None

    @property
    def failed(self) -> bool:
        return self.status not in (Status.PASS, Status.SKIPPED)

    @property
    def is_float_file_right(self) -> bool:
        """Whether it has reduced precision, and the float file behind that is not known to fail."""
        if self.quantization:
            return not self.quantization.float_failed
        return any(finding.code == FLOAT_FILE_RIGHT.code for finding in self.findings)

    @property
    def blames_converter(self) -> bool:
        """Whether it failed in a way that another converter, or another form of the model, may not."""
        is_the_models = self.wrong_call or self.stage is Stage.BUILD or self.status is Status.BLIND
        return self.failed and not (is_the_models or self.is_float_file_right)

    @property
    def relative_error(self) -> float | None:
        """The largest over the outputs that are more than noise."""
        errors = (o.relative_error for o in self.outputs if o.relative_error is not None and not o.unstable)
        return max(errors, default=None)

    @property
    def snr_db(self) -> float | None:
        """The lowest over the outputs of a quantized file."""
        return min((o.snr_db for o in self.outputs if o.snr_db is not None), default=None)


def not_compared(model: str, target: str) -> Result:
    """How every result starts. Only a verdict makes it a pass."""
    return Result(model, target, Status.ERROR, Stage.BUILD, "the case ended before anything was compared")


def with_failure(result: Result, stage: Stage, status: Status, message: str, fault: Fault | None = None) -> Result:
    """The first failure gives a result its status and stage; later ones add to its message."""
    stages = {**result.stages, stage: FAIL}
    if FAIL in result.stages.values():
        return replace(result, stages=stages, message=f"{result.message}\nthen, at {stage}: {message}")
    return replace(result, stages=stages, status=status, stage=stage, message=message, fault=fault)
