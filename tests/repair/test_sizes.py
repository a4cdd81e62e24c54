"""Results whose size depends on the data get a fixed size and a count."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ai_edge_litert.interpreter import Interpreter
from conftest import QUICK, finding, write
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torchvision.ops import batched_nms, nms

from converter_tests.core.artifact import Artifact, Port
from converter_tests.core.errors import CaseError
from converter_tests.model.flat import Flat
from converter_tests.repair.sizes import with_fixed_sizes
from converter_tests.targets.interface import Model, OpenFile
from converter_tests.targets.wiring import TooManyRows, connect


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def model_of(function, *example, **more):
    flat = Flat(function if isinstance(function, nn.Module) else Calls(function), (example, {}))
    outputs = flat.evaluate(example)
    inputs = tuple(Port(name, tuple(x.shape)) for name, x in zip(flat.input_names, example, strict=True))
    ports = tuple(Port(name, x.shape) for name, x in zip(flat.output_names, outputs, strict=True))
    return Model(flat, example, inputs, ports, **more)


def runner_of(model):
    """Return a function that calls the model with fixed sizes, and reads its outputs as those of a file are read."""

    def run(arrays):
        with torch.no_grad():
            outputs = [output.numpy() for output in model.module(*map(torch.from_numpy, arrays.values()))]
        assert [output.shape for output in outputs] == [port.shape for port in model.outputs]
        return dict(enumerate(outputs))

    runner = connect(OpenFile((), (), run), Artifact(None, model.inputs, model.outputs))
    return lambda *inputs: runner.run([tensor.numpy() for tensor in inputs])


def assert_equal_on(calls, function, size=None):
    model = model_of(function, *calls[0])
    fixed, rewrites = with_fixed_sizes(model, size)
    assert rewrites
    run = runner_of(fixed)
    for inputs in calls:
        for expected, actual in zip(model.module.evaluate(inputs), run(*inputs), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, strict=True)
    return fixed


def tables(rows=12, fields=6, lowest=0.0):
    """Return tables of which a threshold of 0.5 keeps from no row to all."""
    generator = torch.Generator().manual_seed(0)
    ranges = [(0, 1)] * 6 + [(0.5, 1), (0, 0.6), (0.4, 1)] + [(0, 0.5)] * (not lowest)
    made = [low + (high - low) * torch.rand(rows, fields, generator=generator) for low, high in ranges]
    for table in made:
        table[3] = table[3].clamp(min=lowest + torch.arange(fields) / 100) if lowest else table[3]
    return [(table,) for table in made]


def boxes_of(x):
    return torch.cat([x[:, :2], x[:, :2] + x[:, 2:4]], 1)


def written(x, index, values):
    x = x.clone()
    x[index] = values
    return x


def selections(x):
    keep = x[:, 0] > 0.5
    y = x[keep]
    rows, fields = (y > 0.7).nonzero().T
    return (
        *(y, x[x > 0.5], x.t()[:, keep], x.masked_select(x > 0.7), y[y > 0.6], y.t()[y.t() > 0.6], x[keep, 1]),
        *(torch.where(keep)[0], torch.nonzero(x > 0.8), torch.argwhere(y[:, 1] > 0.5), *torch.where(y > 0.5)),
        *(y[rows, fields], y[rows], y[rows - len(y)], y[torch.arange(len(y)), y.argmax(1)], y[:, [4, 1]]),
        *(y[:3], y[2:], y[1:-1], y[-2:], y[::2], y[: len(y) // 2], x[: keep.sum()], y.flip(0)),
        *(y.gather(1, y.argmin(1, keepdim=True)), y.index_select(0, rows)),
    )


def orders(x):
    y = x[x[:, 0] > 0.5]
    both = torch.cat([y, x[:2] * 3, x[x[:, 1] > 0.6] + 3])
    best = both[:, 2].topk(min(5, len(both)))
    order = y[:, 3].argsort()
    return (
        *(both, *best, both[best.indices], *y.sort(0, descending=True), *y.sort(1), *both[:, 1].topk(2, largest=False)),
        *(order, y[order][:4], y[order] + y, y.gather(0, y.argsort(0)), *x[:, 0].topk(len(y))),
        *(torch.cat([y, both]) - torch.cat([both, y]), *torch.cat([y, both]).split([len(y), len(both)])),
    )


def shapes_and_writes(x):
    keep = x[:, 0] > 0.5
    y = x[keep]
    head = torch.zeros(12, 6)
    head[: len(y)] = y
    order = y[:, 1].argsort()
    return (
        *(y.reshape(-1, 2), y.flatten(), y.t().flatten(), y.view(-1, 2).view(-1, 6), y[None], y.repeat(1, 2)),
        *(torch.full((len(y), 2), 3), y.new_ones(len(y)), x[:1].expand(len(y), -1), torch.stack([y, -y], 2)),
        *(written(x, keep, y * 2), written(x, keep, y[order]), written(y, y > 0.7, 0), written(y, order, y), head),
        *(written(x, torch.where(keep)[0], -y), written(y, (slice(None), [0, 2]), y[:, 3:5]), F.linear(y, x)),
        *(y.sum(0), y.sum(), y.prod(0), (y > 0.9).any(0), (y > 0.1).all(), y.cumsum(0), y.softmax(1), y * len(y)),
    )


def of_some_rows(x):
    y = x[x[:, 0] > 0.5]
    return y.mean(0), y.max(), *y.min(0), y[:, 1].argmax(), y.softmax(0), y[0], y[-1], y.logsumexp(0), y / y.numel()


def detections(x):
    """As the YOLO family does it, with a branch for each way of having no box."""
    result = torch.zeros((0, 6))
    x = x[x[:, 4] > 0.5]
    if not x.shape[0]:
        return result
    x[:, 5:] *= x[:, 4:5]
    score, label = x[:, 5:].max(1, keepdim=True)
    x = torch.cat([boxes_of(x), score, label.float()], 1)[score.view(-1) > 0.35]
    if len(x) == 0:
        return result
    kept = nms(x[:, :4] + 10 * x[:, 5:], x[:, 4], 0.2)
    if kept.shape[0] > 7:
        kept = kept[:7]
    return x[kept]


def with_a_fallback(x):
    keep = x[:, 0] > 0.5
    return (x[keep], x.sum(0)) if keep.any() else (x[:2] - 1, x.amax(0))


def sampled_at_keypoints(x):
    points = x[x[:, 4] > 0.5][:, :2].sin()
    return F.grid_sample(x[None, None], points[None, :, None], align_corners=False)[0, 0, :, 0]


@pytest.mark.parametrize("function", [selections, orders, shapes_and_writes, with_a_fallback, sampled_at_keypoints])
def test_padded_operators_equal_pytorchs(function):
    assert_equal_on(tables(), function)


def test_reductions_ignore_the_other_rows_even_if_they_are_not_finite():
    calls = [(torch.where(x[:, :1] > 0.5, x, -torch.inf),) for (x,) in tables(lowest=0.6)]
    assert_equal_on(calls, of_some_rows)


def test_every_branch_on_a_size_is_kept():
    fixed = assert_equal_on(tables(40, 8), detections)
    assert [port.is_count for port in fixed.outputs] == [False, True]


def test_a_path_that_returns_nothing_has_no_rows():
    def rows_or_none(x):
        x = x[x[:, 0] > 0.5]
        return x if len(x) else None

    some, *_, none = tables()
    (rows,) = runner_of(with_fixed_sizes(model_of(rows_or_none, *some))[0])(*none)
    assert rows.shape == (0, 6)


def test_suppression_equals_torchvisions_across_blocks():
    def suppressed(x):
        x = x[x[:, 4] > 0.5]
        boxes = boxes_of(x * torch.tensor([4, 4, 1, 1, 1, 1]))
        boxes[:, 2] -= 0.1  # some have no area
        by_class = batched_nms(boxes + 1, x[:, 4], (x[:, 5] * 3).long(), 0.3)
        return nms(boxes, x[:, 4], 0.3), by_class[:150]

    assert_equal_on(tables(700), suppressed)


def chain(length):
    """Return boxes of which each overlaps only its neighbours, with falling scores."""
    left = torch.arange(length, dtype=torch.float32)
    return torch.stack([left, left * 0, left * 0 + 2, left * 0 + 1, 1 - left / 1000], 1)


@pytest.mark.parametrize(
    ("function", "data", "size"),
    [
        (lambda x: x[x[:, 4] > 0.5], chain(20), 8),
        (lambda x: nms(boxes_of(x), x[:, 4], 0.3)[:6], chain(20), 8),
        (lambda x: nms(boxes_of(x), x[:, 4], 0.3).sum(), chain(20), 8),
        (lambda x: nms(boxes_of(x), x[:, 4], 0.3), chain(50), None),
        (lambda x: torch.arange(x[:, 3].long().sum()), chain(20), 8),
    ],
    ids=["an output", "candidates", "inside", "a long chain", "no bound"],
)
def test_no_row_is_dropped_silently_and_the_size_that_is_named_suffices(function, data, size):
    with pytest.raises(TooManyRows) as raised:
        runner_of(with_fixed_sizes(model_of(function, data), size)[0])(data)
    assert_equal_on([(data,)], function, raised.value.needed)


def test_without_a_size_there_is_room_for_the_inputs_that_are_known():
    def best(x):
        return nms(boxes_of(x), x[:, 4], 0.3)[:2]

    crowd = chain(1100)
    crowd[:-1, 0] = 0  # only the last box lies apart
    model = model_of(best, chain(1100))
    assert runner_of(with_fixed_sizes(model, None, [(crowd,)])[0])(crowd)[0].tolist() == [0, 1099]


class Recurrent(nn.Module):
    def __init__(self, rnn, total_length, is_sorted):
        super().__init__()
        self.rnn, self.total_length, self.is_sorted = rnn, total_length, is_sorted

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=self.is_sorted)
        first, state = self.rnn(packed._replace(data=packed.data.tanh()))
        second, state = self.rnn(packed, state) if self.rnn.num_layers == 1 else (first, state)
        return pad_packed_sequence(second, True, -1.0, self.total_length), state, first.data.sum(0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Recurrent(nn.LSTM(2, 3, bidirectional=True, proj_size=2), None, False),
        lambda: Recurrent(nn.GRU(2, 3, num_layers=2), 4, False),
        lambda: Recurrent(nn.RNN(2, 3, nonlinearity="relu", bias=False), 3, True),
    ],
)
def test_packed_sequences_take_any_lengths(make):
    torch.manual_seed(0)
    module = make().eval()
    lengths = [[3, 2, 1], [2, 2, 1], [1, 1, 1], *([] if module.is_sorted else [[1, 3, 2], [2, 1, 2]])]
    assert_equal_on([(torch.randn(3, 3, 2), torch.tensor(one)) for one in lengths], module)


@pytest.mark.parametrize(
    "function",
    [lambda x: x[x[:, 0].argsort()], lambda x: x[torch.arange(12) > 3], lambda x: F.one_hot(x.argmax(1), 6)],
)
def test_a_model_with_fixed_sizes_is_left_alone(function):
    model = model_of(function, *tables()[0])
    assert with_fixed_sizes(model, None) == (model, [])


def in_a_loop(x):
    x = x[x[:, 0] > 0.5]
    while len(x) > 1:
        x = x[x[:, 1] > x[:, 1].min()]
    return x


@pytest.mark.parametrize(
    ("function", "more"),
    [
        (lambda x: x[x[:, 0] > 0.5].roll(1, 0), {}),
        (lambda x: x[x[:, 0] > 0.5].std(0), {}),
        (lambda x: F.max_pool1d(x[x[:, 0] > 0.1].t(), 3, 1, 1), {}),
        (lambda x: x[x[:, 0] > 0.5].t() @ x[x[:, 0] > 0.5], {}),
        (lambda x: x[x[:, 0] > 0.5][:, x[0] > 0.5], {}),
        (lambda x: x.round().unique(), {}),
        (in_a_loop, {}),
        (lambda x: torch.stack([row * 2 for row in x[x[:, 0] > 0.1]]), {}),
        (lambda x: x[x[:, 0] > 0.5], {"dynamic_axes": {0: {0: "rows"}}}),
    ],
)
def test_what_padding_would_change_is_refused(function, more):
    with pytest.raises(CaseError, match=r"test_sizes\.py:\d+"):
        with_fixed_sizes(model_of(function, *tables()[0], **more), None)


DETECTOR = """
from torchvision.ops import batched_nms

class Net(nn.Module):
    custom_input_shape = (1, 3, 8, 8)

    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(3, 7, 2, 2)

    def forward(self, image):
        rows = self.head(image).flatten(2)[0].t().sigmoid()
        rows = rows[rows[:, 4] > 0.5]
        if len(rows) == 0:
            return {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.int64)}
        boxes, labels = torch.cat([rows[:, :2], rows[:, :2] + rows[:, 2:4]], 1), rows[:, 5:].argmax(1)
        kept = batched_nms(boxes, rows[:, 4], labels, 0.5)
        return {"boxes": boxes[kept], "labels": labels[kept]}
"""


def test_a_detector_converts_and_an_app_can_check_it_with_the_saved_data(cli):
    write("net.py", DETECTOR)
    run = cli("run", "net.py", "--target", "litert:rewrite=true", "--save-data")
    assert (run.status, finding(run.result, "padded-outputs")["subject"]) == (0, "output_2")
    assert [one["operator"] for one in run.result["rewrites"]][:2] == ["index", "nms"]
    outputs = [(one["shape"], one["count"], one["is_count"]) for one in run.result["file_outputs"]]
    assert outputs == [([16, 4], "output_2", False), ([16], "output_2", False), ([1], "", True)]

    file = Path(run.result["artifact"])
    description = json.loads((file.parent / "test_data/description.json").read_text())
    signature = Interpreter(str(file)).get_signature_runner()
    assert len(description["outputs"]) == 3
    for sample in description["samples"]:

        def saved(one, folder=file.parent / "test_data" / sample["folder"]):
            return np.fromfile(folder / one["file"], one["dtype"]).reshape(one["shape"])

        results = signature(**{one["name"]: saved(one) for one in description["inputs"]})
        for one in description["outputs"]:
            np.testing.assert_allclose(results[one["name"]], saved(one), one["rtol"], one["atol"])


def test_an_input_past_the_users_size_fails_and_the_size_that_is_named_passes(cli):
    write("net.py", DETECTOR)
    assert cli("run", "net.py", "--target", f"{QUICK},max_rows=2").status == 2
    run = cli("run", "net.py", "--target", f"{QUICK},rewrite=true,max_rows=2")
    assert run.status == 1
    needed = finding(run.result, "too-many-rows")["needed"]
    run = cli("run", "net.py", "--target", f"{QUICK},rewrite=true,max_rows={needed}", "--save-data")
    assert (run.status, run.result["file_outputs"][0]["shape"]) == (0, [needed, 4])
    assert cli("onnx-data", str(Path(run.result["artifact"]).parent), "--out", "again").status == 0


def test_a_limit_inside_adds_a_count_though_no_output_is_padded(cli):
    write("net.py", DETECTOR, "class Total(Net):\n    def forward(self, x): return super().forward(x)['boxes'].sum(0)")
    run = cli("run", "net.py:Total", "--target", f"{QUICK},rewrite=true,max_rows=16")
    assert (run.status, "added-count" in run.codes) == (0, True)
