"""Every setting once: how its text is read, and its line of help. Flags are made from this table."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from ..core.case import Mode, Weights
from ..core.errors import UsageError
from ..core.syntax import parse_bool, parse_shape, parse_sizes, split


@dataclass(frozen=True)
class Option:
    parse: Callable[[str], Any]
    metavar: str  # empty for a switch
    help: str
    separators: str = ""  # between the values of a repeatable setting, in a variable or in setup.cfg
    commas_in_flag: bool = False  # one flag may hold several values too

    @property
    def repeatable(self) -> bool:
        return bool(self.separators)


def _number(kind: type, least: float = -math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = kind(text)
            if math.isfinite(value) and value >= least:
                return value
        except (ValueError, OverflowError):
            pass
        bound = f" of at least {least:g}" if math.isfinite(least) else ""
        raise UsageError(f"expected a {'whole ' * (kind is int)}number{bound}, not {text!r}")

    return parse


def _choice(kind: type[StrEnum]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if text.lower() not in list(kind):
            raise UsageError(f"expected one of {', '.join(kind)}, not {text!r}")
        return kind(text.lower())

    return parse


def _numbers(least: float = -math.inf) -> Callable[[str], tuple[float, ...]]:
    return lambda text: tuple(map(_number(float, least), split(text.strip("()[]"), ", ")))


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def existing_path(text: str) -> Path:
    if not _path(text).exists():
        raise UsageError(f"{text} does not exist")
    return _path(text)


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,4})\s*/\s*([0-9]{1,4})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"expected I/N with I from 1 to N, such as 2/4, not {text!r}")
    return int(match[1]), int(match[2])


def _image_size(text: str) -> tuple[int, ...]:
    sizes = parse_sizes(text)
    if len(sizes) > 2 or max(sizes) > 16384:
        raise UsageError(f"expected one size or HEIGHTxWIDTH, of at most 16384, not {text!r}")
    return sizes if len(sizes) == 2 else sizes * 2


def _labels(text: str) -> str | Path:
    return text.lower() if text.lower() in ("filename", "folder") else existing_path(text)


def _budget(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    return name.strip(), _number(float)(value)


_WORDS = " \t\n"
OPTIONS = {
    "models": Option(str, "MODEL", "The models to take when none is named.", _WORDS + ","),
    "target": Option(str, "T", "NAME[:option=value,...] or file.py:Class. Repeatable. Default: tflite.", _WORDS),
    "jobs": Option(_number(int, 1), "N", "Cases at once. Default: as many as cores and memory allow."),
    "memory": Option(_number(float, 0.5), "GIB", "Memory that running cases may share. Default: what is free."),
    "timeout": Option(_number(float, 0.1), "SECONDS", "Time limit of one case. Default: 1800."),
    "out": Option(_path, "DIR", "The output folder. Default: out."),
    "force": Option(parse_bool, "", "Run cases that have already passed."),
    "keep": Option(parse_bool, "", "Keep the converted files of passing cases."),
    "save_data": Option(parse_bool, "", "Keep the ONNX file with test_data_set_* folders beside it."),
    "shard": Option(_shard, "I/N", "Run the I-th of N balanced parts of the selection."),
    "blacklist": Option(existing_path, "FILE", "Default: blacklist.yaml here, or else the package's own."),
    "audit_blacklist": Option(parse_bool, "", "Run the blacklisted cases, and fail on entries that are untrue."),
    "ray": Option(str, "ADDRESS", "Run the cases on this Ray cluster."),
    "ship": Option(existing_path, "PATH", "A file or folder that models read on Ray's nodes. Repeatable.", "\n"),
    "weights": Option(_choice(Weights), "KIND", "auto, conditioned, pretrained or untouched."),
    "checkpoint": Option(existing_path, "FILE", "A state dict, safetensors file or training checkpoint."),
    "checkpoint_key": Option(str, "KEY", "Which of a checkpoint's sets of weights, such as ema."),
    "input": Option(existing_path, "PATH", "A .npy, .npz, image, text or WAV file, or a folder. Repeatable.", "\n"),
    "input_shape": Option(parse_shape, "SHAPE", "[keyword=]1x3x224x224[:dtype], once for each input.", "\n;"),
    "calibration": Option(existing_path, "PATH", "Data to calibrate int8 with, in the forms of --input.", "\n"),
    "image_size": Option(_image_size, "HxW", "The size to which images are scaled and cropped."),
    "mean": Option(_numbers(), "R,G,B", "Subtracted from pixels in [0, 1]."),
    "std": Option(_numbers(1e-9), "R,G,B", "Pixels are divided by it, after the mean."),
    "labels": Option(_labels, "SOURCE", "Where images' labels are: filename, folder or a labels file."),
    "classes": Option(existing_path, "FILE", "Class names, one a line. Default: ImageNet's, for 1000 classes."),
    "probes": Option(parse_bool, "", "Also compare on louder, padded, longer and other unusual inputs. Default: on."),
    "all_samples": Option(parse_bool, "", "Try every sample of an operator, not only a few that cover its arguments."),
    "outputs": Option(str, "NAME", "Only these of the model's outputs. Repeatable.", _WORDS + ",", True),
    "feedback": Option(
        str, "OUTPUT[=INPUT]", "An output that is the next call's input. Repeatable.", _WORDS + ",", True
    ),
    "max_errors": Option(_number(int, 0), "N", "Recognition errors allowed. Default: as many as PyTorch makes."),
    "rtol": Option(_number(float, 0), "X", "Relative tolerance. Default: 1e-4."),
    "atol": Option(_number(float, 0), "X", "Absolute tolerance. Default: 1e-4 of each output's scale."),
    "compare": Option(_choice(Mode), "MODE", "auto, elements, or rows for rows in any order."),
    "min_snr": Option(_budget, "[OUTPUT=]DB", "The budget of reduced precision. Repeatable.", _WORDS + ","),
    "min_layer_snr": Option(_number(float), "DB", "The budget of each quantized layer's arithmetic."),
    "max_flips": Option(_number(int, 0), "N", "Clear top classes that reduced precision may lose. Default: 0."),
    "budget": Option(_number(float, 0), "SECONDS", "Time limit of the search. Default: 900."),
    "repeats": Option(_number(int, 1), "N", "Conversions before a part counts as sound. Default: 3."),
    "factor": Option(_number(float, 1), "X", "Growth of an error that counts as a regression. Default: 10."),
    "snr_drop": Option(_number(float, 0), "DB", "Drop in SNR that counts as a regression. Default: 3."),
}
