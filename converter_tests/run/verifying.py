"""What the command line and the Python API share of `verify`."""

from dataclasses import replace

from ..config.settings import Settings
from ..core.artifact import NCHW, NHWC
from ..core.case import Existing, ModelRef, TargetSpec
from ..core.errors import UsageError
from ..core.job import Job
from ..core.options import existing_path
from ..core.syntax import parse_options, split
from ..targets import runs_tflite, spec_for_file
from .selection import make_job

_LAYOUTS = {"nchw": NCHW, "ncw": NCHW, "ncdhw": NCHW, "nhwc": NHWC, "nwc": NHWC, "ndhwc": NHWC}


def describe_file(
    file: str, layout: str, input_order: str, output_order: str, signature: str, runtime_options: str
) -> tuple[Existing, TargetSpec]:
    """From the flags' texts."""
    path = existing_path(file)
    items = [item.rpartition("=") for item in split(layout, ",")]
    usual = tuple(word.lower() for name, _, word in items if not name)
    own = tuple((name.strip(), _LAYOUTS.get(word.strip().lower(), "")) for name, _, word in items if name)
    if len(usual) > 2 or set(usual) - {NCHW, NHWC} or not all(word for _, word in own):
        raise UsageError(
            "--layout: expected nchw, nhwc, or one for inputs and one for outputs, and NAME=nchw or NAME=nhwc for "
            f"single tensors, not {layout!r}"
        )
    typed = {"layout": layout, "input-order": input_order, "output-order": output_order, "signature": signature}
    flags = tuple(f"--{name}={text}" for name, text in {**typed, "runtime-options": runtime_options}.items() if text)
    orders = [tuple(split(order, ",")) for order in (input_order, output_order)]
    existing = Existing(path, usual, orders[0], orders[1], signature, own, flags)
    return existing, spec_for_file(path, parse_options(runtime_options))


def verifying_job(settings: Settings, model: ModelRef, existing: Existing, spec: TargetSpec) -> Job:
    # In setup.cfg it is a standing setting, which is meant for the files that it can apply to.
    saves_data = settings.save_data and (runs_tflite(spec) or "save_data" in settings.overrides)
    job = make_job(replace(settings, save_data=saves_data), model, spec)
    return replace(job, case=replace(job.case, existing=existing), resumable=False)
