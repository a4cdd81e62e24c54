"""What to test, and how one run handles it: plain frozen data that crosses processes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from .files import LOG, RECORD
from .model_settings import Criteria, Recipe, Weights
from .result import Result, Stage

# All that differs between `run`, `verify`, `onnx-data` and the hunts. `Case.procedure` says which a case follows.


@dataclass(frozen=True)
class Procedure:
    entry: str  # the function that a worker calls with the job, as module:name inside this package
    converts: bool = True  # otherwise the file was converted elsewhere
    keeps_weights: bool = False  # `--weights auto` leaves the model's weights as they are
    # The case is one of hundreds of tiny ones. It is not searched for hidden layers or for hints, it reserves little
    # memory, and it keeps no folder unless it fails.
    is_hunt: bool = False
    has_samples: bool = False  # it stands for several samples of an operator, rather than for one model
    forks: bool = False  # its worker converts only in children of its own, and so must never have converted


RUN = Procedure("case.pipeline:answer_job")
VERIFY = Procedure("case.raw_heads:verify_file", converts=False, keeps_weights=True)
EXPLAIN_FILE = Procedure("explain.external:explain_file", converts=False, keeps_weights=True)
STORED_DATA = Procedure("case.stored:test_stored_data")
RANDOM_GRAPH = Procedure("case.trials:as_one_trial", is_hunt=True)
OPERATOR_SAMPLE = Procedure("case.trials:as_one_trial", keeps_weights=True, is_hunt=True)
OPERATOR = Procedure("case.operators:test_operator", keeps_weights=True, is_hunt=True, has_samples=True, forks=True)
CONVERT = Procedure("repair.converting:answer_job", keeps_weights=True, forks=True)


# What to test: plain frozen data that crosses processes.


class SourceKind(StrEnum):
    CATALOGUE = "catalogue"  # installed models, named SOURCE/NAME
    CODE = "code"  # a user's Python file or module
    LIVE = "live"  # a module handed to `check`
    DATA = "data"  # a converted file with stored inputs and outputs, and no PyTorch model


@dataclass(frozen=True)
class Source:
    """A kind of MODEL. ``sources/__init__.py`` lists them, and says what a source's module defines."""

    name: str
    module: str  # in ``sources``; only workers import it
    kind: SourceKind = SourceKind.CATALOGUE
    packages: tuple[str, ...] = ()  # imported before workers fork. When one changes, its models' passes run again
    extra: str = ""  # the extra that installs them
    has_trained_weights: bool = False  # it can download them
    takes_images: bool = False  # its models take pictures or clips, of a size that their operators may not depend on
    tiny: bool = False  # its cases take about a second each
    hunts: bool = False  # it generates hundreds of models, which a converter may refuse without failing
    numbered: bool = False  # its models are whole numbers, and need no listing
    hub: bool = False  # any ORG/NAME that it does not list is a published model


@dataclass(frozen=True)
class ModelRef:
    """Where a model comes from. Holding one imports nothing."""

    name: str
    source: Source
    attribute: str = ""
    location: str = ""  # a file, a folder or a module's name
    arguments: str = ""  # the constructor's, with their parentheses
    parameters: int = 0  # 0 when unknown
    problem: str = ""  # why it could not be imported
    code_files: tuple[str, ...] = ()  # the user's files that importing it read
    seconds: int = 0  # that its case took on litert, where the catalogue knows
    trained: bool = False  # its name asks for published weights

    @property
    def in_catalogue(self) -> bool:
        return self.source.kind is SourceKind.CATALOGUE

    @property
    def short_name(self) -> str:
        """The name without its source."""
        return self.attribute + self.arguments or self.name


@dataclass(frozen=True)
class TargetSpec:
    """A resolved target and the options that differ from its defaults."""

    name: str
    options: tuple[tuple[str, Any], ...] = ()
    label: str = ""  # as results show it
    typed: str = ""  # as the user wrote it
    file: str = ""  # of a user's own converter

    @property
    def rewrites(self) -> bool:
        return not self.file and ("rewrite", True) in self.options


@dataclass(frozen=True)
class ResultPlace:
    """One tensor among all that a call of a model computes."""

    line: tuple[str, int] | None  # of the model's code
    operator: str
    number: int  # among that line's calls of that operator
    item: int  # among that call's results


@dataclass(frozen=True)
class Head:
    """An output of a file, which the model only computes on its way to its own."""

    name: str
    place: ResultPlace


@dataclass(frozen=True)
class Existing:
    """An already converted file, and what the user said about calling it."""

    path: Path
    layout: tuple[str, ...] = ()  # of the inputs, then of the outputs
    input_order: tuple[str, ...] = ()
    output_order: tuple[str, ...] = ()
    signature: str = ""
    layouts: tuple[tuple[str, str], ...] = ()  # of single tensors, by name
    flags: tuple[str, ...] = ()  # all this as it was typed
    by_layer: bool = False  # `explain` compares each layer too
    heads: tuple[Head, ...] = ()  # where the file ends, once it has been found to have raw heads


@dataclass(frozen=True)
class Case:
    """One model on one target."""

    model: ModelRef
    target: TargetSpec
    recipe: Recipe = field(default_factory=Recipe)
    criteria: Criteria = field(default_factory=Criteria)
    existing: Existing | None = None
    only_probe: str = ""  # a probe's id; `explain` replays the one that failed
    also_held: str = ""  # the id of a streamed input that becomes a sample, for the same purpose
    is_shipped: bool = False  # `convert` makes its file for the user, with whatever repairs that takes

    @property
    def procedure(self) -> Procedure:
        if self.is_shipped:
            return CONVERT
        usual = self._usual_procedure
        return replace(usual, entry=CONVERT.entry, forks=True) if self.target.rewrites else usual

    @property
    def _usual_procedure(self) -> Procedure:
        source = self.model.source
        if self.existing:
            return EXPLAIN_FILE if self.existing.by_layer else VERIFY
        if source.kind is SourceKind.DATA:
            return STORED_DATA
        if not source.hunts:
            return RUN
        if source.numbered:
            return RANDOM_GRAPH
        return OPERATOR_SAMPLE if self.model.arguments else OPERATOR

    @property
    def weights(self) -> Weights:
        """The weights in force. AUTO is left only for a user's model, where it takes building it to tell."""
        if self.recipe.weights is not Weights.AUTO:
            return self.recipe.weights
        if self.recipe.checkpoint:
            return Weights.UNTOUCHED
        if self.model.trained:
            return Weights.PRETRAINED
        if self.procedure.keeps_weights:
            return Weights.UNTOUCHED
        return Weights.CONDITIONED if self.model.in_catalogue else Weights.AUTO

    @property
    def self_contained(self) -> bool:
        """Whether package versions and named files alone decide what model gets built."""
        return self.model.in_catalogue and not self.model.trained and self.weights is not Weights.PRETRAINED

    @property
    def key(self) -> tuple[str, str]:
        """What its result is filed under."""
        return self.model.name, self.target.label


# A case, and how one run handles it.

# During a long pass over the inputs: its number, the inputs that are done, all of them, and the seconds left.
Count = tuple[int, int, int, float] | None
Running = Sequence[tuple[Case, Stage | None, Count]]


@dataclass(frozen=True)
class Job:
    case: Case
    folder: Path  # for its log, its record and its files
    keep: bool = False
    save_data: bool = False
    low_memory: bool = False
    skip: str = ""  # the blacklist's reason
    run_despite: str = ""  # that reason, where the case runs all the same because its model was named
    resumable: bool = True
    earlier_pass: Result | None = None  # it still holds if the worker arrives at the same fingerprint
    shared_export: Path | None = None  # where this model's other targets leave and find their common export
    measured_memory: int = 0  # its worker's peak when it last ran to the end
    memory_folder: Path | None = None  # where cases remember what each converter fails on
    budget: float = 0  # seconds that the search for a quantized file may take

    @property
    def keeps_files(self) -> bool:
        """Even if it passes."""
        return self.keep or self.save_data

    @property
    def record(self) -> Path:
        """Its result, for resuming. A hunt's cases are so many that one that passes keeps no folder."""
        if self.case.procedure.is_hunt:
            return self.folder.with_name(f"{self.folder.name}.json")
        return self.folder / RECORD

    @property
    def log(self) -> Path:
        return self.folder / LOG
