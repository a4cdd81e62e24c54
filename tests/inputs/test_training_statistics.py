"""Pictures that were not prepared as in training are noticed, and the preparation that fits is named."""

import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import QUICK, finding, write
from PIL import Image
from torch import nn

from converter_tests.core.model_settings import Channels, Criteria, Recipe
from converter_tests.core.sample import Sample, SampleKind
from converter_tests.inputs.feed import make_feed
from converter_tests.inputs.images import Preparation
from converter_tests.inputs.samples import read_calibration
from converter_tests.inputs.training_statistics import compare_with_training
from converter_tests.sources.built import Hints

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")

IMAGENET = Preparation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
BGR = Preparation(channels=Channels.BGR)
OTHERS = [IMAGENET, BGR, Preparation((0.5,), (0.5,)), Preparation((0.0,), (0.003922,), Channels.BGR)]
SHAPE = (1, 3, 16, 16)


def pictures(count, folder=None, seed=0, light=1.0):
    """They are reddish, so that the order of colours shows."""
    colours = np.random.default_rng(seed).uniform((110, 50, 0), (250, 190, 140), (count, 16, 16, 3))
    pixels = (light * colours).astype(np.uint8)
    for number, one in enumerate(pixels if folder else ()):
        Path(folder).mkdir(exist_ok=True)
        Image.fromarray(one).save(f"{folder}/{number}.png")
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


def trained(preparation, momentum=None, steps=1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16, momentum=momentum), nn.ReLU(), nn.Conv2d(16, 4, 1))
    for _ in range(steps):
        model(preparation.apply(pictures(64, seed=9)))
    model.custom_input_shape = SHAPE
    return model.eval()


def compared(model, used=None, calibration=(), limit=None):
    recipe = Recipe(input=(Path("val"),), **(vars(used) if used else {}))
    feed = make_feed(model, Hints((SHAPE,)), recipe)
    first = Sample("first", SampleKind.GIVEN, "", feed.given[0])
    samples = [one.load() for one in read_calibration(feed, calibration, first)[0]] if calibration else []
    return list(compare_with_training(feed, samples, Criteria(max_input_shift=limit)))


@pytest.mark.parametrize("wanted", OTHERS)
def test_the_preparation_that_fits_is_named(wanted):
    pictures(20, "val")
    (found,) = compared(trained(wanted))
    assert (found.code, found.data["flags"]) == ("unlike-training", wanted.flags)
    assert compared(trained(wanted), wanted) == []
    assert compared(trained(wanted), limit=1.01 * found.data["shift"]) == []


@pytest.mark.parametrize(("count", "light"), [(1, 1.0), (1, 0.7), (20, 0.8)])
def test_few_or_darker_pictures_are_no_fault(count, light):
    pictures(count, "val", light=light)
    assert compared(trained(IMAGENET), IMAGENET) == []


def test_an_order_of_colours_that_fits_better_is_named_though_the_shift_is_allowed():
    Path("val").mkdir()
    pale = 0.11 * pictures(64) + 0.89 * pictures(64, seed=1)[:, 1:2]
    for number, one in enumerate(pale[:20]):
        Image.fromarray((255 * one).byte().permute(1, 2, 0).numpy()).save(f"val/{number}.png")
    model = trained(BGR, steps=0).train()
    model(BGR.apply(pale))
    (found,) = compared(model.eval())
    assert (found.code, found.data["channels"]) == ("other-colour-order", "bgr")


def test_an_unusual_preparation_is_noticed_and_not_guessed():
    pictures(20, "val")
    (found,) = compared(trained(Preparation((0.3,), (45.0,))))
    assert (found.code, found.data["flags"]) == ("unlike-training", "")


def test_a_model_of_grey_images_gets_one_mean():
    pictures(20, "val")
    grey = (pictures(64, seed=9) * torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)).sum(1, keepdim=True)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8, momentum=None))
    model(2 * grey - 1)
    model.custom_input_shape = (1, 1, 16, 16)
    assert [one.data["flags"] for one in compared(model.eval())] == [Preparation((0.5,), (0.5,)).flags]


def test_calibration_arrays_are_judged_by_themselves():
    pictures(8, "val")
    for name, preparation in {"right": IMAGENET, "wrong": Preparation(std=(1 / 255,))}.items():
        np.save(f"{name}.npy", preparation.apply(pictures(1, seed=1)))
    assert compared(trained(IMAGENET), IMAGENET, [Path("right.npy")]) == []
    assert [one.subject for one in compared(trained(IMAGENET), IMAGENET, [Path("wrong.npy")])] == ["--calibration"]


@pytest.mark.parametrize("steps", [0, 5])
def test_statistics_that_training_has_not_settled_say_nothing(steps):
    pictures(20, "val")
    assert compared(trained(Preparation(), momentum=0.1, steps=steps)) == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("save", [torch.jit.trace, lambda *given: torch.export.export(*given).module()])
def test_a_saved_program_shows_its_statistics_too(save):
    pictures(20, "val")
    program = save(trained(IMAGENET), (torch.zeros(SHAPE),))
    assert [one.data["flags"] for one in compared(program)] == [IMAGENET.flags]


def test_a_calibrated_file_passes_only_with_the_preparation_that_fits(cli):
    pictures(20, "val"), pictures(20, "train", seed=1)
    torch.save(trained(BGR).state_dict(), "best.pt")
    write(
        "net.py",
        "def net(): return nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 4, 1))",
    )
    given = "--input", "val", "--image-size", "16x16", "--no-probes", "--min-snr", "20"
    own = *given, "--checkpoint", "best.pt"
    run = "run", "net.py:net", "--calibration", "train", "--target", f"{QUICK},precision=int8", "--keep"
    wrong = cli(*run, *own).result
    assert (wrong["status"], finding(wrong, "images-prepared")["subject"]) == ("blind", "--input and --calibration")
    right = cli(*run, *own, *shlex.split(finding(wrong, "wrongly-prepared")["flags"])).result
    assert right["status"] == "pass"
    assert "wrongly-prepared" in cli("verify", "net.py:net", wrong["artifact"], *own).codes
    assert "unlike-training" not in cli(*run, *given, "--weights", "conditioned").codes
