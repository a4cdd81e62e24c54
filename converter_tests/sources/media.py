"""Reads users' images, sound and text, as they are saved."""

import math
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..core.errors import UsageError, describe
from ..core.files import MIB, read_text, refuse_lfs_pointer, shown

MAX_WAV = 256 * MIB
_RATES = range(1000, 768_001)  # Hz


def read_image(file: Path) -> Image.Image:
    """Upright, with 8 bits a channel."""
    try:
        with Image.open(file) as opened:
            # Pillow holds a 16-bit PGM in 32 bits too, but scales it to the full 16.
            if opened.mode == "F" or (opened.mode == "I" and opened.format != "PPM"):
                raise UsageError(
                    f"{shown(file)} has float, signed or 32-bit pixels, whose range nothing states. "
                    "Save what the model should get as a .npy file"
                )
            image = ImageOps.exif_transpose(opened)
            image.load()
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(f"{shown(file)} is not a readable image: {describe(error)}") from None
    if image.mode.startswith("I"):  # 16 bits, which convert() would clip to white
        return Image.fromarray((np.asarray(image) // 257).clip(0, 255).astype(np.uint8))
    return image


def read_sound(file: Path, rate: int) -> np.ndarray:
    """One channel at `rate`, in [-1, 1]."""
    from scipy import signal  # it takes a second to import
    from scipy.io import wavfile

    refuse_lfs_pointer(file)
    if file.stat().st_size > MAX_WAV:
        raise UsageError(f"{shown(file)} is larger than the limit of {MAX_WAV // MIB} MiB")
    try:
        with warnings.catch_warnings(action="ignore", category=wavfile.WavFileWarning):  # about tags that it skips
            own_rate, samples = wavfile.read(file)
    except Exception as error:
        raise UsageError(f"{shown(file)} is not a readable WAV file of PCM or float samples: {error}") from None
    if not samples.size or own_rate not in _RATES:
        raise UsageError(f"{shown(file)} holds no sound: it has {len(samples)} samples at {own_rate} Hz")
    if samples.dtype.kind != "f":
        limits = np.iinfo(samples.dtype)
        half = (limits.max - limits.min + 1) / 2
        samples = (samples - (limits.min + half)) / half
    common = math.gcd(rate, own_rate)
    mono = samples.reshape(len(samples), -1).mean(1)
    return np.asarray(signal.resample_poly(mono, rate // common, own_rate // common), np.float32)


def read_sentences(file: Path) -> dict[int, str]:
    """The lines that are not blank, by their numbers."""
    lines = {number: line.strip() for number, line in enumerate(read_text(file).split("\n"), 1) if line.strip()}
    if not lines:
        raise UsageError(f"{shown(file)} holds no text; write one sentence a line")
    return lines
