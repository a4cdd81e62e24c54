"""Gives an untrained model weights under which every layer matters to the output.

With default initialisation many models return 1e-10 or exactly 0 whatever the input, and any file passes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from ..core.recording import ModuleCall, record_modules
from .state import Snapshot

_BATCH_NORMS = (nn.modules.batchnorm._BatchNorm, FrozenBatchNorm2d)
_NORMS = (*_BATCH_NORMS, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.modules.instancenorm._InstanceNorm)
_LINEAR = (nn.modules.conv._ConvNd, nn.Linear)
_FEW = 8  # values per channel, below which a channel's own statistics mean little
_ROUNDING = 1e-5  # of an output's size. One that varies less is constant, and rescaling would blow it up
T = TypeVar("T")


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, _BATCH_NORMS) for module in model.modules())


@torch.no_grad()
def condition(
    model: nn.Module, forward: Callable[[], T], only: Sequence[nn.Module] | None = None, centre: bool = False
) -> T:
    """Change the weights of all modules, or of `only` those, in place and deterministically.

    `forward` runs the model on inputs that no verdict uses. Whatever state that leaves behind is undone. With `centre`,
    each layer's bias also takes away its channels' means.
    """
    generator = torch.Generator().manual_seed(0)
    modules = list(model.modules() if only is None else only)
    for module in modules:
        _randomise(module, generator)
    linear = [module for module in modules if isinstance(module, _LINEAR) and isinstance(module.weight, nn.Parameter)]
    norms = [module for module in modules if isinstance(module, _BATCH_NORMS) and module.running_mean is not None]
    rescaled: set[int] = set()  # weights. A shared layer is set on its first call only

    def before(call: ModuleCall) -> None:
        if isinstance(call.module, _BATCH_NORMS) and not call.number:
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


def _set_during_the_call(modules: Sequence[Any]) -> list[torch.Tensor]:
    names = [(_LINEAR, "weight"), (_LINEAR, "bias"), (_BATCH_NORMS, "running_mean"), (_BATCH_NORMS, "running_var")]
    return [getattr(module, name) for module in modules for kind, name in names if isinstance(module, kind)]


def _randomise(module: nn.Module, generator: torch.Generator) -> None:
    parameters = dict(module.named_parameters(recurse=False))
    if isinstance(module, FrozenBatchNorm2d):
        parameters = {"weight": module.weight, "bias": module.bias}
    for name, tensor in parameters.items():
        if not tensor.is_floating_point() or not tensor.numel():
            continue
        if isinstance(module, _NORMS) and name == "weight":
            tensor.uniform_(0.5, 1.0, generator=generator)
        elif isinstance(module, _NORMS) and name == "bias":
            tensor.normal_(0.5 if isinstance(module, _BATCH_NORMS) else 0.0, 0.2, generator=generator)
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
