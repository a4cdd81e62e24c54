"""The conventional check with litert-torch: one model after another as initialised, on ones, each freed in turn.

    .venv/bin/python scripts/benchmarks/conventional.py MODEL...

Its last line is JSON: the seconds that it spent on checking files, rather than on making them.
"""

from __future__ import annotations

import argparse
import gc
import importlib
import json
import time
from pathlib import Path

import litert_torch
import numpy as np
import torch
import torchvision
from benchmarking import jobs_for

from converter_tests.core.case import ModelRef
from converter_tests.core.files import natural_key


@torch.no_grad()
def check(reference: ModelRef) -> float:
    """The seconds that it took after the file was written."""
    name, home = reference.attribute, reference.location
    model = (getattr(importlib.import_module(home), name)() if home else torchvision.models.get_model(name)).eval()
    if hasattr(model, "example_inputs"):
        example = model.example_inputs()
        inputs = tuple(example.values()) if isinstance(example, dict) else example
    else:
        shapes = getattr(model, "custom_input_shape", (1, 3, 224, 224))
        inputs = tuple(map(torch.ones, shapes if isinstance(shapes[0], tuple) else [shapes]))
    images = [index for index, tensor in enumerate(inputs) if tensor.ndim == 4]
    channels_last = tuple(t.permute(0, 2, 3, 1).contiguous() if t.ndim == 4 else t for t in inputs)
    wrapped = litert_torch.to_channel_last_io(model, args=images) if images else model
    litert_torch.convert(wrapped.eval(), channels_last).export("model.tflite")
    started = time.perf_counter()
    import tensorflow as tf

    wanted = torch.utils._pytree.tree_leaves(model(*inputs))
    run = tf.lite.Interpreter("model.tflite").get_signature_runner()
    types = {key: detail["dtype"] for key, detail in run.get_input_details().items()}
    got = run(**{f"args_{i}": t.numpy().astype(types[f"args_{i}"]) for i, t in enumerate(channels_last)})
    pairs = zip(sorted(got, key=natural_key), wanted, strict=True)
    print(name, all(np.allclose(got[key], tensor, rtol=1e-2, atol=1e-5) for key, tensor in pairs))
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    checking = 0.0
    for job in jobs_for(parser.parse_args().models, ["litert"], Path("out")):
        checking += check(job.case.model)
        gc.collect()
    print(json.dumps({"checking": checking}))


if __name__ == "__main__":
    main()
