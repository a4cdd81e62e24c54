"""The commands that run cases."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import typer

from ..config.options import existing_path
from ..config.settings import Settings
from ..core.case import Existing, ModelRef
from ..core.errors import UsageError, some
from ..core.files import shown
from ..core.job import Job
from ..core.result import Result
from ..core.store import Report
from ..core.syntax import parse_options, split
from .app import BUDGET, MODEL, QUANTIZING, RUNNING, TOLERANCE, command

MODEL_HELP = "resnet18, timm/NAME, custom/NAME (globs allowed), file.py[:Name] or package.module:Name."
Models = Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...", help=MODEL_HELP, show_default=False)]
OneModel = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]
_SELECTING = ("target", "force", "keep", "shard", "blacklist")


def _status(results: Sequence[Result]) -> int:
    return 2 if any(result.wrong_call for result in results) else int(any(result.failed for result in results))


def _execute(settings: Settings, jobs: Sequence[Job]) -> Report:
    from ..reports.progress import header
    from ..reports.summary import print_summary
    from ..reports.terminal import progress
    from ..run.session import Session

    session = Session(settings)
    jobs = session.share(jobs)
    try:
        with session, progress(len(jobs), settings.ci) as display:
            print(header([job.case for job in jobs], settings.out, settings.ci), file=sys.stderr)
            for result in session.run(jobs, display.running):
                display.finished(result)
    except KeyboardInterrupt:
        print(f"stopped; {len(session.results)} finished results are kept in {shown(settings.out)}", file=sys.stderr)
        raise typer.Exit(130) from None
    print_summary(session.report, settings.ci)
    print(f"report: {shown(settings.out / 'report.html')}")
    return session.report


@command(
    "run",
    *_SELECTING,
    *RUNNING,
    *MODEL,
    *TOLERANCE,
    *BUDGET,
    *QUANTIZING,
    "save_data",
    "audit_blacklist",
    "ray",
    "ship",
)
def run(settings: Settings, models: Models = None) -> int:
    """Convert models, run them, and compare with PyTorch. By default, every torchvision and custom model."""
    from ..config.blacklist import load_blacklist
    from ..run.catalogue import Catalogue
    from ..run.selection import resolve_targets, select

    specs, entries = (
        resolve_targets(settings.target, must_be_installed=not settings.ray),
        load_blacklist(settings.blacklist),
    )
    catalogue = Catalogue(settings.out, settings.timeout)
    spare_named = bool(models) and not settings.audit_blacklist
    jobs = select(settings, catalogue, models or settings.models, specs, entries, spare_named)
    if not settings.audit_blacklist:
        return _status(_execute(settings, jobs).results)

    from ..run.audit import audit, unmatched

    hidden = [replace(job, skip="", resumable=False) for job in jobs if job.skip]
    results = _execute(settings, hidden).results if hidden else ()
    findings = [*unmatched(entries, catalogue, [job.case.model for job in jobs]), *audit(entries, hidden, results)]
    print("\n".join([f"\nblacklist audit: {len(results)} cases run, {len(findings)} findings", *findings]))
    return 2 if _status(results) == 2 else int(bool(findings))


def _one_model(settings: Settings, text: str) -> ModelRef:
    from ..run.catalogue import Catalogue

    models = Catalogue(settings.out, settings.timeout).resolve(text)
    if len(models) > 1:
        raise UsageError(f"{text} names {len(models)} models; choose one: {some(model.name for model in models)}")
    return models[0]


@command("verify", "timeout", "out", *MODEL, *TOLERANCE, *BUDGET)
def verify(
    settings: Settings,
    model: OneModel,
    file: Annotated[str, typer.Argument(metavar="FILE", help="The converted file, such as model.tflite.")],
    layout: Annotated[str, typer.Option(metavar="IN[,OUT]", help="nchw or nhwc, where shapes leave it open.")] = "",
    input_order: Annotated[str, typer.Option(metavar="A,B", help="The file's inputs, in the model's order.")] = "",
    output_order: Annotated[str, typer.Option(metavar="A,B", help="The file's outputs, in the model's order.")] = "",
    signature: Annotated[str, typer.Option(metavar="NAME", help="For a file with several signatures.")] = "",
    runtime_options: Annotated[str, typer.Option(metavar="A=B,...", help="Such as kernels=reference.")] = "",
) -> int:
    """Compare an already converted file with its PyTorch model."""
    from ..run.selection import make_job
    from ..targets import spec_for_file

    path, layouts = existing_path(file), tuple(split(layout.lower(), ","))
    if len(layouts) > 2 or set(layouts) - {"nchw", "nhwc"}:
        raise UsageError(f"--layout: expected nchw, nhwc, or one for inputs and one for outputs, not {layout!r}")
    spec = spec_for_file(path, parse_options(runtime_options))
    existing = Existing(path, layouts, tuple(split(input_order, ",")), tuple(split(output_order, ",")), signature)
    settings = replace(settings, save_data=False, shard=None, ray="")
    job = make_job(settings, _one_model(settings, model), spec)
    job = replace(job, case=replace(job.case, existing=existing), resumable=False)
    return _status(_execute(settings, [job]).results)


@command("explain", "target", "budget", "repeats", *RUNNING, *MODEL, *TOLERANCE, *BUDGET, *QUANTIZING)
def explain(settings: Settings, model: OneModel) -> int:
    """Find the layer that fails, and write a reproducer."""
    from ..explain.search import explain_case
    from ..reports.messages import failure_text
    from ..run.selection import make_job, resolve_targets
    from ..run.session import Session

    specs, reference = resolve_targets(settings.target), _one_model(settings, model)
    settings = replace(settings, save_data=False)
    with Session(settings) as session:
        for spec in specs:
            job = make_job(settings, reference, spec)
            result = session.add(explain_case(job, settings, lambda line: print(line, file=sys.stderr, flush=True)))
            print(f"\n{failure_text(result)}")
    print(f"\nreport: {shown(settings.out / 'report.html')}")
    return _status(session.report.results)


@command("onnx-data", *_SELECTING, *RUNNING, *TOLERANCE)
def onnx_data(
    settings: Settings,
    folders: Annotated[list[str], typer.Argument(metavar="DIR...", help="Folders, folders of them, or archives.")],
) -> int:
    """Run ONNX test_data_set_* folders. The targets are onnx (the default), tvm and tensorrt."""
    from .. import targets
    from ..config.blacklist import find, load_blacklist
    from ..run.selection import make_job, resolve_targets
    from ..sources.onnx_data.finding import find_models

    specs = resolve_targets(["onnx"] if settings.target == (targets.DEFAULT,) else settings.target)
    for spec in specs:
        if not targets.starts_as_onnx(spec):
            raise UsageError(f"onnx-data runs on onnx, tvm or tensorrt, not on {spec.label}")
        if exporting := dict(spec.options).keys() & targets.flow_of(spec).converters[0].options.keys():
            raise UsageError(f"onnx-data exports nothing, so the option {min(exporting)} does not apply")
    entries, models = load_blacklist(settings.blacklist), find_models([existing_path(folder) for folder in folders])
    settings = replace(settings, save_data=False)
    jobs = [make_job(settings, model, spec, find(entries, model, spec)) for model in models for spec in specs]
    return _status(_execute(settings, jobs).results)
