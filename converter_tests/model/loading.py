"""Builds the module that a case names, with the weights that it asks for. Conditioning comes later."""

import importlib
from dataclasses import replace

from torch import nn

from .. import sources
from ..core.case import Case
from ..core.errors import CaseError, UsageError
from ..core.model_settings import Weights
from ..sources.built import Built, ModelLoader, seed_everything
from ..sources.programs import allow_eval, training_findings
from .checkpoint import load_checkpoint


def source_module(case: Case) -> ModelLoader:
    return importlib.import_module(f"{sources.__name__}.{case.model.source.module}")


def load_model(case: Case, seed: int = 0) -> Built:
    """A fresh module on the CPU, in eval mode. The same seed gives the same weights."""
    model = case.model
    trained = case.weights is Weights.PRETRAINED
    if model.problem:
        raise CaseError(model.problem)
    if trained and not model.source.has_trained_weights:
        raise UsageError(f"{model.name} has no published weights; give its own with --checkpoint")
    source = source_module(case)
    seed_everything(seed)
    built = source.load(model, seed, trained)
    module = built.module
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    module = getattr(module, "_orig_mod", module)
    findings = list(built.findings)
    if case.recipe.checkpoint:
        findings += load_checkpoint(module, case.recipe.checkpoint, case.recipe.checkpoint_key)
    allow_eval(module)
    module.cpu().eval()
    return replace(built, module=module, findings=(*findings, *training_findings(module)))
