"""The settings that each model can have for itself."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from . import options
from .options import LINES, SWITCH, WORDS_OR_COMMAS, Form, Requires, setting
from .syntax import InputShape, parse_shape
from .task import DEFAULT_MAX_LOSS, TaskKind

_CONVERTING = ("run", "explain", "convert")
_WITH_A_MODEL = (*_CONVERTING, "verify")
_COMPARING = (*_WITH_A_MODEL, "onnx-data")
_PREPROCESSING = (Requires.IMAGES, Requires.NO_PROCESSOR)


class Weights(StrEnum):
    AUTO = "auto"
    CONDITIONED = "conditioned"
    PRETRAINED = "pretrained"
    UNTOUCHED = "untouched"


class Resize(StrEnum):
    CROP = "crop"
    LETTERBOX = "letterbox"
    STRETCH = "stretch"


class Channels(StrEnum):
    RGB = "rgb"
    BGR = "bgr"


class Matching(StrEnum):
    AUTO = "auto"
    ELEMENTS = "elements"
    ROWS = "rows"


@dataclass(frozen=True)
class Recipe:
    """A model's weights and inputs."""

    weights: Weights = setting(
        Weights.AUTO, options.choice("KIND", Weights), "auto, conditioned, pretrained or untouched.", _WITH_A_MODEL
    )
    checkpoint: Path | None = setting(
        None,
        options.existing("FILE"),
        "A state dict, safetensors file or training checkpoint.",
        _WITH_A_MODEL,
        names_data=True,
    )
    checkpoint_key: str = setting(
        "",
        options.text("KEY"),
        "Which of a checkpoint's sets of weights, such as ema.",
        _WITH_A_MODEL,
        requires=(Requires.CHECKPOINT,),
        names_data=True,
    )
    input: tuple[Path, ...] = setting(
        (),
        options.existing("PATH"),
        "A .npy, .npz, image, text or WAV file, or a folder. Repeatable.",
        _WITH_A_MODEL,
        separators=LINES,
        names_data=True,
    )
    input_shape: tuple[InputShape, ...] = setting(
        (),
        Form("SHAPE", parse_shape),
        "[keyword=]1x3x224x224[:dtype], once for each input.",
        _WITH_A_MODEL,
        separators=LINES + ";",
        requires=(Requires.NO_PROCESSED_INPUT,),
        names_data=True,
    )
    calibration: tuple[Path, ...] = setting(
        (),
        options.existing("PATH"),
        "Data to calibrate int8 with, in the forms of --input.",
        _CONVERTING,
        separators=LINES,
        requires=(Requires.INT8,),
    )
    image_size: tuple[int, ...] = setting(
        (),
        options.IMAGE_SIZE,
        "The size to which images are fitted.",
        _WITH_A_MODEL,
        requires=_PREPROCESSING,
    )
    resize: Resize | None = setting(
        None,
        options.choice("HOW", Resize),
        "How an image is fitted: crop, letterbox or stretch. Default: crop.",
        _WITH_A_MODEL,
        requires=_PREPROCESSING,
    )
    mean: tuple[float, ...] = setting(
        (), options.numbers("R,G,B"), "Subtracted from pixels in [0, 1].", _WITH_A_MODEL, requires=_PREPROCESSING
    )
    std: tuple[float, ...] = setting(
        (),
        options.numbers("R,G,B", least=1e-9),
        "Pixels are divided by it, after the mean.",
        _WITH_A_MODEL,
        requires=_PREPROCESSING,
    )
    channels: Channels = setting(
        Channels.RGB,
        options.choice("ORDER", Channels),
        "The order in which the model wants an image's colours: rgb or bgr. Default: rgb.",
        _WITH_A_MODEL,
        requires=_PREPROCESSING,
    )
    labels: str | Path = setting(
        "",
        options.LABELS,
        "filename, folder, next, a table, data.yaml, COCO JSON, arrays, or a folder of labels.",
        _WITH_A_MODEL,
        names_data=True,
    )
    classes: Path | None = setting(
        None,
        options.existing("FILE"),
        "Class names, one a line. Default: ImageNet's, for 1000 classes.",
        _WITH_A_MODEL,
        requires=(Requires.LABELS,),
    )
    task: tuple[tuple[str, TaskKind], ...] = setting(  # by output; "" stands for whichever fits
        (),
        options.by_output(options.choice("KIND", TaskKind)),
        "classes, boxes, masks, keypoints, picture, sound, embedding, tokens or values. Default: inferred. Repeatable.",
        _WITH_A_MODEL,
        separators=WORDS_OR_COMMAS,
        requires=(Requires.TASK,),
        names_data=True,
    )
    decode: tuple[Path, str] | None = setting(
        None,
        options.FUNCTION,
        "Your function from raw outputs to boxes, points or the like, for both sides.",
        _WITH_A_MODEL,
        requires=(Requires.TASK,),
        names_data=True,
    )
    probes: bool = setting(
        True, SWITCH, "Also compare on louder, padded, longer and other unusual inputs. Default: on.", _WITH_A_MODEL
    )
    native_size: bool = setting(
        False, SWITCH, "Give a zoo model its native input size and every probe, where less would do.", _CONVERTING
    )
    all_samples: bool = setting(
        False,
        SWITCH,
        "Try every sample of an operator, not only a few that cover its arguments.",
        _WITH_A_MODEL,
        requires=(Requires.OPERATOR,),
    )
    outputs: tuple[str, ...] = setting(
        (),
        options.text("NAME"),
        "Only these of the model's outputs. Repeatable.",
        _WITH_A_MODEL,
        separators=WORDS_OR_COMMAS,
        commas_in_flag=True,
        requires=(Requires.MODEL,),
        names_data=True,
    )
    feedback: tuple[str, ...] = setting(
        (),
        options.text("OUTPUT[=INPUT]"),
        "An output that is the next call's input. Repeatable.",
        _WITH_A_MODEL,
        separators=WORDS_OR_COMMAS,
        commas_in_flag=True,
        requires=(Requires.MODEL,),
        names_data=True,
    )

    def paths(self) -> list[Path]:
        """Return the files and folders that its settings name."""
        values = (one for value in vars(self).values() for one in (value if isinstance(value, tuple) else [value]))
        return [value for value in values if isinstance(value, Path)]


@dataclass(frozen=True)
class Criteria:
    """What counts as a pass. None stands for the default rule."""

    rtol: float | None = setting(None, options.number("X", least=0), "Relative tolerance. Default: 1e-4.", _COMPARING)
    atol: float | None = setting(
        None, options.number("X", least=0), "Absolute tolerance. Default: 1e-4 of each output's scale.", _COMPARING
    )
    compare: Matching = setting(
        Matching.AUTO, options.choice("MODE", Matching), "auto, elements, or rows for rows in any order.", _COMPARING
    )
    min_snr: tuple[tuple[str, float], ...] = setting(  # by output; "" stands for all the others
        (),
        options.by_output(options.number("DB")),
        "The least signal-to-noise ratio in reduced precision. Repeatable.",
        _WITH_A_MODEL,
        separators=WORDS_OR_COMMAS,
        requires=(Requires.REDUCED,),
    )
    min_layer_snr: float | None = setting(
        None,
        options.number("DB"),
        "The least signal-to-noise ratio of each quantized layer's arithmetic.",
        _CONVERTING,
        requires=(Requires.QUANTIZED,),
    )
    max_loss: float | None = setting(
        None,
        options.SHARE,
        "How much of PyTorch's metric a trained model may lose. Default: 0.02.",
        _WITH_A_MODEL,
        requires=(Requires.REDUCED,),
    )
    max_flips: int | None = setting(
        None,
        options.count(least=0),
        "Clear top classes that reduced precision may lose. Default: 0 for untrained weights.",
        _WITH_A_MODEL,
        requires=(Requires.REDUCED,),
    )
    max_errors: int | None = setting(
        None,
        options.count(least=0),
        "Recognition errors allowed. Default for a float file: as many as PyTorch makes.",
        _WITH_A_MODEL,
        requires=(Requires.LABELS,),
    )
    max_input_shift: float | None = setting(
        None,
        options.number("X", least=0),
        "How far images may lie from the statistics that the model's first batch norm has stored.",
        _WITH_A_MODEL,
        requires=(Requires.IMAGES,),
    )

    @property
    def allowed_loss(self) -> float:
        """`max_loss`, or its default where the user gave none."""
        return DEFAULT_MAX_LOSS if self.max_loss is None else self.max_loss

    def has_own_budget(self, output: str) -> bool:
        return bool(dict(self.min_snr).keys() & {"", output})
