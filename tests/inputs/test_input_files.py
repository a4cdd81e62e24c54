"""Inputs and labels are read rightly, or refused by name."""

import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest
from conftest import NET, QUICK, class_labels, finding, write
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile
from scipy.io import wavfile

from converter_tests.core.errors import UsageError
from converter_tests.core.model_settings import Recipe
from converter_tests.inputs import input_files
from converter_tests.sources.built import Hints
from converter_tests.sources.media import read_sound


def image(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(len(name)).integers(0, 256, (6, 8, 3), np.uint8)).save(name)
    return Path(name)


def read(*paths):
    return input_files.Reader(Recipe(image_size=(6, 8)), Hints(), ["x"], ()).read(list(map(Path, paths)), "--input")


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
