"""From a test class's attributes and the settings to its cases, each with the name of its test."""

import contextlib
import difflib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..core import store
from ..core.case import Case, Job
from ..core.errors import UsageError
from ..run.blacklist import load_blacklist
from ..run.catalogue import Catalogue
from ..run.order import shard
from ..run.selection import resolve_targets, select
from ..run.session import Session
from ..run.settings import OPTIONS, Settings, load_settings
from ..sources import OPS
from ..targets import DEFAULT
from .running import Suite, has_session, usual_folder


def plan(cls: type) -> Suite:
    """Return the class's suite. One with a wrong setting has no cases, and says why."""
    name = f"{cls.__module__}.{cls.__qualname__}"
    try:
        settings = replace(load_settings(), out=usual_folder())
        jobs = _named(_select(cls, settings))
        clash = jobs.keys() & vars(cls).keys()
        if any(vars(cls)[test] is not None for test in clash):
            raise UsageError(f"{cls.__name__} defines {min(clash)}, which is also the name of a generated test")
    except UsageError as error:
        return Suite(name, Settings(out=usual_folder()), problem=str(error))
    everything = list(jobs.values())
    if settings.shard and not all(job.skip for job in everything):
        mine = {job.folder for job in shard(everything, *settings.shard)}
        jobs = {test: job for test, job in jobs.items() if job.folder in mine}
    return Suite(name, settings, jobs, everything, list(_idle_attributes(cls)))


def _select(cls: type, settings: Settings) -> list[Job]:
    _refuse_typos(cls)
    if settings.audit_blacklist:
        raise UsageError("the audit has no unittest form; run `converter-tests run --audit-blacklist`")
    models = _words(getattr(cls, "models", settings.models))
    targets = _words(getattr(cls, "targets", settings.target))
    if not targets or (not models and hasattr(cls, "models")):
        raise UsageError(f"{cls.__name__} selects nothing: its `models` or `targets` is empty")
    with _while_selecting(settings):
        specs = resolve_targets(targets)
        return select(settings, Catalogue(settings), models, specs, load_blacklist(settings.blacklist))


def _words(value: str | Sequence[str]) -> Sequence[str]:
    return [value] if isinstance(value, str) else [str(item) for item in value]


def _test_name(case: Case) -> str:
    source = case.model.source.name if case.model.in_catalogue else "custom"
    typed = case.target.typed.strip()
    target = "simple" if typed.lower() == DEFAULT else typed
    kind = "operator" if case.model.source == OPS else f"{source}_model"
    return re.sub(r"\W", "_", f"test_{kind}_{case.model.short_name}_{target}")


def _named(jobs: Sequence[Job]) -> dict[str, Job]:
    """Return the jobs by the names of their tests. Two that would share a name become one test, which fails."""
    named: dict[str, Job] = {}
    for job in jobs:
        test = _test_name(job.case)
        other = named.setdefault(test, job)
        if other is not job:
            problem = f"{other.case.model.name} and {job.case.model.name} would both be {test}: rename one"
            case = replace(other.case, model=replace(other.case.model, problem=problem))
            named[test] = replace(other, case=case, skip="")
    return named


def _idle_attributes(cls: type) -> Iterator[str]:
    for name in sorted(OPTIONS.keys() - {"models"}):
        if isinstance(getattr(cls, name, None), str | float | int | list | tuple | os.PathLike):
            yield f"{cls.__name__}.{name} does not apply to the generated tests. Put that setting in setup.cfg"


def _refuse_typos(cls: type) -> None:
    """A misspelt `models` would select the whole zoo."""
    for name in dir(cls):
        for meant in difflib.get_close_matches(name.lower(), ("models", "targets"), cutoff=0.8):
            value = getattr(cls, name)
            texts = isinstance(value, list | tuple) and all(isinstance(item, str | os.PathLike) for item in value)
            if not hasattr(cls, meant) and (texts or isinstance(value, str)):
                raise UsageError(f"{cls.__name__} has `{name}`, which selects nothing. Did you mean `{meant}`?")


@contextlib.contextmanager
def _while_selecting(settings: Settings) -> Iterator[None]:
    """Listing models takes seconds. A run that is killed meanwhile must not leave the last run's reports."""
    only_collecting = {"--collect-only", "--co"} & set(sys.argv)
    if only_collecting or has_session(settings.out) or not (settings.out / store.NAME).is_file():
        yield
        return
    with contextlib.ExitStack() as stack:
        session = Session(settings)
        with contextlib.suppress(UsageError):  # the first test meets it too, and reports it
            stack.enter_context(session)
        yield
        session.ledger.undo()  # importing a suite is not yet a run
