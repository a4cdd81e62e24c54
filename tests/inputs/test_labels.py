import csv
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder

from converter_tests.compare.box_forms import BoxForm
from converter_tests.core.errors import UsageError
from converter_tests.core.model_settings import Resize
from converter_tests.core.task import Chosen, TaskKind
from converter_tests.inputs.images import Frame
from converter_tests.inputs.labels import format_of
from converter_tests.inputs.labels.request import LabelRequest, Placement
from converter_tests.model.evaluation import Task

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


def read(source, kind=TaskKind.BOXES, shape=(1, 6, 9), resize=Resize.LETTERBOX, classes=2, names=(), **more):
    """`more` has further fields of the request. A detector's rows are corners and scores, or else a score and an id."""
    files = more.pop("files", FILES)
    form = BoxForm(0, classes=classes, has_id_field=classes is None, background=more.pop("background", None))
    task = Task(kind, (0,), "output", Chosen.INFERRED, form if kind == "boxes" else None)
    source = source if source == "folder" else Path(source)
    request = LabelRequest(source, files, task, np.zeros(shape), names, (40, 40), resize, **more)
    labels, findings = format_of(source, files).read(request)
    return list(map(labels.truth, range(len(files)))), [finding.code for finding in findings]


def pictures(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (80, 40)).save(name)
    return [Path(name).absolute() for name in names]


def finding_box(kind, classes=None):
    """Return a detector that finds, in every image, the box that most tests here label."""
    scores = [0.9, kind] if classes is None else np.eye(classes)[kind]
    return lambda number: [np.array([[[5, 15, 25, 25, *scores]]])]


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
    (first, second), _ = read(source, TaskKind.KEYPOINTS, (1, 2, 2))
    np.testing.assert_array_equal(first.points, [[[20, 15], [np.nan, np.nan]]])
    assert len(second.points) == 0
    with pytest.raises(UsageError, match=r"line 2: .*heat maps"):
        read(source, TaskKind.KEYPOINTS, (1, 2, 10, 10))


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


def class_folders(folders, answers, count, roots=("val",), **more):
    """Return the class that each folder's picture gets, where PyTorch gives these answers."""
    files = pictures(*(f"{folder}/a.png" for folder in folders))
    more |= {
        "predict": lambda number: [np.eye(count)[answers[number]]],
        "roots": [Path(one).absolute() for one in roots],
    }
    return [label for (label,) in read("folder", TaskKind.CLASSES, (1, count), files=files, **more)[0]]


@pytest.mark.parametrize("below", ["", "/day", "/0"])
@pytest.mark.parametrize("names", [range(12), range(1, 13), ["b", "a", "B", "a10", "a9"], ["n02", "n01"]])
def test_class_folders_are_read_as_image_folder_reads_them(names, below):
    folders = [f"val/{name}{below}" for name in names]
    pictures(*(f"{folder}/a.png" for folder in folders))
    indices = ImageFolder("val").class_to_idx
    wanted = [indices[str(name)] for name in names]
    assert class_folders(folders, wanted, len(names)) == wanted


def test_pytorchs_answers_say_how_numbered_folders_are_meant():
    folders = [f"val/{number}" for number in (2, 3, 10, 11)]  # of twelve classes
    assert class_folders(folders, [2, 3, 10, 0], 12) == [2, 3, 10, 11]
    assert class_folders(folders, [4, 5, 2, 0], 12) == [4, 5, 2, 3]
    for answers in ([2, 3, 2, 3], [7, 7, 7, 7]):
        with pytest.raises(UsageError, match="--classes"):
            class_folders(folders, answers, 12)
    names = sorted(map(str, range(12)))
    assert class_folders(folders, [2, 3, 10, 11], 12, names=names) == [4, 5, 2, 3]


def test_named_folders_in_another_order_than_the_models_are_refused():
    folders = ["val/ant", "val/bee", "val/cat"]
    with pytest.raises(UsageError, match="--classes"):
        class_folders(folders, [0, 2, 1], 3)
    assert class_folders(folders, [0, 2, 1], 3, names=["ant", "cat", "bee"]) == [0, 2, 1]


def test_a_split_that_lacks_a_class_takes_the_order_of_one_that_has_all():
    with pytest.raises(UsageError, match="neither a class name"):
        class_folders(["val/ant", "val/cat"], [0, 2], 3)
    pictures("train/ant/a.png", "train/bee/a.png", "train/cat/a.png")
    assert class_folders(["val/ant", "val/cat"], [0, 2], 3) == [0, 2]


def test_a_lone_folder_of_inputs_and_a_split_are_no_classes():
    with pytest.raises(UsageError, match="neither a class name"):
        class_folders(["images"], [0], 2, roots=["images"])
    folders = ["set/train/ant", "set/train/bee", "set/val/ant", "set/val/bee"]
    assert class_folders(folders, [0, 1, 0, 1], 2, roots=["set"]) == [0, 1, 0, 1]


def test_an_identity_may_have_folders_of_its_own():
    files = pictures("set/val/al/1/a.png", "set/val/al/2/a.png", "set/test/bo/1/a.png")
    assert read("folder", TaskKind.EMBEDDING, files=files, roots=[Path("set").absolute()])[0] == [{0}, {0}, {1}]


BOX = "1 0.375 0.5 0.5 0.5"


@pytest.mark.parametrize(
    ("row", "described"),
    [
        (f"{BOX} .2 .3 .6 .7", "kpt_shape: [2, 2]"),
        (f"{BOX} .2 .3 2 0 0 0", "kpt_shape: [2, 3]"),
        (f"{BOX} .2 .3 .6 .7", ""),
        (f"{BOX} .2 .3 -1 -1", ""),
        (f"{BOX} .2 .3 2", ""),
        (f"{BOX} .2 .3 2 0 0 0", ""),
        (f"{BOX} .2 .3 1 .6 .7 1", ""),
        ("1 .125 .25 .625 .25 .625 .75 .125 .75", ""),
        (f"{BOX}\n{BOX}", ""),
    ],
)
def test_a_pose_an_outline_and_a_repeated_row_give_one_box(row, described):
    Path("labels/a.txt").write_text(row)
    Path("data.yaml").write_text(f"nc: 2\n{described}")
    predict = None if described else finding_box(1, 2)
    (first, _), _ = read("data.yaml" if described else "labels", predict=predict)
    assert (first.corners.tolist(), first.classes.tolist()) == ([[5, 15, 25, 25]], [1])


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("nc: 3\nnames: [a, b]", "data.yaml, line 1"),
        ("val: a\nnc: two", "data.yaml, line 2"),
        ("val: a", "data.yaml, line 1"),
        ("nc: 2\nkpt_shape: [17]", "data.yaml, line 2"),
        ("nc: 2\nkpt_shape: [17, 3]", "a.txt, line 1"),
        ("nc: 1", "a.txt, line 1"),
    ],
)
def test_a_description_that_does_not_fit_is_refused(text, place):
    Path("labels/a.txt").write_text(BOX)
    Path("data.yaml").write_text(text)
    with pytest.raises(UsageError, match=place):
        read("data.yaml")


@pytest.mark.parametrize(
    ("images", "own", "other"),
    [
        ("set/images/val", "set/labels/val", "set/labels/train"),
        ("set/valid/images", "set/valid/labels", "set/train/labels"),
        ("set/night/images", "set/night/labels", "set/day/labels"),
        ("set/night", "set/night", "set/day"),
    ],
)
def test_a_background_picture_takes_no_label_of_another_folder(images, own, other):
    files = pictures(f"{images}/1.jpg", f"{images}/2.jpg", f"{images}/3.jpg")
    for name, row in ((f"{own}/1", BOX), (f"{other}/1", "0 .5 .5 .1 .1"), (f"{other}/2", "0 .5 .5 .1 .1")):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(f"{name}.txt").write_text(row)
    truths, codes = read("set", files=files)
    assert ([one.classes.tolist() for one in truths], "no-label-file" in codes) == ([[1], [], []], True)


def test_labels_may_lie_beside_more_pictures_than_they_are():
    files = pictures("set/1.png", "set/2.png")
    Path("set/1.txt").write_text(BOX)
    assert [len(one.classes) for one in read(Path("set").absolute(), files=files)[0]] == [1, 0]


@pytest.mark.parametrize(
    ("ids", "classes", "kind"),
    [((3, 7), None, 7), ((3, 7), None, 1), ((3, 7), None, 2), ((3, 7), 80, 6), ((3, 7), 91, 7), ((0, 7), 1, 0)],
)
def test_pytorchs_answers_say_which_class_a_category_is(ids, classes, kind):
    source = coco({"bbox": [10, 10, 40, 20]}, ids=ids)
    assert read(source, classes=classes, predict=finding_box(kind, classes))[0][0].classes.tolist() == [kind]


def test_a_reading_that_pytorch_chose_is_reported():
    assert "labels-read-as" in read(coco({"bbox": [10, 10, 40, 20]}), classes=None, predict=finding_box(7))[1]


def test_categories_that_fit_in_no_way_are_refused():
    with pytest.raises(UsageError, match="--classes"):
        read(coco({"bbox": [10, 10, 40, 20]}), classes=None, predict=finding_box(40))


def test_names_need_no_unused_category_and_no_background():
    source = coco({"bbox": [10, 10, 40, 20]})
    assert read(source, names=["dog", "fox"])[0][0].classes.tolist() == [0]
    for names in (["dog", "fox"], ["nothing", "dog", "fox"]):
        assert read(source, classes=3, background=0, names=names)[0][0].classes.tolist() == [1]
    with pytest.raises(UsageError, match="lacks 'dog'"):
        read(source, names=["cat", "fox"])


@pytest.mark.parametrize("form", ["L", "P", "npy"])
@pytest.mark.parametrize(("other", "wanted"), [(1, -1), (255, 1)])
def test_the_whole_set_says_what_255_means(form, other, wanted):
    for name, value in (("a", 255), ("b", other)):
        mask = np.zeros((40, 80), np.uint8)
        mask[:, 50:] = value
        np.save(f"labels/{name}", mask) if form == "npy" else Image.fromarray(mask).convert(form).save(
            f"labels/{name}.png"
        )
    (first, second), _ = read("labels", TaskKind.MASKS, (1, 2, 40, 40), Resize.CROP)
    assert (first[0, 29], first[0, 30], second[0, 30]) == (0, wanted, 1)
    if form != "npy":
        assert read("labels", TaskKind.MASKS, (1, 2, 40, 40), Resize.CROP, files=FILES[:1])[0][0][0, 30] == wanted


@pytest.mark.parametrize(("answer", "wanted"), [(1, (-1, 1)), (2, (0, 2))])
def test_masks_are_reduced_as_the_processor_does_unless_they_are_already(answer, wanted):
    save_masks(2)
    scores = np.eye(3)[answer].reshape(1, 3, 1, 1) * np.ones((40, 40))
    (mask, _), _ = read("labels", TaskKind.MASKS, scores.shape, reduces_labels=True, predict=lambda number: [scores])
    assert (mask[20, 5], mask[20, 35]) == wanted


@settings(max_examples=30, derandomize=True)
@given(st.tuples(SIDES, SIDES), st.tuples(SIDES, SIDES), st.sampled_from(Resize))
def test_a_measured_placement_is_the_true_one(source, size, resize):
    measured = Placement.measured(source, lambda image: transforms.ToTensor()(Frame(source, size, resize).fit(image)))
    true = Placement.fitted(source, size, resize)
    assert measured.points(np.divide(source, 2) + 3) == pytest.approx(true.points(np.divide(source, 2) + 3), abs=0.4)
    assert np.subtract(measured.end, measured.start) == pytest.approx(np.subtract(true.end, true.start), rel=0.01)


def test_labels_follow_a_classifiers_own_crop_and_no_flip():
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor(), transforms.Normalize(0.4, 0.2)]
    placement = Placement.measured((640, 480), transforms.Compose(steps))
    assert (placement.start, placement.end) == ((-58, -16), (283, 240))
    with pytest.raises(UsageError):
        Placement.measured((640, 480), transforms.Compose([transforms.RandomHorizontalFlip(1), *steps]))


def table(*rows, files=("val/a.png", "val/b.png"), separator=","):
    with open("labels.csv", "w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(rows)
    return read("labels.csv", TaskKind.CLASSES, (1, 3), files=[Path(one).absolute() for one in files])


NOTES = st.lists(st.sampled_from(["a", "b.png", " ", "\n", "\r\n", '"', ",", ";", "\t", "#", "1"]), max_size=6).map(
    "".join
)


@settings(derandomize=True)
@given(st.permutations(range(3)), NOTES, NOTES, st.sampled_from(",;\t"))
def test_a_quoted_cell_may_hold_anything(order, first, second, separator):
    rows = [("image", "label", "note"), ("a.png", 2, f"x\n{first}x"), ("b.png", 1, f"x\n{second}x")]
    assert table(*([row[one] for one in order] for row in rows), separator=separator) == ([{2}, {1}], [])


def test_lines_are_counted_through_a_quoted_cell():
    with pytest.raises(UsageError, match="line 4"):
        table(("image", "note", "label"), ("a.png", "two\nlines", 1), ("b.png", "", 7))


@pytest.mark.parametrize("folder", ["/data/pets/val/", "C:\\My pets\\val\\", "../photos/", "s3://bucket/val2017/"])
def test_a_table_may_have_another_machines_paths(folder):
    rows = [(f"{folder}a.png", 2), (f"{folder}b.png", 1)]
    assert table(*rows) == ([{2}, {1}], [])
    assert table(("/data/train/a.png", 0), *rows) == ([{2}, {1}], ["labels-unused"])


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([("/x/val/a.png", 1), ("/x/train/b.png", 1)], r"no label for val/b\.png.*/x/train/b\.png"),
        ([("/x/train/a.png", 1), ("/x/train/b.png", 1)], r"no label for val/a\.png"),
        ([("/x/a.png", 1), ("/y/a.png", 2), ("/x/b.png", 1)], "line 2"),
        ([("a.png", 1), ("val/a.png", 2), ("b.png", 1)], "line 2"),
    ],
)
def test_paths_in_doubt_are_refused(rows, words):
    with pytest.raises(UsageError, match=words):
        table(*rows)


def test_namesakes_are_told_apart_by_their_folders():
    files = ("val/cat/a.png", "val/dog/a.png")
    assert table(("D:\\set\\dog\\a.png", 1), ("D:\\set\\cat\\a.png", 2), files=files)[0] == [{2}, {1}]
    with pytest.raises(UsageError, match="could belong to"):
        table(("/x/a.png", 1), files=files)
    pictures(*files)
    with pytest.raises(UsageError, match="no label"):
        table(("/x/cat/a.png", 1), files=files[1:])
