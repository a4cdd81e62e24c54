"""The Typer application, and how a command takes its flags from the table of settings."""

import argparse
import inspect
from collections.abc import Callable
from importlib import metadata
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ..core.errors import UsageError
from ..run.settings import OPTIONS, load_settings, output_folder

app = typer.Typer(
    help="Check that a converted model computes what its PyTorch model computes.\n\n"
    "Exit status: 0 when nothing failed, 1 when something did or nothing was checked, 2 for a wrong call or setting.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(metadata.version("converter-tests"))
        raise typer.Exit


@app.callback()
def _start(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def _flag(name: str) -> inspect.Parameter:
    option = OPTIONS[name]
    word = name.replace("_", "-")
    metavar = option.form.metavar
    kind: Any = bool
    spelling = f"--{word}/--no-{word}"
    if metavar:
        kind = list[str] if option.repeatable else str
        spelling = f"--{word}"
    info = typer.Option(spelling, help=option.help, metavar=metavar or None, show_default=False)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, info]
    )


def _record_refusal(out_flag: str | None, reason: str, always: bool = False) -> None:
    from ..run.session import record_refusal

    record_refusal(output_folder(out_flag), reason, always)


class _ReplacesResults(TyperCommand):
    """A command whose results replace the last run's. They must do so even if its flags cannot be read."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        lenient = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        lenient.add_argument("--out", nargs="?")
        out_flag = lenient.parse_known_args(args)[0].out
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            if getattr(error, "exit_code", None) == 2:  # --help ends the parsing with an exception too
                _record_refusal(out_flag, str(error))
            raise


Command = Callable[..., int]


def command(name: str, replaces_results: bool = False) -> Callable[[Command], Command]:
    """Register a function that takes the settings, then its own arguments, and returns the exit status."""

    flags = [flag for flag, option in OPTIONS.items() if name in option.commands]

    def register(function: Command) -> Command:
        def call(**given: Any) -> None:
            typed = {flag: given.pop(flag) for flag in flags}
            try:
                settings = load_settings(typed)
            except UsageError as error:
                if replaces_results:
                    _record_refusal(typed["out"], str(error), always=True)  # a CI job looks for its reports
                raise
            raise typer.Exit(function(settings, **given))

        own = list(inspect.signature(function, eval_str=True).parameters.values())[1:]
        signature = inspect.Signature([*own, *map(_flag, flags)])
        vars(call)["__signature__"] = signature
        call.__annotations__ = {key: parameter.annotation for key, parameter in signature.parameters.items()}
        app.command(name, help=function.__doc__, cls=_ReplacesResults if replaces_results else None)(call)
        return function

    return register
