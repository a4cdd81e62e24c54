"""Which layers the comparison can see: how large a fault in each must be before an output leaves its tolerance.

With a random `v`, take the gradient `g` of `sum(v * output / tolerance) / sqrt(output.numel())` at a layer's output
`a`. A relative fault of about `1 / norm(g * a)` there is the smallest that shows. One backward pass gives that for
every layer. Where no gradient flows, as behind an argmax, the layer is perturbed instead.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils import _pytree as pytree

from ..compare.strict import agree
from ..compare.tolerance import Rule, tolerance, usual
from ..core.recording import Marks, ModuleCall, dense_tensors, record, record_modules
from ..core.result import Visibility
from ..core.sample import Sample, by_output, ordinary
from .flat import Flat, Tensors, tensors_in

_FAINT = 0.05  # a layer in which only a larger fault than this shows is worth conditioning
_LONGER = 20  # times the usual number of calls, after which a perturbed model counts as changed
_PERTURBATIONS = 24  # forward passes for the layers without a gradient
_INPUTS = 3


@dataclass(frozen=True)
class MeasuredVisibility:
    visibility: Visibility
    faint: bool  # some layer is hidden, or nearly


def measure(flat: Flat, samples: Sequence[Sample], rules: Sequence[Rule]) -> MeasuredVisibility:
    """`rules` has one rule for each output. Only the ordinary samples count."""
    count = len(ordinary(samples))
    usually = [usual(values[:count], values[count:]) for values in by_output(samples)]
    # The last comes first: it is generated, where the first may be a placeholder, and it has the most state behind it.
    chosen = list(dict.fromkeys((count - 1, 0, count // 2)))[:_INPUTS]
    calls = [sample.inputs for sample in samples]
    shown: dict[str, float] = {}  # by how many tolerances a fault as large as the layer's output moves the outputs
    for place in chosen:
        allowed = [
            tolerance(output, rule, statistics).allowed if statistics and output.size else None
            for output, rule, statistics in zip(samples[place].expected, rules, usually, strict=True)
        ]
        for name, value in _by_gradient(flat, calls[place], calls[:place], allowed).items():
            shown[name] = max(value, shown.get(name, 0.0))
        if not any(0 < value < 1 for value in shown.values()):
            break
    without_gradient = [name for name, value in shown.items() if not value]
    seen, unmeasured = _by_perturbing(flat, samples, chosen, without_gradient, rules[0])
    hidden = tuple(name for name, value in shown.items() if value < 1 and name not in (*seen, *unmeasured))
    unmeasured += [name for name in _inside_programs(flat) if name not in shown]
    layers = len(shown.keys() | unmeasured)
    unused = _unused(flat, calls[:count], [name for name in hidden if name in without_gradient])
    visibility = Visibility(layers, layers - len(hidden) - len(unmeasured), hidden, tuple(unmeasured), unused)
    return MeasuredVisibility(visibility, bool(hidden) or any(0 < value < 1 / _FAINT for value in shown.values()))


def _unused(flat: Flat, calls: Sequence[Tensors], names: Sequence[str]) -> tuple[str, ...]:
    """Return those of the layers that no compared output depends on, such as a head that `--outputs` leaves out."""
    if not names:
        return ()
    marks = Marks[str]()

    def mark(name: str, tensor: torch.Tensor) -> torch.Tensor:
        marks.put(tensor, marks.of(tensor) | {name})
        return tensor

    reached: set[str] = set()
    with flat.called(), torch.no_grad(), _changing_layers(flat, mark), record(marks.propagate):
        for call in calls if flat.state else calls[:1]:
            reached |= marks.of(flat(*(tensor.clone() for tensor in call))) | marks.in_python
    return tuple(name for name in names if name not in reached)


def _layers(flat: Flat) -> Iterator[tuple[str, nn.Module]]:
    """Modules with parameters of their own, or with no children."""
    for name, module in flat.model.named_modules():
        childless = next(module.children(), None) is None or parametrize.is_parametrized(module)
        if "parametrizations" not in name.split(".") and (childless or any(True for _ in module.parameters(False))):
            yield name, module


def _inside_programs(flat: Flat) -> list[str]:
    """The layers of scripted and exported modules, whose calls no hook may see."""
    programs = (
        module for module in flat.modules() if isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule)
    )
    inside = {module for program in programs for module in program.modules()}
    return [name or "the model" for name, module in _layers(flat) if module in inside and name != "_guards_fn"]


def _changing_layers(
    flat: Flat, change: Callable[[str, torch.Tensor], torch.Tensor]
) -> contextlib.AbstractContextManager[Any]:
    """Pass each float tensor that a layer computes through `change`. What it merely hands on is not its own."""
    versions: dict[int, int] = {}

    def before(call: ModuleCall) -> None:
        versions.update({id(tensor): _version(tensor) for tensor in tensors_in(call.args)})

    def after(call: ModuleCall, output: Any) -> Any:
        given = dense_tensors(tensors_in(call.args))
        untouched = {_memory(tensor) for tensor in given if versions.get(id(tensor)) == _version(tensor)}

        def changed(tensor: torch.Tensor) -> torch.Tensor:
            is_computed = tensor.layout is torch.strided and tensor.numel() and _memory(tensor) not in untouched
            return change(call.name or "the model", tensor) if is_computed and tensor.is_floating_point() else tensor

        return pytree.tree_map_only(torch.Tensor, changed, output)

    return record_modules(_layers(flat), before, after)


def _version(tensor: torch.Tensor) -> int:
    """It counts the writes in place. A model that runs in inference mode keeps no such count."""
    return 0 if tensor.is_inference() else tensor._version


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


@contextlib.contextmanager
def _without_weight_gradients(flat: Flat) -> Iterator[None]:
    """The weights' own gradients would double the time and the memory."""
    trainable = [parameter for parameter in flat.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


def _by_gradient(
    flat: Flat, sample: Tensors, after: Sequence[Tensors], allowed: Sequence[np.ndarray | None]
) -> dict[str, float]:
    """For each layer that is called, `norm(g * a)`. It is 0 where no gradient arrives."""
    squares: dict[str, float] = {}
    root = torch.ones((), requires_grad=True)

    def watch(name: str, tensor: torch.Tensor) -> torch.Tensor:
        squares.setdefault(name, 0.0)
        if not tensor.requires_grad or tensor._is_view():  # a later write to a view would lose its hook
            tensor = tensor * root
        if tensor.requires_grad:
            kept = [tensor.detach().to(torch.bfloat16, copy=True)]  # two digits are plenty, at half the memory

            def arrive(gradient: torch.Tensor) -> None:
                if gradient is not None:
                    squares[name] += float((gradient * kept.pop()).float().nan_to_num_(0, 0, 0).norm()) ** 2

            tensor.register_hook(arrive)
        return tensor

    def backward() -> None:
        with _changing_layers(flat, watch):
            outputs = flat(*(tensor.clone() for tensor in sample))
        generator = torch.Generator().manual_seed(0)
        total = root * 0
        for output, limit in zip(outputs, allowed, strict=True):
            if limit is not None and output.requires_grad:
                weight = torch.randn(output.shape, generator=generator) / torch.from_numpy(limit).clamp(min=1e-30)
                # Half precision would overflow on the way back, so the gradient is scaled down here and up below.
                total = total + (output * (weight * shrink)).real.nan_to_num(0, 0, 0).sum() / math.sqrt(output.numel())
        total.backward()

    shrink = 1e-4 if any(parameter.dtype is torch.float16 for parameter in flat.parameters()) else 1.0
    # Copying whatever the model overwrites is slow, so that is the second try.
    for context in (contextlib.nullcontext, torch.autograd.graph.allow_mutation_on_saved_tensors):
        try:
            with flat.called(after), _without_weight_gradients(flat), torch.enable_grad(), context():
                backward()
            return {name: math.sqrt(value) / shrink for name, value in squares.items()}
        except Exception as error:
            print(f"no gradient for the layers' visibility: {error}")
            squares.clear()

    def note(name: str, tensor: torch.Tensor) -> torch.Tensor:
        squares.setdefault(name, 0.0)
        return tensor

    with _changing_layers(flat, note):
        flat.evaluate(sample, after)
    return squares


def _count_calls(flat: Flat, samples: Sequence[Sample], chosen: Sequence[int]) -> int:
    """Return how many torch functions the model calls on those samples together."""
    counter = itertools.count()
    for place in chosen:
        earlier = [sample.inputs for sample in samples[:place]]
        flat.evaluate(samples[place].inputs, earlier, lambda: record(lambda *_: next(counter), functions=True))
    return next(counter)


def _at_most(calls: int) -> contextlib.AbstractContextManager[Any]:
    """A loop in the model, such as its own NMS, may never end on values that it was not made for."""
    counter = itertools.count()

    def count(*_: object) -> None:
        if next(counter) > calls:
            raise TimeoutError("the model does not end")

    return record(count, functions=True)


def _by_perturbing(
    flat: Flat, samples: Sequence[Sample], chosen: Sequence[int], names: Sequence[str], rule: Rule
) -> tuple[list[str], list[str]]:
    """Of the named layers, those in which a gross fault shows, and those that there was no time for."""

    most_calls = _LONGER * _count_calls(flat, samples, chosen) if names else 0

    def shows(group: Collection[str]) -> bool:
        generator = torch.Generator().manual_seed(0)

        def perturb(name: str, tensor: torch.Tensor) -> torch.Tensor:
            if name not in group:
                return tensor
            # The sign flips too, since a lone value would otherwise often keep its side of a threshold.
            return tensor * (torch.randn(tensor.shape, generator=generator) - 0.5).to(tensor.dtype)

        for place in chosen:
            earlier = [sample.inputs for sample in samples[:place]]
            try:
                with _changing_layers(flat, perturb):
                    outputs = flat.evaluate(samples[place].inputs, earlier, lambda: _at_most(most_calls))
            except Exception:
                return True
            if not agree(flat.output_names, samples[place].expected, outputs, rule):
                return True
        return False

    if not names or not shows(set(names)):
        return [], []
    tried = names[:_PERTURBATIONS]
    return [name for name in tried if len(names) == 1 or shows({name})], list(names[len(tried) :])
