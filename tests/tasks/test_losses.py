"""Whole commands on tiny models whose weights are set by hand, so that they do a job without any training."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import QUICK, finding, write
from PIL import Image

from converter_tests.core.task import Chosen, TaskKind
from converter_tests.model.evaluation import Labels, Task
from converter_tests.model.weights import is_as_initialised
from converter_tests.tasks.classes import OneClass
from converter_tests.tasks.metric import Answer

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

FP16 = f"{QUICK},precision=fp16"
INT8 = f"{QUICK},precision=int8"

MODELS = """
class Colours(nn.Module):
    '''It scores, in each cell, by how much a channel exceeds the others.'''

    custom_input_shape = (1, 3, 16, 16)

    def __init__(self):
        super().__init__()
        self.mix = nn.Conv2d(3, 3, 1)
        self.mix.weight.data = (60 * torch.eye(3) - 20)[..., None, None]
        self.mix.bias.data = torch.tensor([0.5, 0.0, -0.5])

    def forward(self, image):
        return self.mix(image).amax((2, 3)) - 5


class Mask(Colours):
    def forward(self, image):
        return self.mix(image) + torch.tensor([6.0, 0, 0]).view(3, 1, 1)


class UnsureColours(Colours):
    def forward(self, image):
        return super().forward(image) / 100


class UnsureMask(Mask):
    def forward(self, image):
        return super().forward(image) / 100


class Point(Colours):
    def forward(self, image):
        weights = self.mix(image).amax(1).flatten(1).softmax(-1)
        steps = torch.arange(16) + 0.5
        return (weights @ torch.cartesian_prod(steps, steps).flip(1))[None]


class Raw(Colours):
    def forward(self, image):
        return F.avg_pool2d(self.mix(image), 4) - 10


class Vector(Colours):
    def forward(self, image):
        return F.normalize(F.avg_pool2d(self.mix(image), 4).flatten(1))


def to_boxes(raw):
    corners = torch.cartesian_prod(torch.arange(4.0), torch.arange(4.0)).flip(1) * 4
    return {"boxes": torch.cat([corners, corners + 4], 1), "scores": raw[0].flatten(1).T.sigmoid()}
"""


def scenes(count, folder="images", strength=200):
    """Each image has one coloured cell. Labels of every kind lie beside the folder."""
    rng = np.random.default_rng(len(folder))
    points = []
    for name in (folder, "labels", "masks"):
        Path(name).mkdir(exist_ok=True)
    for number in range(count):
        kind, column, row = number % 3, *rng.integers(4, size=2)
        cell = np.s_[4 * row : 4 * row + 4, 4 * column : 4 * column + 4]
        pixels, mask = rng.integers(10, 20, (16, 16, 3), np.uint8), np.zeros((16, 16), np.uint8)
        pixels[(*cell, kind)] += np.uint8(strength)
        mask[cell] = kind
        name = f"{kind}_{number}"
        Image.fromarray(pixels).save(f"{folder}/{name}.png")
        if folder == "images":
            Image.fromarray(mask).save(f"masks/{name}.png")
            Path(f"labels/{name}.txt").write_text(f"{kind} {column / 4 + 0.125} {row / 4 + 0.125} 0.25 0.25")
            points.append((name, [4 * int(column) + 2, 4 * int(row) + 2, 2]))
    if folder == "images":
        images = [{"id": n, "file_name": f"{name}.png"} for n, (name, _) in enumerate(points)]
        annotations = [{"image_id": n, "keypoints": point} for n, (_, point) in enumerate(points)]
        Path("points.json").write_text(json.dumps({"images": images, "annotations": annotations, "categories": []}))
    write("m.py", MODELS)


def run(cli, model, target, *flags):
    return cli("run", f"m.py:{model}", "--target", target, "--input", "images", "--no-probes", *flags)


DECODE = ("--decode", "m.py:to_boxes")


@pytest.mark.parametrize(
    ("model", "flags", "task", "metric"),
    [
        ("Colours", (), "classes", "relative top-1"),
        ("Colours", ("--labels", "filename"), "classes", "top-1"),
        ("Mask", (), "masks", "relative mean IoU"),
        ("Mask", ("--labels", "masks"), "masks", "mean IoU"),
        ("Raw", DECODE, "boxes", "relative mAP50-95"),
        ("Raw", (*DECODE, "--labels", "labels"), "boxes", "mAP50-95"),
        ("Point", ("--labels", "points.json"), "keypoints", "mean OKS"),
        ("Point", (), "keypoints", "relative mean OKS"),
        ("Vector", (), "embedding", "relative recall@1"),
    ],
)
def test_a_good_file_passes_with_its_limits_and_one_calibrated_on_nothing_fails(cli, model, flags, task, metric):
    scenes(45)
    scenes(3, "blank", strength=0)
    run(cli, model, FP16, "--target", INT8, "--calibration", "blank", *flags)
    good, bad = sorted(json.loads(Path("out/results.json").read_text())["results"], key=lambda one: one["target"])
    assert (good["status"], bad["status"]) == ("pass", "mismatch")
    assert [(one["task"], one["metric"], one["inputs"]) for one in good["tasks"]] == [(task, metric, 45)]
    assert finding(good, "loss-unseen")["most"] == pytest.approx(0.07, abs=0.025)
    assert finding(good, "only-by-task")["count"] == 13
    assert finding(bad, "task-lost")["loss"] > 0.2
    assert finding(bad, "saturates")["count"] > 0


def test_max_loss_moves_the_line_and_diff_sees_a_drop_that_still_passes(cli):
    scenes(45)
    flags = ("--labels", "filename", "--max-loss", "60%")
    assert run(cli, "Colours", INT8, "--calibration", "images", *flags, "--out", "old").status == 0
    stored = json.loads(Path("old/results.json").read_text())
    stored["results"][0]["tasks"][0].update(converted=0.99, loss=0.01)
    Path("new.json").write_text(json.dumps(stored))
    changes = cli("diff", "old", "new.json")
    assert (changes.status, "Metrics that dropped (1)" in changes.text) == (1, True)
    assert cli("diff", "new.json", "old").status == 0
    scenes(3, "blank", strength=0)
    assert "task-lost" not in run(cli, "Colours", INT8, "--calibration", "blank", *flags[:3], "0.9").codes


@pytest.mark.parametrize(("model", "task"), [("UnsureColours", "classes"), ("UnsureMask", "masks")])
def test_the_form_of_arrays_tells_the_task_where_the_output_does_not(cli, model, task):
    scenes(12)
    files = sorted(Path("masks").iterdir())
    labels = {one.stem: np.asarray(Image.open(one)) if task == "masks" else int(one.stem[0]) for one in files}
    np.savez("labels.npz", **labels)
    (found,) = run(cli, model, FP16, "--labels", "labels.npz").result["tasks"]
    assert (found["task"], found["chosen"], found["pytorch"]) == (task, "labels", 1)


def test_values_without_labels_are_blind_until_a_flag_settles_them(cli):
    scenes(12)
    unknown = run(cli, "Point", INT8, "--task", "values", "--calibration", "images")
    assert (unknown.result["status"], finding(unknown.result, "task-in-doubt")["task"]) == ("blind", "values")
    assert finding(unknown.result, "calibrated-on-inputs")["count"] == 12
    assert run(cli, "Point", INT8, "--task", "values", "--calibration", "images", "--min-snr", "10").status == 0


def test_generated_inputs_vouch_for_no_trained_file(cli):
    write("m.py", MODELS)
    blind = cli("run", "m.py:Colours", "--target", FP16)
    assert (blind.result["status"], "no-real-inputs" in blind.codes) == ("blind", True)
    accepted = cli("run", "m.py:Colours", "--target", FP16, "--min-snr", "20")
    assert (accepted.status, "generated-inputs" in accepted.codes) == (0, True)
    assert cli("run", "m.py:Colours", "--target", FP16, "--weights", "conditioned").result["tasks"] == []


def test_default_weights_from_a_fixed_seed_have_no_task_until_one_step_of_training():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Flatten(), torch.nn.Linear(32, 10))
    assert is_as_initialised(model)
    model(torch.rand(4, 3, 4, 4)).square().sum().backward()
    torch.optim.Adam(model.parameters(), 1e-2).step()
    assert not is_as_initialised(model)


def test_labels_that_pytorch_itself_misses_show_nothing(cli):
    scenes(12)
    np.save("wrong.npy", np.repeat([1, 2, 0], 4))
    assert "labels-misfit" in run(cli, "Colours", FP16, "--labels", "wrong.npy").codes
    in_float = run(cli, "Colours", QUICK, "--labels", "wrong.npy")
    assert (in_float.status, "labels-unlikely" in in_float.codes) == (0, True)


def test_images_in_which_pytorch_finds_nothing_show_nothing(cli):
    scenes(12, strength=0)
    result = run(cli, "Raw", FP16, *DECODE, "--task", "boxes").result
    assert (result["status"], finding(result, "nothing-to-measure")["task"]) == ("blind", "boxes")


def test_max_errors_counts_the_errors_that_pytorch_makes_too(cli):
    scenes(12)
    Path("images/0_0.png").rename("images/1_0.png")
    flags = ("--labels", "filename", "--max-errors")
    errors = finding(run(cli, "Colours", FP16, *flags, "0").result, "recognition-errors")
    assert (errors["errors"], errors["own"], errors["images"]) == (1, 1, 12)
    assert run(cli, "Colours", FP16, *flags, "1").status == 0


def test_an_overflow_on_the_last_of_many_inputs_fails(cli):
    write("m.py", MODELS)
    Path("images").mkdir()
    for number, image in enumerate(np.random.default_rng(0).random((40, 1, 3, 16, 16), np.float32)):
        np.save(f"images/{number}.npy", image * (1e4 if number == 39 else 1))
    assert "39.npy" in finding(run(cli, "Mask", FP16).result, "fails-on-input")["error"]


def test_a_changed_label_file_is_not_resumed(cli, in_workers):
    scenes(6)
    Path("data.yaml").write_text("names: [red, green, blue]")
    flags = (*DECODE, "--labels", "data.yaml")
    assert run(cli, "Raw", FP16, *flags).result["tasks"][0]["pytorch"] == 1
    assert run(cli, "Raw", FP16, *flags).result["cached"]
    Path("labels/0_0.txt").write_text("1 0.5 0.5 0.1 0.1")
    assert run(cli, "Raw", FP16, *flags).result["tasks"][0]["pytorch"] < 1


def test_a_decoder_that_raises_is_a_wrong_call(cli):
    scenes(3)
    refused = run(cli, "Colours", FP16, *DECODE)
    assert (refused.status, "--decode m.py:to_boxes raises" in refused.text) == (2, True)


def test_the_report_shows_both_sides_of_the_worst_inputs(cli, browser):
    scenes(12)
    scenes(3, "blank", strength=0)
    run(cli, "Raw", INT8, "--calibration", "blank", *DECODE, "--labels", "labels")
    browser.get(Path("out/report.html").absolute().as_uri())
    pictures = browser.find_elements("css selector", ".worst img")
    assert [picture.get_property("naturalWidth") for picture in pictures] == [256] * 6
    assert pictures[0].get_attribute("src") != pictures[1].get_attribute("src")
    assert "mAP50-95 1 0 100.0%" in browser.find_element("css selector", ".tasks").text


def test_one_lucky_hit_does_not_make_wrong_labels_fit():
    task = Task(TaskKind.CLASSES, (0,), "logits", Chosen.INFERRED, labels=Labels(lambda number: {0}, ""))
    metric = OneClass(task, are_logits=True, names=(), factor=1.0)
    for number in range(125):
        scores = [np.eye(1000)[number]]
        metric.add(Answer("", [], scores, scores, truth={number + (number > 0)}))
    assert metric.measures()[0].is_chance
