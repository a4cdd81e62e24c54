"""The commands that convert nothing."""

from pathlib import Path
from typing import Annotated

import typer

from ..core import store
from ..core.files import shown
from ..core.options import existing_path
from ..core.syntax import format_value
from ..run.settings import Settings
from .app import command
from .running import Models


@command("list")
def list_models(settings: Settings, models: Models = None) -> int:
    """List the models, and why any is skipped."""
    from ..core.text import printable
    from ..run.blacklist import load_blacklist
    from ..run.catalogue import Catalogue
    from ..run.order import shard
    from ..run.selection import resolve_targets, select

    specs = resolve_targets(settings.target, must_be_installed=False)
    entries = load_blacklist(settings.blacklist)
    jobs = select(settings, Catalogue(settings), models or settings.models, specs, entries)
    remarks: dict[str, list[str]] = {}
    for job in shard(jobs, *settings.shard) if settings.shard else jobs:
        remark = job.case.model.problem or (job.skip and f"on {job.case.target.label}, {job.skip}")
        remarks.setdefault(job.case.model.name, []).extend([" ".join(remark.split())] if remark else [])
    width = max(map(len, remarks), default=0)
    for name, lines in remarks.items():
        print(printable(f"{name:{width}}  {'; '.join(dict.fromkeys(lines))}".rstrip()))
    return int(any(job.case.model.problem for job in jobs))


@command("targets")
def list_targets(settings: Settings) -> int:
    """List the targets, their options, and what each needs."""
    from .. import targets

    print(f"tflite: the default; tinynn where it is installed, otherwise litert. Here: {targets.default_converter()}")
    for name, flow in targets.BUILTIN.items():
        problem = flow.missing()
        print(f"\n{name}: {flow.summary}\n  {f'unavailable: {problem}' if problem else 'ready'}")
        for key, option in flow.options.items():
            values = " | ".join(map(format_value, option.choices or [option.default]))
            print(f"    {key} = {values}\n        {option.help}")
    print(
        "\nfile.py:Class: your own subclass of converter_tests.Target\n\nThe first value of an option is its default."
    )
    return 0


@command("report")
def report(
    settings: Settings,
    results: Annotated[list[Path], typer.Argument(metavar="RESULTS...", help="results.json files, or their folders.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Default: beside a single file, else out/merged.")
    ] = None,
) -> int:
    """Render or merge results. Writes CSV, JUnit XML, Markdown and HTML."""
    from ..reports import write_reports
    from ..reports.merging import merge
    from ..reports.summary import print_summary
    from ..run import ledger

    for path in results:
        existing_path(str(path))
    own = results[0] if results[0].is_dir() else results[0].parent
    folder = out or (own if len(results) == 1 else settings.out / "merged")
    with ledger.claim(folder):
        merged, gaps = merge([store.load(path) for path in results])
        if len(results) > 1 or folder.resolve() != own.resolve():
            ledger.replace_results(merged, folder)
        write_reports(merged, folder)
    print_summary(merged, settings.ci)
    print("\n".join([*gaps, f"report: {shown(folder / 'report.html')}"]))
    return int(bool(gaps) or any(result.failed for result in merged.results))


@command("diff")
def diff(
    settings: Settings,
    old: Annotated[Path, typer.Argument(metavar="OLD", help="A results.json file, or its folder.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The later one.")],
) -> int:
    """Show what changed between two runs. Exits 1 if anything got worse, or if the runs cannot be compared."""
    from ..reports.changes import compare_runs, render

    changes = compare_runs(store.load(old), store.load(new), settings.factor, settings.snr_drop)
    print(render(changes))
    return int(any(change.is_regression for change in changes))


@command("draft-blacklist")
def draft_blacklist(
    settings: Settings,
    results: Annotated[Path | None, typer.Argument(metavar="[RESULTS]", help="Default: the output folder.")] = None,
) -> int:
    """Print blacklist entries for a run's failures. Find each cause, and write it as the reason."""
    from ..reports.drafts import can_be_blacklisted, draft_entries
    from ..reports.progress import say

    failures = [result for result in store.load(results or settings.out).results if result.failed]
    drafted = list(filter(can_be_blacklisted, failures))
    print(draft_entries(drafted), end="")
    say(
        f"{len(drafted)} of {len(failures)} failures are drafted"
        + ("; no converter is to blame for the rest" * (drafted != failures))
    )
    return 0
