"""Tells which of a model's weights are untrained, and conditions them so that every layer matters to the output."""

import math
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from ..core.case import Case, SourceKind
from ..core.errors import UsageError, describe
from ..core.recording import ModuleCall, record_modules
from .flat import to_numpy
from .loading import load_model
from .state import Snapshot

# Gives an untrained model weights under which every layer matters to the output.
#
# With default initialisation many models return 1e-10 or exactly 0 whatever the input, and any file passes.

_OTHER_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.modules.instancenorm._InstanceNorm)
_LINEAR = (nn.modules.conv._ConvNd, nn.Linear)
_FEW = 8  # values per channel, below which a channel's own statistics mean little
_ROUNDING = 1e-5  # of an output's size. One that varies less is constant, and rescaling would blow it up
T = TypeVar("T")


def _is_frozen_norm(module: nn.Module) -> bool:
    """torchvision is slow to import, and a model that has its frozen batch norm has imported it."""
    operators = sys.modules.get("torchvision.ops")
    return operators is not None and isinstance(module, operators.FrozenBatchNorm2d)


def _is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm) or _is_frozen_norm(module)


def has_batch_norm(model: nn.Module) -> bool:
    return any(map(_is_batch_norm, model.modules()))


@torch.no_grad()
def condition(
    model: nn.Module, forward: Callable[[], T], only: Sequence[nn.Module] | None = None, centre: bool = False
) -> T:
    """Change the weights of all modules, or of `only` those, in place and deterministically.

    Norms and constant parameters get random values. One call then scales each convolution and linear layer to an output
    deviation of 1, and gives each batch norm the statistics of its input.

    `forward` runs the model on inputs that no verdict uses. Whatever state that leaves behind is undone. With `centre`,
    each layer's bias also takes away its channels' means.
    """
    generator = torch.Generator().manual_seed(0)
    modules = list(model.modules() if only is None else only)
    for module in modules:
        _randomise(module, generator)
    linear = [module for module in modules if isinstance(module, _LINEAR) and isinstance(module.weight, nn.Parameter)]
    norms = [module for module in modules if _is_batch_norm(module) and module.running_mean is not None]
    rescaled: set[int] = set()  # weights. A shared layer is set on its first call only

    def before(call: ModuleCall) -> None:
        if _is_batch_norm(call.module) and not call.number:
            _take_statistics(call.module, call.args)

    def after(call: ModuleCall, output: Any) -> Any:
        if not isinstance(call.module, _LINEAR) or id(call.module.weight) in rescaled:
            return None
        rescaled.add(id(call.module.weight))
        return _rescale(call.module, output, centre)

    state = Snapshot(model, spare=_set_during_the_call(modules))
    try:
        with record_modules((("", module) for module in (*linear, *norms)), before, after):
            return forward()
    finally:
        state.restore()


def _set_during_the_call(modules: Sequence[Any]) -> list[Any]:
    weights = [(module.weight, module.bias) for module in modules if isinstance(module, _LINEAR)]
    statistics = [(module.running_mean, module.running_var) for module in modules if _is_batch_norm(module)]
    return [tensor for pair in (*weights, *statistics) for tensor in pair]


def _randomise(module: Any, generator: torch.Generator) -> None:
    parameters = dict(module.named_parameters(recurse=False))
    is_norm = _is_batch_norm(module) or isinstance(module, _OTHER_NORMS)
    if _is_frozen_norm(module):
        parameters = {"weight": module.weight, "bias": module.bias}
    for name, tensor in parameters.items():
        if not tensor.is_floating_point() or not tensor.numel():
            continue
        if is_norm and name == "weight":
            tensor.uniform_(0.5, 1.0, generator=generator)
        elif is_norm and name == "bias":
            tensor.normal_(0.5 if _is_batch_norm(module) else 0.0, 0.2, generator=generator)
        elif isinstance(module, _LINEAR) and name == "weight":
            if is_constant(tensor):
                tensor.normal_(generator=generator)
            # Attention uses some layers' weights without calling the layer, so no hook will rescale those.
            tensor.div_(tensor.norm() / math.sqrt(len(tensor)))
        elif is_constant(tensor):
            if "bias" in name or (tensor.flatten()[0] == 0 and not any(word in name for word in ("gamma", "scale"))):
                tensor.normal_(0.0, 0.1, generator=generator)
            else:
                tensor.uniform_(0.2, 0.5, generator=generator)


def is_constant(tensor: torch.Tensor) -> bool:
    if not tensor.numel() or tensor.is_complex():
        return False
    return bool(tensor.flatten()[0] == tensor.flatten()[-1] and tensor.min() == tensor.max())


def _rescale(module: Any, output: Any, centre: bool) -> Any:
    if not isinstance(output, torch.Tensor) or output.numel() < 2:
        return None
    size = float(output.norm()) / math.sqrt(output.numel())
    if centre and module.bias is not None:
        channels = output.movedim(-1 - len(getattr(module, "kernel_size", ())), -1)
        if channels.numel() >= 2 * len(module.bias):
            mean = channels.reshape(-1, len(module.bias)).mean(0)
            module.bias.sub_(mean)
            channels.sub_(mean)
    deviation = float((output - output.mean()).norm()) / math.sqrt(output.numel() - 1)  # torch.std is far slower
    if not _ROUNDING * size < deviation < math.inf:
        return None
    module.weight.div_(deviation)
    if module.bias is not None:
        module.bias.div_(deviation)
    return output / deviation


def _take_statistics(module: Any, inputs: tuple[torch.Tensor, ...]) -> None:
    if not inputs or not inputs[0].numel():
        return
    values = inputs[0].float()
    axes = [0, *range(2, values.ndim)]
    if values.numel() < _FEW * values.shape[1]:
        variance = values.square().mean()
        mean = torch.zeros(())
    else:
        mean = values.mean(axes, keepdim=True)
        variance = (values - mean).square_().sum(axes) / (values.numel() // values.shape[1] - 1)
        mean = mean.flatten()
    module.running_mean.copy_(mean)
    # The added half keeps a nearly constant channel from amplifying rounding noise.
    module.running_var.copy_(variance + 0.5 * variance.mean() + 1e-12)


# Decides which of a model's weights are untrained.

_BY_CHANCE = 15  # the largest of n uniform values falls short of their bound by under so many nths


@dataclass(frozen=True)
class SecondBuild:
    """How a model differs from another build of it with another seed."""

    random: tuple[str, ...] = ()  # the tensors of its state dict that differ
    shared: bool = False  # the two hold the very same parameters, so changing these would change the user's own


def build_again(case: Case, model: nn.Module) -> SecondBuild:
    if case.model.source.kind is SourceKind.LIVE:
        return SecondBuild()
    with torch.random.fork_rng(devices=[]):
        second = load_model(case, seed=1).module
    second_state = second.state_dict()
    random = [
        name
        for name, tensor in model.state_dict().items()
        if isinstance(tensor, torch.Tensor) and not _same(tensor, second_state.get(name))
    ]
    return SecondBuild(tuple(random), bool({*map(id, model.parameters())} & {*map(id, second.parameters())}))


def try_building_again(case: Case, model: nn.Module) -> SecondBuild:
    """A model that can be built only once, as one that registers an operator, keeps its weights."""
    try:
        return build_again(case, model)
    except (Exception, SystemExit) as error:
        print(f"a second build failed, so the weights count as fixed: {describe(error)}")
        return SecondBuild(shared=True)


def _same(tensor: torch.Tensor, second: torch.Tensor | None) -> bool:
    if second is None or nn.parameter.is_lazy(second) or second.shape != tensor.shape:
        return False
    dense = [x if x.layout is torch.strided else x.to_dense() for x in (tensor, second)]
    return np.array_equal(to_numpy(dense[0]), to_numpy(dense[1]), equal_nan=True)


def require_fixed_weights(case: Case, model: nn.Module) -> None:
    """An existing file can only match weights that do not change from one build to the next."""
    random = build_again(case, model).random
    if random:
        raise UsageError(
            f"building {case.model.name} twice gives different weights ({random[0]}), so no file can match it. "
            "Give the weights that the file was converted from with --checkpoint."
        )


@dataclass(frozen=True)
class Untrained:
    whole: bool = False
    modules: Sequence[nn.Module] = ()  # the untrained ones, where they lie beside a trained part


def find_untrained(model: nn.Module, random: Collection[str]) -> Untrained:
    """Return the modules whose parameters are all random or constant.

    Beside a trained part, only layers with random parameters count: a constant there may have been learned.
    """
    random = set(random)

    def is_fixed(name: str, parameter: torch.Tensor) -> bool:
        return name not in random and not is_constant(parameter)

    parameters = dict(model.named_parameters())
    if random & parameters.keys() and not any(is_fixed(*item) for item in parameters.items()):
        return Untrained(whole=True)
    chosen = []
    for prefix, module in model.named_modules():
        direct = dict(module.named_parameters(prefix, recurse=False))
        if random & direct.keys() and not any(is_fixed(*item) for item in direct.items()):
            chosen.append(module)
    return Untrained(modules=chosen)


def has_default_layers(model: nn.Module) -> bool:
    """Whether some parameter is all one value, as a new norm layer's are. Leaving such a layer out changes nothing."""
    return any(parameter.numel() > 1 and is_constant(parameter) for parameter in model.parameters())


def is_as_initialised(model: nn.Module) -> bool:
    """Whether each linear, convolutional and recurrent layer has PyTorch's default weights, and there is such a layer.

    Those are uniform, and fill a range that the layer's size sets. Any training takes some layer out of it.
    """
    bounded: list[tuple[torch.Tensor, int]] = []
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            bounded += [(weights, module.hidden_size) for weights in module.parameters()]
        elif isinstance(module, nn.Linear | nn.modules.conv._ConvNd) and module.weight.numel():
            bounded.append((module.weight, module.weight[0].numel()))
    return bool(bounded) and all(
        1 - _BY_CHANCE / weights.numel() <= float(weights.detach().abs().max()) * math.sqrt(size) <= 1 + 1e-6
        for weights, size in bounded
    )
