import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from converter_tests.compare.box_forms import BoxForm
from converter_tests.core.errors import UsageError
from converter_tests.core.model_settings import Resize
from converter_tests.core.task import Chosen, TaskKind
from converter_tests.inputs.images import Frame
from converter_tests.inputs.labels import format_of
from converter_tests.inputs.labels.request import Request
from converter_tests.model.exam import Task

FILES = [Path("images/a.jpg"), Path("images/b.png")]
SIDES = st.integers(40, 200)


@given(st.tuples(SIDES, SIDES), st.tuples(SIDES, SIDES), st.sampled_from(Resize))
def test_a_point_lands_where_its_pixels_do(source, size, resize):
    image = Image.new("L", source)
    x, y = source[0] // 2 + 2, source[1] // 2 - 2
    image.paste(255, (x - 2, y - 2, x + 2, y + 2))
    frame = Frame(source, size, resize)
    pixels = np.asarray(frame.fit(image, bars=0), float)
    centre = [(pixels.sum(axis) * (np.arange(size[axis]) + 0.5)).sum() / pixels.sum() for axis in (0, 1)]
    assert frame.place(np.array([x, y])) == pytest.approx(centre, abs=0.3)


@pytest.fixture(autouse=True)
def images(workplace):
    for folder in ("images", "labels"):
        Path(folder).mkdir()
    for file in FILES:
        Image.new("RGB", (80, 40)).save(file)
    Path("data.yaml").write_text("val: images\nnames: [cat, dog]\ndownload: !!python/name:os.system ''\n")


def read(source, kind=TaskKind.BOXES, shape=(1, 6, 9), resize=Resize.LETTERBOX, classes=2, names=()):
    task = Task(kind, (0,), "output", Chosen.INFERRED, BoxForm(0, classes=classes) if kind == "boxes" else None)
    request = Request(Path(source), FILES, task, np.zeros(shape), names, (40, 40), resize)
    labels, findings = format_of(Path(source)).read(request)
    return [labels.truth(0), labels.truth(1)], [finding.code for finding in findings]


def coco(*annotations, width=80, ids=(3, 7)):
    images = [{"id": n, "file_name": f"val/{file.name}", "width": width, "height": 40} for n, file in enumerate(FILES)]
    entries = [{"id": n, "image_id": 0, "category_id": 7, **one} for n, one in enumerate(annotations)]
    categories = [{"id": one, "name": name} for one, name in zip(ids, ("cat", "dog"), strict=True)]
    text = json.dumps({"annotations": entries, "images": images, "categories": categories})
    Path("coco.json").write_text(text.replace("{", "\n{").lstrip(), "utf-8-sig")
    return "coco.json"


@pytest.mark.parametrize(
    ("resize", "corners"), [("letterbox", [5, 15, 25, 25]), ("stretch", [5, 10, 25, 30]), ("crop", [0, 10, 30, 30])]
)
@pytest.mark.parametrize("source", ["data.yaml", "labels", "outline", "coco"])
def test_boxes_follow_their_image(source, resize, corners):
    row = "1 .125 .25 .625 .25 .625 .75" if source == "outline" else "1 0.375 0.5 0.5 0.5"
    Path("labels/a.txt").write_bytes(f"\ufeff{row}\r\n\r\n".encode())
    source = {"coco": coco({"bbox": [10, 10, 40, 20]}), "outline": "data.yaml"}.get(source, source)
    (first, second), codes = read(source, resize=Resize(resize))
    assert (first.corners.tolist(), first.classes.tolist(), len(second.classes)) == ([corners], [1], 0)
    assert ("labels-cropped" in codes) == (resize == "crop")


def test_categories_meet_the_models_classes_by_order_by_id_or_by_name():
    source = coco({"bbox": [10, 10, 40, 20]})
    assert read(source, classes=2)[0][0].classes.tolist() == [1]
    assert read(source, classes=91)[0][0].classes.tolist() == [7]
    assert read(source, classes=5, names=["Dog", "a", "b", "c", "cat"])[0][0].classes.tolist() == [0]
    with pytest.raises(UsageError, match="ids up to 7, but the model scores 5"):
        read(source, classes=5)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("0 .5 .5 .2", "not 4 numbers"),
        ("0 .5 .5 .2 .2 .9", "not 6 numbers"),
        ("cat .5 .5 .2 .2", "expected numbers"),
        ("2 .5 .5 .2 .2", "below 2"),
        ("0 40 20 8 8", "not pixels"),
        ("0 nan .5 .2 .2", "shares of the image"),
    ],
)
def test_a_bad_yolo_line_is_named(row, words):
    Path("labels/b.txt").write_text(f"0 .5 .5 .1 .1\n{row}\n")
    with pytest.raises(UsageError, match=rf"labels/b\.txt, line 2: .*{words}"):
        read("data.yaml")


def test_yolo_labels_that_are_nowhere_or_have_no_names_are_refused():
    with pytest.raises(UsageError, match="no input has a label file"):
        read("data.yaml")
    Path("data.yaml").write_text("nc: 2\nnames:\n  1: cat\n  2: dog\n")
    with pytest.raises(UsageError, match=r"data\.yaml, line 3: expected `names`"):
        read("data.yaml")


@pytest.mark.parametrize(
    ("annotation", "words"),
    [
        ({"bbox": [1, 2, 3]}, "its bbox must be"),
        ({"bbox": [1, 2, -3, 4]}, "its bbox must be"),
        ({"bbox": "wide"}, "Expected `array`"),
        ({"bbox": [1, 2, 3, 4], "category_id": 9}, "no category has the id 9"),
        ({"bbox": [1, 2, 3, 4], "image_id": 5}, "no image has the id 5"),
    ],
)
def test_a_bad_coco_entry_is_named(annotation, words):
    with pytest.raises(UsageError, match=rf"coco\.json, line 3: the entry with id 1: {words}"):
        read(coco({"bbox": [1, 2, 3, 4]}, annotation))


def test_coco_files_that_are_broken_or_are_for_other_images():
    with pytest.raises(UsageError, match=r"line 2: .*images/a\.jpg is 80x40, and not 160x40"):
        read(coco(width=160))
    Path("coco.json").write_text('{"images": [],\n"annotations": [,]}')
    with pytest.raises(UsageError, match=r"coco\.json, line 2: JSON is malformed"):
        read("coco.json")
    Path("coco.json").write_text('{"images": [], "annotations": [], "categories": []}')
    with pytest.raises(UsageError, match=r"has no label for images/a\.jpg"):
        read("coco.json")


def test_keypoints_follow_their_image_and_unlabelled_ones_do_not_count():
    source = coco({"keypoints": [40, 10, 2, 0, 0, 0]})
    (first, second), _ = read(source, TaskKind.VALUES, (1, 2, 2))
    np.testing.assert_array_equal(first, [[20, 15], [np.nan, np.nan]])
    assert second is None
    with pytest.raises(UsageError, match=r"line 2: .*heat maps"):
        read(source, TaskKind.VALUES, (1, 2, 10, 10))


def save_masks(value, mode="L", size=(80, 40)):
    for file in FILES:
        mask = Image.new("L", size)
        mask.paste(value, (40, 0, 80, 40))
        mask.convert(mode).save(f"labels/{file.stem}.png")


@pytest.mark.parametrize(
    ("value", "mode", "channels", "wanted"),
    [(2, "L", 3, 2), (2, "P", 3, 2), (2, "RGB", 3, 2), (255, "L", 3, -1), (255, "L", 1, 1), (255, "1", 2, 1)],
)
def test_masks_follow_their_image_and_its_bars_do_not_count(value, mode, channels, wanted):
    save_masks(value, mode)
    (mask, _), _ = read("labels", TaskKind.MASKS, (1, channels, 40, 40))
    assert (mask[20, 5], mask[20, 35], mask[2, 5]) == (0, wanted, -1)


@pytest.mark.parametrize(
    ("value", "size", "words"), [(7, (80, 40), "row 1, column 41: 7 is not"), (1, (90, 40), "its image is 80x40")]
)
def test_a_mask_that_does_not_fit_is_named(value, size, words):
    save_masks(value, size=size)
    with pytest.raises(UsageError, match=rf"labels/a\.png.*{words}"):
        read("labels", TaskKind.MASKS, (1, 3, 40, 40))


def test_arrays_go_by_order_or_by_name():
    table = np.arange(6.0).reshape(2, 3)
    np.save("all.npy", table)
    np.savez("named.npz", b=table[1], a=table[0])
    for file, row in zip(FILES, table, strict=True):
        np.save(f"labels/{file.stem}.npy", row)
    for source in ("all.npy", "named.npz", "labels"):
        np.testing.assert_array_equal(np.vstack(read(source, TaskKind.VALUES, (1, 3))[0]), table)
    with pytest.raises(UsageError, match=r"all\.npy, row 1: a label of shape \(3,\) does not fit"):
        read("all.npy", TaskKind.VALUES, (1, 4))
    np.save("all.npy", [1, 5])
    with pytest.raises(UsageError, match=r"all\.npy, row 2: 5 is not one of the model's 3 classes"):
        read("all.npy", TaskKind.CLASSES, (1, 3))
