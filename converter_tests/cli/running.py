"""The commands that run cases."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from ..core.case import Job, ModelRef
from ..core.errors import UsageError, some
from ..core.files import shown
from ..core.options import existing_path
from ..core.result import Result
from ..core.store import Report
from ..run import server
from ..run.settings import Settings
from .app import command

if TYPE_CHECKING:
    from ..run.catalogue import Catalogue
    from ..run.session import Session

MODEL_HELP = (
    "resnet18, timm/NAME, custom/NAME, ops/NAME (globs allowed), hf/ORG/NAME, random/0..199, file.py[:Name], "
    "package.module:Name, or a .pt2 or TorchScript file."
)
Models = Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...", help=MODEL_HELP, show_default=False)]
OneModel = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)]

Layout = Annotated[str, typer.Option(metavar="IN[,OUT]", help="nchw, nhwc or NAME=nhwc, where shapes leave it open.")]
InputOrder = Annotated[str, typer.Option(metavar="A,B", help="The file's inputs, in the model's order.")]
OutputOrder = Annotated[str, typer.Option(metavar="A,B", help="The file's outputs, in the model's order.")]
Signature = Annotated[str, typer.Option(metavar="NAME", help="For a file with several signatures.")]
RuntimeOptions = Annotated[str, typer.Option(metavar="A=B,...", help="For the file's runtime, such as kernels=gpu.")]


def exit_status(results: Sequence[Result]) -> int:
    return 2 if any(result.wrong_call for result in results) else int(any(result.failed for result in results))


@contextlib.contextmanager
def open_session(settings: Settings, adding: bool = False) -> Iterator["Session"]:
    server.shared().start_importing("torch")

    from ..reports.progress import say
    from ..run.session import Session

    session = Session(settings, adding)
    try:
        with session:
            yield session
    except KeyboardInterrupt:
        say(f"stopped; {len(session.ledger.report.results)} finished results are kept in {shown(settings.out)}")
        raise typer.Exit(130) from None


def warn_of_idle_settings(settings: Settings, jobs: Sequence[Job]) -> None:
    from ..reports.progress import say
    from ..run.settings import idle_settings

    for line in idle_settings(settings, [job.case for job in jobs]):
        say(f"warning: {line}")


def _execute(session: "Session", jobs: Sequence[Job]) -> Sequence[Result]:
    from ..reports.progress import header, say
    from ..reports.summary import print_summary
    from ..reports.terminal import progress

    settings = session.settings
    warn_of_idle_settings(settings, jobs)
    jobs = session.share(jobs)
    with progress(len(jobs), settings.ci) as display:
        say(header([job.case for job in jobs], settings.out, settings.ci))
        for result in session.run(jobs, display.running):
            display.finished(result)
    report = session.ledger.report
    print_summary(report, settings.ci)
    print(f"report: {shown(settings.out / 'report.html')}")
    if report.checked_nothing:
        print(report.missing[0].message)
    return report.with_missing().results


@command("run", replaces_results=True)
def run(settings: Settings, models: Models = None) -> int:
    """Convert models, run them, and compare with PyTorch. By default, every torchvision and custom model."""
    from ..run.audit import audit, hidden_jobs, unmatched
    from ..run.blacklist import load_blacklist
    from ..run.catalogue import Catalogue
    from ..run.selection import is_one_skipped_model, resolve_targets, select

    catalogue = Catalogue(settings)
    with open_session(settings) as session:
        specs = resolve_targets(settings.target, must_be_installed=not settings.ray)
        entries = load_blacklist(settings.blacklist)
        texts = models or settings.models
        jobs = select(settings, catalogue, texts, specs, entries)
        # A list in setup.cfg is a standing selection, from which the blacklist is meant to take some away.
        if (models or is_one_skipped_model(jobs)) and not settings.audit_blacklist:
            jobs = select(settings, catalogue, texts, specs, entries, spare_named=True)
        if not settings.audit_blacklist:
            return exit_status(_execute(session, jobs))
        hidden = hidden_jobs(entries, jobs)
        results = _execute(session, hidden) if hidden else ()
        if not hidden:
            session.ledger.undo()  # an audit that runs no case has no results to put in the last run's place
    findings = [*unmatched(entries, catalogue, [job.case.model for job in jobs]), *audit(entries, hidden, results)]
    counts = f"{len(results)} case{'s' * (len(results) != 1)} run, {len(findings)} finding{'s' * (len(findings) != 1)}"
    print("\n".join([f"\nblacklist audit: {counts}", *findings]))
    return 2 if exit_status(results) == 2 else int(bool(findings))


def one_model(settings: Settings, text: str) -> ModelRef:
    from ..run.catalogue import Catalogue
    from ..run.selection import select_models

    models = select_models(settings, Catalogue(settings), [text])
    if len(models) > 1:
        raise UsageError(f"{text} names {len(models)} models; choose one: {some(model.name for model in models)}")
    return models[0]


@command("verify", replaces_results=True)
def verify(
    settings: Settings,
    model: OneModel,
    file: Annotated[str, typer.Argument(metavar="FILE", help="The converted file, such as model.tflite.")],
    layout: Layout = "",
    input_order: InputOrder = "",
    output_order: OutputOrder = "",
    signature: Signature = "",
    runtime_options: RuntimeOptions = "",
) -> int:
    """Compare an already converted file with its PyTorch model."""
    from ..run.selection import describe_file, verifying_job

    settings = replace(settings, shard=None, ray="")
    with open_session(settings) as session:
        existing, spec = describe_file(file, layout, input_order, output_order, signature, runtime_options)
        return exit_status(_execute(session, [verifying_job(settings, one_model(settings, model), existing, spec)]))


@command("explain")
def explain(
    settings: Settings,
    models: Annotated[list[str], typer.Argument(metavar="MODEL... | MODEL FILE", help=MODEL_HELP)],
    layout: Layout = "",
    input_order: InputOrder = "",
    output_order: OutputOrder = "",
    signature: Signature = "",
    runtime_options: RuntimeOptions = "",
) -> int:
    """Find the layer that fails.

    With models alone, it converts their parts and writes a reproducer, and for several it ends with their distinct
    faults. With a model and a .tflite or .onnx FILE, it takes the arguments of `verify`, and compares each layer.
    """
    from ..targets import is_converted_file

    settings = replace(settings, save_data=False, ray="")
    told = layout, input_order, output_order, signature, runtime_options
    if len(models) == 2 and is_converted_file(models[1]):
        return _explain_file(settings, models[0], models[1], told)
    if any(told) or any(map(is_converted_file, models)):
        raise UsageError("to explain a converted file, name one model and then the file: explain MODEL FILE")
    return _explain_models(settings, models)


def _explain_file(settings: Settings, model: str, file: str, told: Sequence[str]) -> int:
    from ..reports.messages import failure_text
    from ..reports.progress import ProgressLines, say
    from ..run.selection import describe_file, verifying_job
    from ..targets import flow_of

    with open_session(replace(settings, shard=None)) as session:
        existing, spec = describe_file(file, *told)
        if not flow_of(spec).runtime.shows_layers:
            raise UsageError(f"the runtime of {file} does not show its layers; `explain` takes .tflite and .onnx files")
        job = verifying_job(settings, one_model(settings, model), replace(existing, by_layer=True), spec)
        warn_of_idle_settings(settings, [job])
        say(f"verifying {file}, and comparing its layers with those of {job.case.model.name}")
        results = list(session.run([job], ProgressLines(1).running))
    print(f"\n{failure_text(results[0])}\n\nreport: {shown(settings.out / 'report.html')}")
    return exit_status(results)


def _explain_models(settings: Settings, models: list[str]) -> int:
    from ..explain.search import explain_all
    from ..reports.messages import failure_text
    from ..reports.progress import say
    from ..run.catalogue import Catalogue
    from ..run.selection import make_job, resolve_targets, select_models

    specs = resolve_targets(settings.target)
    results = []
    with open_session(settings, adding=True) as session:
        catalogue = Catalogue(settings)
        first, *others = select_models(settings, catalogue, models)
        jobs = [make_job(settings, first, spec) for spec in specs]
        if others or jobs[0].case.procedure.has_samples:
            results = _explain_selection(session, catalogue, models)
        else:
            warn_of_idle_settings(settings, jobs)
            for result in explain_all(jobs, settings, session.ledger, say):
                results.append(result)
                print(f"\n{failure_text(result)}")
    print(f"\nreport: {shown(settings.out / 'report.html')}")
    return exit_status(results)


def _explain_selection(session: "Session", catalogue: "Catalogue", models: list[str]) -> list[Result]:
    from ..explain.search import explain_failures
    from ..explain.search.description import distinct
    from ..reports.messages import fault_lines, tally
    from ..reports.progress import ProgressLines, say
    from ..run.blacklist import load_blacklist
    from ..run.selection import resolve_targets, select

    settings = session.settings
    jobs = select(
        settings, catalogue, models, resolve_targets(settings.target), load_blacklist(settings.blacklist), True
    )
    warn_of_idle_settings(settings, jobs)
    lines = ProgressLines(len(jobs), only_work=True)
    results = []
    for result in session.run(jobs, lines.running):
        lines.finished(result)
        results.append(result)
    failures = explain_failures(jobs, results, settings, session.ledger, say)
    print("\n".join([f"\n{tally(results)}", *fault_lines(distinct(failures), [one for one in results if one.failed])]))
    nothing_checked = Report({}, tuple(results)).missing
    for result in nothing_checked:
        print(result.message)
    return [*results, *nothing_checked]


@command("onnx-data", replaces_results=True)
def onnx_data(
    settings: Settings,
    folders: Annotated[list[str], typer.Argument(metavar="DIR...", help="Folders, folders of them, or archives.")],
) -> int:
    """Run ONNX test_data_set_* folders. The targets are onnx (the default), tvm and tensorrt."""
    from ..run.blacklist import find, load_blacklist
    from ..run.selection import make_job, onnx_data_targets
    from ..sources.onnx_data.finding import find_models

    settings = replace(settings, save_data=False)
    with open_session(settings) as session:
        specs = onnx_data_targets(settings.target)
        entries = load_blacklist(settings.blacklist)
        models = find_models([existing_path(folder) for folder in folders])
        jobs = [make_job(settings, model, spec, find(entries, model, spec)) for model in models for spec in specs]
        return exit_status(_execute(session, jobs))
