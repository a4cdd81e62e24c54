"""Models and inputs as people have them."""

import itertools
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import NET, QUICK, write
from PIL import Image
from safetensors.torch import save_file

from converter_tests import sources
from converter_tests.case.building import build
from converter_tests.case.converted import Converted
from converter_tests.case.origin import toolchain_for
from converter_tests.compare.tolerance import Rerun
from converter_tests.core.case import Case, Job, ModelRef, TargetSpec
from converter_tests.core.errors import UsageError
from converter_tests.core.model_settings import Recipe
from converter_tests.inputs import generate
from converter_tests.inputs.input_files import Reader
from converter_tests.model.checkpoint import load_checkpoint
from converter_tests.model.fingerprint import fingerprint
from converter_tests.model.rounding.reruns import reruns
from converter_tests.run.catalogue import Catalogue
from converter_tests.run.settings import Settings
from converter_tests.sources.built import Hints

pytest_plugins = ["running"]
pytestmark = pytest.mark.usefixtures("in_process")


def subject(name):
    source, _, attribute = name.rpartition("/")
    model = ModelRef(name, {s.name: s for s in sources.CATALOGUES}[source or "torchvision"], attribute)
    case = Case(model, TargetSpec("onnx"))
    return build(case, Converted(Job(case, Path()), toolchain_for(case)))


@pytest.mark.parametrize("name", ["mobilenet_v3_small", "efficientnet_b0", "vit_b_32"])
def test_conditioning_brings_dead_models_to_life(name):
    (first,), (second,) = (sample.expected for sample in subject(name).samples[:2])
    assert 0.5 < first.std() < 2
    assert (first - second).std() > 0.09


@pytest.mark.parametrize("name", ["timm/starnet_s1", "timm/levit_128s"])
def test_no_ordinary_input_is_one_on_which_pytorch_itself_is_unreliable(name):
    """One multiplies features, and the other magnifies what its batch norms have not seen."""
    built = subject(name)
    for sample in built.ordinary:
        (output,) = sample.expected
        assert output.std() < 4
        answers = (one for one in reruns(built.model.get(), sample, (), [output]) if isinstance(one, Rerun))
        for again in itertools.islice(answers, 2):
            assert np.abs(again.outputs[0] - output).max() < 5e-5 * output.std()


def test_building_is_deterministic():
    assert fingerprint(subject("squeezenet1_1")) == fingerprint(subject("squeezenet1_1"))


def test_a_varied_input_keeps_integers_marks_and_range():
    floats, integers = torch.tensor([0.2, 0.9, 0.5, -torch.inf]), torch.tensor([3, 1])
    varied, same = generate.vary((floats, integers), seed=1)
    assert torch.equal(same, integers)
    assert varied[3] == -torch.inf
    assert all(0.2 <= value <= 0.9 and value != old for value, old in zip(varied[:3], floats, strict=False))


def test_the_catalogue():
    catalogue = Catalogue(Settings())
    names = [model.attribute for model in catalogue.models_of(sources.TORCHVISION)]
    assert len(names) >= 121
    assert {"resnet18", "quantized_resnet18", "raft_small"} <= set(names)
    assert len(catalogue.models_of(sources.CUSTOM)) >= 40
    assert [model.name for model in catalogue.select(["ResNet18", "torchvision/resnet1?"])] == ["torchvision/resnet18"]
    assert len(catalogue.resolve("timm/*")) > 1300
    assert len(catalogue.resolve("timm/families")) >= 40


def test_a_family_that_this_timm_lacks_is_a_failure_and_not_left_out(monkeypatch):
    from converter_tests.sources import timm

    monkeypatch.setitem(timm.FAMILIES, "not_yet", 1)
    (lacking,) = (model for model in timm.list_models("").selections["families"] if model.problem)
    assert (lacking.attribute, "does not have this model" in lacking.problem) == ("not_yet", True)


def test_every_form_of_model(cli):
    write("nets/parts.py", NET)
    write(
        "nets/a.py",
        "from parts import Net\nclass Own(Net): pass\ndef make(width): return Net(width)\nready = Net().train()",
    )
    write("pkg/__init__.py")
    write("pkg/base.py", NET)
    write("pkg/b.py", "from .base import Net\nclass Relative(Net): pass")
    forms = ["nets/a.py:make(width=2)", "nets/a.py:ready", "pkg/b.py:Relative", "pkg.b:Relative", "custom/CubeConv"]
    run = cli("run", "nets/a.py", *forms, "--target", QUICK)
    assert run.status == 0
    assert {result["model"] for result in run.results} == {"nets/a.py:Own", *forms}


def test_a_models_package_is_discovered_and_a_failed_import_is_one_failure(cli, in_workers):
    write("models/__init__.py")
    write("models/deep/mine.py", NET, "class NeedsWidth(Net):\n    def __init__(self, width): ...")
    write("models/broken.py", "import no_such_package")
    listed = cli("list", "custom/*").text
    assert "custom/Net\n" in listed
    assert "NeedsWidth" not in listed
    run = cli("run", "custom/Net", "custom/models.broken", "--target", QUICK)
    assert [result["status"] for result in run.results] == ["pass", "error"]
    assert "No module named 'no_such_package' (at " in run.text


def test_keyword_integer_and_boolean_inputs_and_dataclass_outputs(cli):
    write(
        "a.py",
        """
        import dataclasses
        @dataclasses.dataclass
        class Out:
            total: torch.Tensor
            parts: dict
            nothing: None = None
        class Net(nn.Module):
            def forward(self, x, *, ids, keep):
                return Out(x * ids, {"kept": x * keep})
        """,
    )
    shapes = [f"--input-shape={shape}" for shape in ("(2, 5)", "ids=2x5:int64", "keep=2,5:bool")]
    run = cli("run", "a.py", *shapes, "--target", "litert")
    assert (run.status, [output["name"] for output in run.result["outputs"]]) == (0, ["total", "parts.kept"])
    np.savez("one.npz", x=np.random.rand(2, 5), ids=np.ones((2, 5), int), keep=np.ones((2, 5), bool))
    assert cli("run", "a.py", "--input", "one.npz", "--target", QUICK).status == 0


def test_a_random_model_is_not_blamed_on_the_converter(cli):
    write("a.py", NET, "class Noisy(Net):\n    def forward(self, x): return F.dropout(x)")
    run = cli("run", "a.py:Noisy", "--target", QUICK)
    assert (run.status, run.result["stage"]) == (1, "build")
    assert "random" in run.text


def network():
    return torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        save_file,
        lambda state, path: torch.save({"epoch": 3, "state_dict": {f"module.{k}": v for k, v in state.items()}}, path),
        lambda state, path: torch.save({"model": {f"_orig_mod.module.{k}": v for k, v in state.items()}}, path),
    ],
)
def test_checkpoints(save):
    trained, fresh = network(), network()
    save(trained.state_dict(), "weights")
    load_checkpoint(fresh, Path("weights"))
    assert torch.equal(fresh[0].weight, trained[0].weight)


def test_a_checkpoint_that_does_not_fit_lists_its_keys():
    torch.save({"0.weight": torch.zeros(1), "extra": torch.zeros(1)}, "weights")
    with pytest.raises(UsageError, match=r"missing keys: 0.bias.*unexpected keys: extra.*wrong shapes: 0.weight"):
        load_checkpoint(network(), Path("weights"))


class Trap:
    def __reduce__(self):
        return Path("unpickled").touch, ()


def test_no_data_file_is_ever_unpickled():
    torch.save({"state_dict": Trap()}, "weights")
    np.save("a.npy", np.array([Trap()]))
    np.savez("a.npz", x=np.array([Trap()]))
    Path("b.npy").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(UsageError, match="could run code"):
        load_checkpoint(network(), Path("weights"))
    for name in ("a.npy", "a.npz", "b.npy"):
        with pytest.raises(UsageError, match=name):
            Reader(Recipe(), Hints(), ["x"], []).listed([Path(name)], "--input")[0].load()
    assert not Path("unpickled").exists()


def test_images_are_read_in_natural_order_with_the_given_size_mean_and_deviation():
    Path("d").mkdir()
    Image.new("RGBA", (9, 9), (255, 0, 51, 255)).save("d/10.PNG")
    Image.fromarray(np.full((5, 5), 51 * 257, np.uint16)).save("d/9.png")
    Path("d/._9.png").write_text("what macOS leaves behind")
    reader = Reader(Recipe(image_size=(4, 6), mean=(0.2,), std=(0.5,)), Hints(), ["x"], [])
    (grey, colour) = (one.load()[0][0] for one in reader.listed([Path("d")], "--input"))
    assert colour.shape == (1, 3, 4, 6)
    assert colour[0, :, 0, 0].tolist() == pytest.approx([1.6, -0.4, 0], abs=1e-6)
    assert grey.abs().max() < 1e-6


def test_trained_weights_recognise_photographs_and_errors_are_limited(cli, photos):
    Path("images").mkdir()
    shutil.copy(photos / "chelsea.png", "images/Egyptian_cat.png")
    shutil.copy(photos / "coffee.png", "images/espresso_1.png")
    shutil.copy(photos / "rocket.jpg", "images/goldfish.jpg")
    command = ("run", "timm/resnet18.a1_in1k", "--target", QUICK, "--input", "images", "--labels", "filename")
    run = cli(*command)
    assert run.status == 0
    assert "top-1 on 3 inputs: PyTorch 2, converted 2; they agree on 3" in run.text
    assert cli(*command, "--max-errors", "0").result["status"] == "mismatch"


def test_a_failed_download_is_reported_as_that(cli, monkeypatch):
    damaged = Path("torch/hub/checkpoints/squeezenet1_1-b8a52dc0.pth")
    damaged.parent.mkdir(parents=True)
    damaged.write_text("half a download")
    monkeypatch.setenv("TORCH_HOME", str(Path("torch").absolute()))
    run = cli("run", "squeezenet1_1", "--weights", "pretrained", "--target", QUICK)
    assert (run.status, run.result["stage"]) == (1, "build")
    assert "could not be downloaded" in run.text


def test_a_choice_among_a_checkpoints_weights_is_noted():
    torch.save({"model": network().state_dict(), "ema": network().state_dict()}, "weights")
    (choice,) = load_checkpoint(network(), Path("weights"))
    assert (choice.code, {choice.subject, *choice.data["others"]}) == ("checkpoint-choice", {"model", "ema"})
