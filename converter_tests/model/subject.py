"""What a file is compared with: a model, the inputs to compare on, and what PyTorch returns for them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..compare.strict import agree
from ..compare.tolerance import Rule
from ..core.artifact import Port
from ..core.errors import UsageError
from ..core.finding import Finding
from ..core.lazy import Lazy
from ..core.model_settings import Weights
from ..core.result import Visibility
from ..core.sample import Sample, StreamedInput, ordinary
from ..targets.interface import Model
from .evaluation import Evaluation
from .flat import Flat, Tensors, to_numpy

Axes = Mapping[int, Mapping[int, str]]  # by input, its dynamic axes with their names. Axes of one name vary together
Bounds = Mapping[tuple[int, int], int]  # by input and axis, the largest size that a file takes


def axis_name(axis: int, size: int) -> str:
    """Axes of one number and size are taken to vary together, as a text's ids and mask do."""
    return f"axis{axis}_of_{size}"


class HeldModel:
    """A model that is built again if a check asks for it after it was freed, or after a converter changed it."""

    def __init__(self, flat: Flat, rebuild: Callable[[], Flat]) -> None:
        self._flat: Flat | None = flat
        self._rebuild = rebuild
        self._is_unchanged: Callable[[Flat], bool] | None = None

    def get(self) -> Flat:
        is_unchanged, self._is_unchanged = self._is_unchanged, None
        if self._flat is not None and is_unchanged and not is_unchanged(self._flat):
            self.release()
        if self._flat is None:
            self._flat = self._rebuild()
        return self._flat

    def keep_if(self, is_unchanged: Callable[[Flat], bool]) -> None:
        """The test waits for the next `get`, which most cases never make."""
        self._is_unchanged = is_unchanged

    def release(self) -> None:
        self._flat = None


@dataclass(frozen=True)
class WeightsInUse:
    kind: Weights = Weights.UNTOUCHED  # never AUTO
    replaced: str = ""  # a digest of a user's own, where they were conditioned
    may_be_conditioned: bool = False  # some are the model's own, and the user has not asked to leave them alone
    may_be_untrained: bool = False  # besides that, nothing vouches for them
    hide_layers: bool = False  # they would let a fault pass
    are_trained: bool = False  # all are fixed and the model's own, so it has a job to do
    lack_real_inputs: bool = False  # some are the model's own, and its inputs were made up


@dataclass(frozen=True)
class Steps:
    """PyTorch's side of a sequence in which outputs are the next call's inputs."""

    sources: Mapping[int, int]  # for each input that is state, the output that it comes from
    inputs: Sequence[Tensors]
    expected: Sequence[Sequence[np.ndarray]]
    own_drift: Sequence[float]  # how far rounding has moved PyTorch itself by each step
    stopped: str = ""  # why there are fewer steps than usual


@dataclass(frozen=True)
class Subject:
    model: HeldModel
    input_names: tuple[str, ...]
    names: tuple[str, ...]  # of the outputs that are compared
    samples: Sequence[Sample]  # ordinary ones, then probes. The first is the one that the converter traces
    rule: Rule
    state: tuple[str, ...] = ()  # what the model remembers. If anything, the samples are consecutive calls
    weights: WeightsInUse = WeightsInUse()
    visibility: Visibility | None = None
    # The user's inputs past the samples. Where a task decides, only `evaluation` has them.
    further: Sequence[StreamedInput] = ()
    calibration: Sequence[StreamedInput] = ()
    dynamic_axes: Axes = field(default_factory=dict)
    layouts: Mapping[str, str] = field(default_factory=dict)  # of the tensors that have their own, by name
    evaluation: Evaluation | None = None  # for trained weights in reduced precision, or with labels
    steps: Steps | None = None
    preprocessing: str = ""  # of its images, in words
    source: str = ""  # of a generated model, as Python
    findings: Sequence[Finding] = ()  # what building it has shown
    complete: Callable[[], "Subject"] | None = None  # if its probes and visibility are still to come, this adds them

    @classmethod
    def of(cls, flat: Flat, rebuild: Callable[[], Flat], samples: Sequence[Sample], rule: Rule) -> "Subject":
        return cls(HeldModel(flat, rebuild), flat.input_names, flat.output_names, samples, rule, flat.state)

    @property
    def ordinary(self) -> list[Sample]:
        return ordinary(self.samples)

    @property
    def calibration_calls(self) -> Sequence[Tensors]:
        return Lazy(lambda one: one.load(), self.calibration)

    @property
    def calibration_order(self) -> tuple[str, ...]:
        """Where the calibration samples came from, in words."""
        return tuple(dict.fromkeys(sample.label for sample in self.calibration))

    @property
    def inputs(self) -> tuple[Port, ...]:
        return self._ports(self.input_names, self.samples[0].inputs)

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self._ports(self.names, self.samples[0].expected)

    def _ports(self, names: Iterable[str], tensors: Iterable[Any]) -> tuple[Port, ...]:
        return tuple(
            Port(name, tuple(x.shape), self.layouts.get(name, ""), dtype=str(x.dtype).removeprefix("torch."))
            for name, x in zip(names, tensors, strict=True)
        )

    def require_fitting(self, sample: Sample) -> None:
        """Refuse an input that differs from the traced one in a size that the file fixes."""
        first = self.samples[0]
        for index, (traced, other) in enumerate(zip(first.inputs, sample.inputs, strict=True)):
            differing = {axis for axis, (a, b) in enumerate(zip(traced.shape, other.shape, strict=False)) if a != b}
            if traced.ndim != other.ndim or differing - self.dynamic_axes.get(index, {}).keys():
                option = f"dynamic=[{self.input_names[index]}:{min(differing, default=0)}]"
                raise UsageError(
                    f"the inputs differ in shape, {tuple(traced.shape)} {first.label} and {tuple(other.shape)} "
                    f"{sample.label}, on an axis that the target does not export as dynamic. "
                    f"On onnx and litert, add the option {option}"
                )

    def to_convert(self) -> Model:
        """Return what a converter gets, with a copy of the first input to trace."""
        return Model(
            self.model.get(),
            example=tuple(tensor.clone() for tensor in self.samples[0].inputs),
            inputs=self.inputs,
            outputs=self.outputs,
            dynamic_axes=self.dynamic_axes,
            calibration=self.calibration_calls,
        )

    def is_answered_by(self, model: Flat) -> bool:
        """Whether a model still gives the first sample's outputs, which a converter or another build may change."""
        first = self.samples[0]
        with contextlib.suppress(Exception):
            return agree(self.names, first.expected, model.evaluate(first.inputs), self.rule)
        return False

    def every_call(self) -> Iterator[Tensors]:
        """Yield the inputs of each sample, and then the further ones."""
        yield from (sample.inputs for sample in self.samples)
        yield from (one.load() for one in self.further)

    def arrays(self, place: int) -> list[np.ndarray]:
        """Return one sample's inputs, as a file takes them."""
        return [to_numpy(tensor) for tensor in self.samples[place].inputs]
