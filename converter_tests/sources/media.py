"""Reads users' images and sound, as they are saved."""

import contextlib
import io
import math
import struct
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from ..core.errors import UsageError, describe
from ..core.files import MIB, refuse_lfs_pointer, shown

MAX_WAV = 256 * MIB
_RATES = range(1000, 768_001)  # Hz
# Pillow goes by a file's content, and would hand some other formats to a program, as it hands EPS to Ghostscript.
_IMAGE_FORMATS = ("JPEG", "PNG", "AVIF", "WEBP", "TIFF", "BMP", "GIF", "PPM")
_LUMA = (0.299, 0.587, 0.114)  # the shares of red, green and blue in grey, as in Pillow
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
    """Upright, with 8 bits a channel, for a processor that takes no more."""
    pixels = _deep_pixels(file)
    if pixels is None:
        with open_image(file) as opened:
            return ImageOps.exif_transpose(opened)
    return Image.fromarray((pixels / 257).round().astype(np.uint8))


def read_pixels(file: Path, is_grey: bool) -> np.ndarray:
    """Return it upright, as height x width x channels in grey or RGB: uint16 where the file is that deep, or uint8."""
    pixels = _deep_pixels(file)
    if pixels is None:
        return np.atleast_3d(np.array(read_image(file).convert("L" if is_grey else "RGB")))
    if pixels.ndim == 2:
        return pixels[..., None].repeat(1 if is_grey else 3, axis=2)
    return np.rint(pixels[..., :3] @ _LUMA).astype(np.uint16)[..., None] if is_grey else pixels[..., :3]


def _bits(opened: Any) -> int:
    """Return how many bits the file has for each channel. Pillow's mode says 8 for any colours."""
    if opened.format == "TIFF":
        return int(max(opened.tag_v2.get(ExifTags.Base.BitsPerSample, (1,))))
    if opened.format == "AVIF":
        opened.fp.seek(0)
        settings = opened.fp.read(MIB).partition(b"av1C")[2]  # the codec's, with a flag for 10 bits or more
        return 10 if settings[2:] and settings[2] & 0x40 else 8
    arguments = opened.tile[0].args if opened.format in ("PNG", "PPM") and opened.tile else ""
    if isinstance(arguments, tuple):  # a PPM file's layout and largest value
        return 16 if isinstance(arguments[-1], int) and arguments[-1] > 255 else 8
    return 16 if ";16" in arguments else 8


def _can_read_deep(opened: Any) -> bool:
    if len(opened.getbands()) == 1:
        return True
    return opened.mode != "CMYK" and opened.format in ("PNG", "TIFF")


def _deep_pixels(file: Path) -> np.ndarray | None:
    """Return upright pixels from 0 to 65535, or None for a file that is read with 8 bits."""
    opened: Any
    with open_image(file) as opened:
        # Pillow holds a 16-bit PGM in 32 bits too, but scales it to the full 16.
        if opened.mode == "F" or (opened.mode == "I" and opened.format != "PPM"):
            raise UsageError(
                f"{shown(file)} has float, signed or 32-bit pixels, whose range nothing states. "
                "Save what the model should get as a .npy file"
            )
        bits = _bits(opened)
        if bits <= 8 or not _can_read_deep(opened):
            return None
        if len(opened.getbands()) == 1:
            levels = np.asarray(ImageOps.exif_transpose(opened))
            return np.rint(levels * (65535 / (2**bits - 1))).astype(np.uint16)
        if opened.format == "TIFF" and opened.tag_v2.get(ExifTags.Base.PlanarConfiguration) == 2:
            raise UsageError(f"{shown(file)} has a plane of 16 bits for each colour. Save it interleaved, or as PNG")
        layout = opened.tile[0].args if opened.format == "PNG" else opened.tile[0].args[0]
    if layout == "LA;16B":
        grey_and_alpha = _unpacked(file, "RGBA")
        return grey_and_alpha[..., 0] << 8 | grey_and_alpha[..., 1]
    # Pillow keeps only the high byte of a colour. Told that the bytes have the other order, it keeps the low one.
    layout = layout.replace("RGBa", "RGBA")
    order = layout[-1].replace("N", sys.byteorder[0].upper())
    return _unpacked(file, layout) << 8 | _unpacked(file, layout[:-1] + {"B": "L", "L": "B"}[order])


def _unpacked(file: Path, layout: str) -> np.ndarray:
    """Decode an image as if its pixels had this layout, which Pillow calls a raw mode."""
    opened: Any
    with open_image(file) as opened:
        opened.tile = [
            tile._replace(args=layout if opened.format == "PNG" else (layout, *tile.args[1:])) for tile in opened.tile
        ]
        return np.asarray(ImageOps.exif_transpose(opened), np.uint16)


def image_losses(file: Path, keeps_depth: bool, keeps_transparency: bool) -> list[str]:
    """Return what the model does not get of an image, from its header alone."""
    with open_image(file) as opened:
        losses = {
            "the depth beyond 8 bits": _bits(opened) > 8 and not (keeps_depth and _can_read_deep(opened)),
            "the transparency": opened.has_transparency_data and not keeps_transparency,
            # A camera's JPEG may hold a preview as a second frame.
            "the frames after the first": getattr(opened, "is_animated", False) and opened.format != "MPO",
        }
    return [words for words, is_lost in losses.items() if is_lost]


def sound_losses(file: Path) -> list[str]:
    _, samples = _read_wav(file)
    return ["the difference between the channels"] if np.ptp(samples, axis=1).any() else []


def read_sound(file: Path, rate: int) -> np.ndarray:
    """One channel at `rate`, in [-1, 1]."""
    from scipy import signal  # it takes a second to import

    own_rate, samples = _read_wav(file)
    common = math.gcd(rate, own_rate)
    return np.asarray(signal.resample_poly(samples.mean(1), rate // common, own_rate // common), np.float32)


def _read_wav(file: Path) -> tuple[int, np.ndarray]:
    """Return the rate, and the samples in [-1, 1] with a column for each channel."""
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
    return own_rate, samples.reshape(len(samples), -1)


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
