"""TorchScript in a form that a converter takes. The file is still compared with the original."""

from dataclasses import replace

import torch
from torch import nn

from ..sources.programs import allow_eval
from ..targets.flow import Takes
from ..targets.interface import Model
from .flat import Flat


def in_form(model: Model, takes: Takes) -> Model:
    scripts = [module for module in model.module.modules() if isinstance(module, torch.jit.ScriptModule)]
    # torch.export sees through a script that was compiled in this process, but refuses the weights of a loaded one.
    loaded = any(not isinstance(weight, nn.Parameter) for script in scripts for weight in script.parameters())
    if not scripts or takes is Takes.ANY or (takes is Takes.EXPORTABLE and not loaded):
        return model
    with torch.no_grad():
        traced = torch.jit.trace(model.module, model.example, check_trace=False)  # it keeps the script's branches
    if takes is Takes.TRACEABLE:
        return replace(model, module=traced)
    from torch._export.converter import TS2EPConverter

    module = TS2EPConverter(traced, model.example).convert().module(check_guards=False)
    allow_eval(module)
    return replace(model, module=Flat(module.eval(), (model.example, {})))
