"""What to test: plain frozen data that crosses processes."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from . import procedures
from .model_settings import Criteria, Recipe, Weights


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


@dataclass(frozen=True)
class Case:
    """One model on one target."""

    model: ModelRef
    target: TargetSpec
    recipe: Recipe = field(default_factory=Recipe)
    criteria: Criteria = field(default_factory=Criteria)
    existing: Existing | None = None
    only_probe: str = ""  # a probe's id; `explain` replays the one that failed

    @property
    def procedure(self) -> procedures.Procedure:
        source = self.model.source
        if self.existing:
            return procedures.EXPLAIN_FILE if self.existing.by_layer else procedures.VERIFY
        if source.kind is SourceKind.DATA:
            return procedures.STORED_DATA
        if not source.hunts:
            return procedures.RUN
        if source.numbered:
            return procedures.RANDOM_GRAPH
        return procedures.OPERATOR_SAMPLE if self.model.arguments else procedures.OPERATOR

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
