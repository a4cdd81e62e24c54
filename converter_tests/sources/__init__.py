"""Where models come from. To add a source, write its module and add a line to `CATALOGUES`.

A source's module is a `ModelLoader`, and mostly a `ModelLister` too. Only workers import it.
"""

from dataclasses import dataclass, field

from ..core.case import Source, SourceKind

TORCHVISION = Source(
    "torchvision", "torchvision", packages=("torchvision",), has_trained_weights=True, takes_images=True
)
CUSTOM = Source("custom", "custom", tiny=True)
OPS = Source("ops", "ops", packages=("expecttest",), extra="ops", tiny=True, hunts=True)
RANDOM = Source("random", "random_graphs", tiny=True, hunts=True, numbered=True)
HUGGING_FACE = Source("hf", "hugging_face", packages=("transformers",), extra="hf", has_trained_weights=True, hub=True)
CATALOGUES = (
    TORCHVISION,
    Source("timm", "timm", packages=("timm",), extra="timm", has_trained_weights=True, takes_images=True),
    CUSTOM,
    HUGGING_FACE,
    OPS,
    RANDOM,
)

FILE = Source("file", "python_code", SourceKind.CODE)
MODULE = Source("module", "python_code", SourceKind.CODE)
_OPERATORS = ("torchvision",)  # a saved program may call its operators, which only importing it registers
EXPORTED = Source("pt2", "programs", SourceKind.CODE, packages=_OPERATORS)
TORCHSCRIPT = Source("torchscript", "programs", SourceKind.CODE, packages=_OPERATORS)
LIVE = Source("live", "live", SourceKind.LIVE, packages=_OPERATORS)
ONNX_DATA = Source("onnx-data", "onnx_data.reading", SourceKind.DATA, tiny=True)


@dataclass(frozen=True)
class Listed:
    """One model of a listing. The fields are those of its `ModelRef`."""

    attribute: str
    location: str = ""
    parameters: int = 0
    problem: str = ""
    seconds: int = 0


@dataclass(frozen=True)
class Listing:
    """The models in one place."""

    models: tuple[Listed, ...] = ()
    selections: dict[str, tuple[Listed, ...]] = field(default_factory=dict)  # by name, as in timm/families
    trained: tuple[str, ...] = ()  # each NAME.TAG that has published weights
    names: tuple[str, ...] = ()  # all that a user's code defines, since a factory or an instance can be a model too
    code_files: tuple[str, ...] = ()  # the user's files that listing it read
    problem: str = ""
