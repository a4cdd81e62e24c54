"""Inputs and labels are read rightly, or refused by name."""

import struct
import unicodedata
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import NET, QUICK, class_labels, finding, write
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile, PngImagePlugin
from scipy.io import wavfile

from converter_tests.core.errors import UsageError
from converter_tests.core.model_settings import Channels, Recipe, Resize
from converter_tests.inputs import input_files
from converter_tests.sources.built import Hints
from converter_tests.sources.media import read_sound, sound_losses

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")


def image(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(len(name)).integers(0, 256, (6, 8, 3), np.uint8)).save(name)
    return Path(name)


def read(*paths):
    reader = input_files.Reader(Recipe(image_size=(6, 8)), Hints(), ["x"], ())
    return [(one.file, one.label, one.load()) for one in reader.listed(list(map(Path, paths)), "--input")]


def test_a_run_says_which_files_it_used(cli):
    for name in ("photos/a.jfif", "photos/b.avif", "elsewhere/c.png"):
        image(name)
    Path("photos/cats").symlink_to("../elsewhere")
    Path("photos/loop").symlink_to(".")
    Path("photos/d.heic").touch()
    write("net.py", NET)
    run = cli("run", "net.py", "--target", QUICK, "--input", "photos")
    assert (run.status, finding(run.result, "files-read")["count"]) == (0, 3)
    assert finding(run.result, "files-passed-over")["files"] == ["photos/d.heic"]
    assert finding(run.result, "images-prepared")["steps"] in run.text


def test_a_broken_link_is_refused():
    image("photos/a.png")
    Path("photos/dogs").symlink_to("gone")
    with pytest.raises(UsageError, match="photos/dogs is a link to something that does not exist"):
        read("photos")


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_pixels_of_no_known_range_are_refused(dtype):
    Image.fromarray(np.ones((6, 8), dtype)).save("a.tiff")
    with pytest.raises(UsageError, match=r"a\.tiff has float, signed or 32-bit pixels"):
        read("a.tiff")


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.pgm"])
def test_16_bit_pixels_keep_their_brightness(name):
    Image.fromarray(np.full((6, 8), 32768, np.uint16)).save(name)
    ((_, _, ((tensor,), _)),) = read(name)
    assert tensor.mean().item() == pytest.approx(0.5, abs=0.01)


DEEP = np.random.default_rng(0).integers(0, 65536, (6, 8, 4), np.uint16)


def deep_png(name, pixels):
    """Pillow writes no colours of 16 bits."""
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    with open(name, "wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for kind, data in ((b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")):
            PngImagePlugin.putchunk(file, kind, data)


def fed(name, like=None, hints=None, **settings):
    """Return what the model gets, with its channels last, and what it is said not to get."""
    example = [torch.zeros(1, 3, 6, 8) if like is None else like]
    reader = input_files.Reader(Recipe(**settings), hints or Hints(), ["x"], example)
    (((tensor,), _),) = input_files.loaded(reader.listed([Path(name)], "--input"))
    lost = [one.data["lost"] for one in reader.findings if one.code == "partly-read"]
    return tensor[0].permute(1, 2, 0).numpy(), lost


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_16_bit_png_keeps_every_level(channels):
    deep_png("a.png", DEEP[..., :channels])
    values, lost = fed("a.png")
    assert (np.rint(values * 65535) == DEEP[..., : 3 if channels > 2 else 1]).all()
    assert len(lost) == (channels in (2, 4))  # its transparency


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("how", [{}, {"byteorder": ">"}, {"compression": "zlib"}, {"rowsperstrip": 2}])
def test_a_16_bit_tiff_keeps_every_level(channels, how):
    pytest.importorskip("tifffile").imwrite("a.tiff", DEEP[..., :channels].squeeze(), **how)
    assert (np.rint(fed("a.tiff")[0] * 65535) == DEEP[..., :channels]).all()


def test_a_16_bit_tiff_in_planes_is_refused():
    planes = DEEP[..., :3].transpose(2, 0, 1)
    pytest.importorskip("tifffile").imwrite("a.tiff", planes, photometric="rgb", planarconfig="separate")
    with pytest.raises(UsageError, match="a plane of 16 bits"):
        read("a.tiff")


@pytest.mark.parametrize("resize", Resize)
@pytest.mark.parametrize("channels", [1, 3])
def test_depth_lasts_through_resizing_and_looks_like_its_8_bit_twin(resize, channels):
    deep_png("faint.png", DEEP[..., :3] // 256)
    like = torch.zeros(1, channels, 9, 9)
    assert len(np.unique(fed("faint.png", like, resize=resize)[0])) > 50
    deep_png("deep.png", DEEP[..., :3])
    Image.fromarray((DEEP[..., :3] // 257).astype(np.uint8)).save("twin.png")
    deep, twin = (fed(name, like, resize=resize)[0] for name in ("deep.png", "twin.png"))
    assert np.abs(deep - twin).max() < 3 / 255


def test_depth_lasts_through_a_catalogue_models_own_preprocessing():
    from torchvision.models import ResNet18_Weights

    deep_png("faint.png", DEEP[..., :3] // 256)
    hints = Hints(preprocess=ResNet18_Weights.DEFAULT.transforms())
    assert len(np.unique(fed("faint.png", hints=hints)[0])) > 1000


def test_depth_that_cannot_be_kept_is_reported():
    deep_png("a.png", DEEP[..., :3])
    values, lost = fed("a.png", torch.zeros(1, 3, 6, 8, dtype=torch.uint8))
    assert (values == np.rint(DEEP[..., :3] / 257)).all()
    assert len(lost) == 1
    Path("a.ppm").write_bytes(b"P6 8 6 65535\n" + DEEP[..., :3].astype(">u2").tobytes())
    assert fed("a.ppm")[1] == lost
    assert fed("a.png", hints=Hints(process=lambda files: [(files[0], "", ((torch.ones(1, 3, 6, 8),), {}))]))[1] == lost


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp", "gif", "tiff", "webp", "ppm", "avif"])
def test_a_plain_image_loses_nothing(suffix):
    assert fed(image(f"a.{suffix}"))[1] == []


def test_further_pages_and_channels_of_sound_are_reported():
    Image.new("L", (8, 6)).save("a.tiff", append_images=[Image.new("L", (8, 6), 9)])
    assert len(fed("a.tiff")[1]) == 1
    wavfile.write("stereo.wav", 8000, np.int16([[1, -1]] * 80))
    wavfile.write("doubled.wav", 8000, np.int16([[1, 1]] * 80))
    assert (len(sound_losses(Path("stereo.wav"))), sound_losses(Path("doubled.wav"))) == (1, [])


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_bgr_reverses_the_colours_with_their_means(dtype):
    how = {"like": torch.zeros(1, 3, 6, 8, dtype=dtype), "mean": (0.1, 0.2, 0.3), "std": (1, 2, 3)}
    assert (fed(image("a.png"), channels=Channels.BGR, **how)[0] == fed("a.png", **how)[0][..., ::-1]).all()


def test_the_limit_counts_files_that_are_named_one_by_one(monkeypatch):
    monkeypatch.setattr(input_files, "MAX_FILES", 2)
    with pytest.raises(UsageError, match=r"c\.png takes the inputs past the limit"):
        read(*map(image, ("a.png", "b.png", "c.png")))


def labels(text, files=("a.png", "b.png")):
    Path("labels.csv").write_text(text)
    Path("classes.txt").write_text("cat\ndog\nfox")
    return class_labels(Path("labels.csv"), list(map(Path, files)), 3, Path("classes.txt"))[0]


@pytest.mark.parametrize(
    "text",
    [
        "file,fold,label\na.png,0,2\nb.png,0,1",
        ",file,label\n0,a.png,2\n1,b.png,1",
        ",label,file\n0,2,a.png\n1,1,b.png",
        "file,cat,dog,fox\na.png,0,0,1\nb.png,0.0,1.0,0.0",
        "file,source,class\na.png,,fox\nb.png,web,dog",
    ],
)
def test_the_label_is_found_among_other_columns(text):
    assert labels(text) == [{2}, {1}]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("file,label,fold\na.png,,1\nb.png,1,1", "line 2: a.png has no label"),
        ("a.png,,1\nb.png,1,1", "line 1: a.png has no label"),
        ("a.png,0,2\nb.png,0,1", "could be 0 or 2"),
        ("file,fold,kind\na.png,0,2\nb.png,0,1", "any of the columns fold, kind"),
        ("file,cat,dog,fox\na.png,1,0,1\nb.png,0,1,0", "a 1 under exactly one class"),
    ],
)
def test_a_label_in_doubt_is_refused(text, words):
    with pytest.raises(UsageError, match=words):
        labels(text)


def test_a_pandas_index_is_neither_a_name_nor_a_label():
    assert labels(",id,label\n0,1,2\n1,0,1", ["0.png", "1.png"]) == [{1}, {2}]


def test_a_name_as_macos_stores_it_finds_its_label():
    assert labels("caf\u00e9.png,fox", [unicodedata.normalize("NFD", "caf\u00e9.png")]) == [{2}]


@given(
    st.permutations(["file", "label", "fold", "width"]), st.sampled_from(",;\t"), st.tuples(*[st.integers(0, 2)] * 4)
)
def test_titled_columns_may_come_in_any_order(titles, separator, numbers):
    rows = [
        {"file": name, "label": label, "fold": fold, "width": 1}
        for name, label, fold in zip(("a.png", "b.png"), numbers[:2], numbers[2:], strict=True)
    ]
    lines = [titles, *([str(row[title]) for title in titles] for row in rows)]
    assert labels("\n".join(map(separator.join, lines))) == [{numbers[0]}, {numbers[1]}]


@pytest.mark.parametrize("titles", ["file,width", "file,fold", "# file,fold", "file,cat"])
def test_numbers_under_another_title_are_not_labels(titles):
    with pytest.raises(UsageError, match="line 2: 1 stands under"):
        labels(f"{titles}\na.png,1\nb.png,0")


@pytest.mark.parametrize(
    "text",
    [
        "image,breed\na.png,fox\nb.png,dog",
        "species,filename\nfox,a.png\ndog,b.png",
        "file,class_idx\na.png,2\nb.png,1",
        '"file","label"\n"1","a.png",2\n"2","b.png",1',
        "id,label,fold\nz,cat,train\na,fox,train\nb,dog,test",
    ],
)
def test_labels_that_are_in_no_doubt_are_read(text):
    assert labels(text) == [{2}, {1}]


def test_a_run_names_the_rows_that_have_no_image(cli):
    image("photos/a.png")
    write("net.py", NET)
    Path("labels.csv").write_text("file,label\ngone.png,0\na.png,1\n,\nlost,2\n")
    run = cli("run", "net.py", "--target", QUICK, "--input", "photos", "--labels", "labels.csv")
    assert finding(run.result, "labels-unused")["rows"] == ["line 2 (gone.png)", "line 5 (lost)"]


def test_an_image_of_another_format_reaches_no_program():
    Image.new("RGB", (8, 6)).save("a.png", "EPS")
    with pytest.raises(UsageError, match="cannot identify"):
        read("a.png")


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp", "gif", "tiff", "webp", "ppm", "avif"])
def test_a_truncated_image_is_refused_whatever_the_models_code_has_set(monkeypatch, suffix):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    file = Path(f"a.{suffix}")
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)).save(file)
    file.write_bytes(file.read_bytes()[:-500])
    with pytest.raises(UsageError, match="not a readable image"):
        read(file)


def test_arrays_that_would_be_read_in_part_are_refused():
    with open("two.npy", "wb") as file:
        np.save(file, np.ones(2))
        np.save(file, np.ones(2))
    with pytest.raises(UsageError, match="holds more after its first array"):
        read("two.npy")
    np.savez("a.npz", x=np.ones(2))
    with zipfile.ZipFile("a.npz", "a") as archive:
        archive.writestr("notes.txt", "taken on Monday")
    with pytest.raises(UsageError, match=r"notes\.txt in a\.npz is not a numpy array"):
        read("a.npz")


def test_a_truncated_sound_is_refused():
    wavfile.write("a.wav", 8000, np.ones(800, np.int16))
    Path("a.wav").write_bytes(Path("a.wav").read_bytes()[:844])
    with pytest.raises(UsageError, match=r"a\.wav is truncated: it holds 800 of its 1600 bytes"):
        read_sound(Path("a.wav"), 8000)


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_a_streamed_sound_is_read_to_its_end(size):
    wavfile.write("a.wav", 8000, np.ones(800, np.int16))
    data = bytearray(Path("a.wav").read_bytes())
    data[4:8] = data[40:44] = size.to_bytes(4, "little")
    Path("a.wav").write_bytes(data)
    assert len(read_sound(Path("a.wav"), 8000)) == 800
