"""Reads users' images, sound and text, as they are saved."""

import contextlib
import io
import math
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from ..core.errors import UsageError, describe
from ..core.files import MIB, read_text, refuse_lfs_pointer, shown

MAX_WAV = 256 * MIB
_RATES = range(1000, 768_001)  # Hz
# Pillow goes by a file's content, and would hand some other formats to a program, as it hands EPS to Ghostscript.
_IMAGE_FORMATS = ("JPEG", "PNG", "AVIF", "WEBP", "TIFF", "BMP", "GIF", "PPM")
_UNKNOWN_SIZE = 0x7FFF0000  # a tool that cannot go back to its WAV header writes 0 there, or a size from this one up


@contextlib.contextmanager
def open_image(file: Path) -> Iterator[Image.Image]:
    refuse_lfs_pointer(file)
    ImageFile.LOAD_TRUNCATED_IMAGES = False  # training code often switches it on, and the model's file is imported here
    try:
        with Image.open(file, formats=_IMAGE_FORMATS) as opened:
            yield opened
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UsageError(f"{shown(file)} is not a readable image: {describe(error)}") from None


def image_size(file: Path) -> tuple[int, int]:
    """Return its width and height when it is upright, from its header alone."""
    with open_image(file) as opened:
        # A PNG file's own method would decode it, in case the tags follow the pixels.
        is_turned = Image.Image.getexif(opened).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (opened.height, opened.width) if is_turned else opened.size


def read_image(file: Path) -> Image.Image:
    """Upright, with 8 bits a channel."""
    with open_image(file) as opened:
        # Pillow holds a 16-bit PGM in 32 bits too, but scales it to the full 16.
        if opened.mode == "F" or (opened.mode == "I" and opened.format != "PPM"):
            raise UsageError(
                f"{shown(file)} has float, signed or 32-bit pixels, whose range nothing states. "
                "Save what the model should get as a .npy file"
            )
        image = ImageOps.exif_transpose(opened)
        image.load()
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
    data = _whole_wav(file)
    try:
        with warnings.catch_warnings(action="ignore", category=wavfile.WavFileWarning):  # about tags that it skips
            own_rate, samples = wavfile.read(io.BytesIO(data))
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


def _whole_wav(file: Path) -> bytearray:
    """Return a WAV file's bytes, with the sizes that a streaming tool left open. scipy accepts a truncated file."""
    data = bytearray(file.read_bytes())
    size_format = ">I" if data.startswith(b"RIFX") else "<I"
    start = 20  # of the first chunk's content, after its name and size
    while data[8:12] == b"WAVE" and start <= len(data):
        (size,) = struct.unpack_from(size_format, data, start - 4)
        if data[start - 8 : start - 4] != b"data":
            start += size + size % 2 + 8
            continue
        present = len(data) - start
        (whole,) = struct.unpack_from(size_format, data, 4)
        if data.startswith(b"RF64"):  # its sizes stand in a chunk of their own
            size = int.from_bytes(data[28:36], "little")
        elif size >= _UNKNOWN_SIZE or (size == 0 and whole + 8 != len(data)):
            size = present
            struct.pack_into(size_format, data, start - 4, size)
        if size > present:
            raise UsageError(f"{shown(file)} is truncated: it holds {present} of its {size} bytes of sound")
        struct.pack_into(size_format, data, 4, start + size - 8)
        return data
    raise UsageError(f"{shown(file)} is not a readable WAV file: it is of another kind, or ends before its sound")


def read_sentences(file: Path) -> dict[int, str]:
    """The lines that are not blank, by their numbers."""
    lines = {number: line.strip() for number, line in enumerate(read_text(file).split("\n"), 1) if line.strip()}
    if not lines:
        raise UsageError(f"{shown(file)} holds no text; write one sentence a line")
    return lines
