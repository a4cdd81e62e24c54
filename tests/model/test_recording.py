"""The recorder that everything uses to watch PyTorch."""

import contextlib

import torch
from torch import nn

from converter_tests.core.recording import Marks, intercept, record, record_modules, submodules


def test_an_operator_comes_with_its_name_its_arguments_and_its_result():
    x, seen = torch.ones(2), []
    with record(lambda operation, result: seen.append((operation, result))):
        x.add_(2)
    ((operation, result),) = seen
    assert (operation.name, operation.is_in_place, result is x) == ("add", True, True)
    assert (operation.arguments["other"], operation.arguments["alpha"]) == (2, 1)


def test_functions_are_seen_as_python_calls_them():
    x, names = torch.ones(2), []
    with record(lambda operation, result: names.append(operation.name), functions=True):
        nn.functional.layer_norm(x, (2,)).tolist()
    assert names == ["layer_norm", "tolist"]


def test_a_handler_passes_its_arguments_on_and_its_own_arithmetic_stays_unseen():
    x, seen = torch.tensor([-1.0, 2.0]), []

    def negate_and_double(operation):
        return 2 * operation.run([-operation.args[0]])

    def note(operation):
        seen.append((operation.name, operation.args[0].tolist()))
        return operation.run()

    with intercept(negate_and_double, note):
        y = x.relu()
    assert (y.tolist(), seen) == ([2, 0], [("relu", [1, -2])])


class Forgiving(nn.Module):
    def __init__(self):
        super().__init__()
        self.failing, self.block = nn.Linear(5, 5), nn.Sequential(nn.ReLU())

    def forward(self, x):
        with contextlib.suppress(RuntimeError):
            self.failing(x)
        return self.block(self.block(x))


def test_module_calls_have_a_number_and_a_caller_also_after_one_has_raised():
    model, calls = Forgiving(), []

    def after(call, output):
        calls.append((call.name, call.number, call.caller and call.caller.name))
        return output + 1 if call.name == "block.0" else None

    with record_modules(submodules(model), after=after) as running:
        assert model(torch.zeros(1)).item() == 2
    assert calls == [("block.0", 0, "block"), ("block", 0, None), ("block.0", 1, "block"), ("block", 1, None)]
    assert (running, model(torch.zeros(1)).item()) == ([], 0)


def test_marks_follow_results_views_writes_in_place_and_plain_numbers():
    marks, x, y, target = Marks(), torch.ones(2), torch.ones(2), torch.zeros(4)
    marks.put(x, ["x"])
    marks.put(y, ["y"])
    with record(marks.propagate):
        target[:2] = x.sin()
        y.sum().item()
        assert (marks.of(target), marks.of(x + y), marks.of(torch.ones(2))) == ({"x"}, {"x", "y"}, set())
    assert marks.in_python == {"y"}
