"""The command that hands over a file."""

from dataclasses import replace
from typing import Annotated

import typer

from ..core.files import shown
from ..run.settings import Settings
from .app import command
from .running import OneModel, exit_status, one_model, open_session, warn_of_idle_settings


@command("convert", replaces_results=True)
def convert(
    settings: Settings,
    model: OneModel,
    file: Annotated[str, typer.Argument(metavar="FILE", help="The file to write: .tflite, .onnx or .pte.")],
    force: Annotated[
        bool, typer.Option("--force", help="Replace FILE if it exists, once the new one has passed.")
    ] = False,
) -> int:
    """Convert a model, repair what fails, and write FILE only once it has passed.

    It rewrites the operators that the converter refuses or gets wrong, and in int8 it wins back lost accuracy.
    """
    from ..reports.messages import result_text
    from ..reports.progress import say
    from ..reports.terminal import progress
    from ..run import shipping
    from ..targets import flow_of

    settings = replace(settings, shard=None, ray="")
    with open_session(settings) as session:
        path = shipping.destination(file, force)
        job = shipping.shipping_job(settings, one_model(settings, model), shipping.target_for(settings, path))
        warn_of_idle_settings(settings, [job])
        say(f"converting {job.case.model.name} on {job.case.target.label}")
        with progress(1, settings.ci) as display:
            (result,) = session.run([job], display.running)
        print(f"\n{result_text(shipping.delivered(result, path, force))}\n")
        print(f"wrote {shown(path)}" if result else f"{shown(path)} was not written", flush=True)
        if result.blames_converter:
            say("trying the other installed targets")
            takers = [
                f"--target {one.name} (a {flow_of(one).runtime.suffix} file)"
                for one in shipping.other_takers(settings, job)
            ]
            print(f"the model passes with {' and '.join(takers)}" if takers else "no other installed target takes it")
    print(f"report: {shown(settings.out / 'report.html')}")
    return exit_status([result])
