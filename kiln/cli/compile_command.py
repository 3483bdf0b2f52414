"""`kiln compile`, on this host or on a server."""

from pathlib import Path
from typing import Annotated, Any

import typer

from kiln import artifact
from kiln.base.errors import InvalidRequestError, KilnError
from kiln.base.installation import require_compiler
from kiln.cli import flags
from kiln.cli.folder_command import compile_folder
from kiln.cli.interruption import saying_what_is_left
from kiln.cli.progress import showing_progress
from kiln.cli.summary import conclude
from kiln.cli.terminal import as_data, say, say_json
from kiln.folder import ModelFolder, read_source


@flags.with_option_flags
def compile_(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="An ONNX file, a folder of them, or hf://owner/name.")
    ],
    shapes: flags.Shapes = None,
    target: Annotated[
        str, typer.Option(metavar="NAME", help="The processor to build for, or several levels with commas.")
    ] = "cpu",
    output: flags.Output = Path("out"),
    server: Annotated[
        str | None,
        typer.Option(metavar="URL", envvar="KILN_SERVER", help="Compile on this server, not on this host."),
    ] = None,
    samples: flags.Samples = None,
    variant: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="In a folder, the variant to compile, such as q4 for model_q4.onnx."
        ),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="In a folder, compile only the models of this name or pattern. May be repeated.",
        ),
    ] = None,
    min_speedup: flags.MinSpeedup = None,
    detach: Annotated[bool, typer.Option("--detach", help="Print the job's id, and do not wait.")] = False,
    as_json: flags.AsJson = False,
    options: flags.OptionsJson = None,
    **option_flags: Any,
) -> None:
    """Compile a model, or each in a folder, and leave the unpacked result in a folder."""
    if not server:  # Before anything is fetched or exported.
        require_compiler("`kiln compile`", "Name a server with --server or KILN_SERVER to compile there. ")
    chosen, hints = flags.read_options(options, option_flags), flags.read_shapes(shapes)
    output = output.expanduser()
    if detach and (not server or min_speedup):
        raise InvalidRequestError(
            "--detach needs --server, and leaves --min-speedup to `kiln jobs download`."
        )
    settings = flags.files_named(shapes, options)
    work = read_source(model, hints, target, samples or (), chosen, variant, only or (), output, settings)
    if isinstance(work, ModelFolder):
        if detach:
            raise InvalidRequestError(
                "--detach takes one model, since a folder is put together on this host."
            )
        return compile_folder(work, output, server, min_speedup, as_json)
    if not server:
        from kiln.runner.local import compile_into

        with saying_what_is_left(output), showing_progress(chosen.tune_seconds or 0) as progress:
            report = compile_into(work, output, progress).report()
        return conclude(report, output, None, min_speedup, as_json)

    from kiln.cli.job_commands import collect
    from kiln.client import Client, submit

    if not detach:
        with showing_progress() as progress, artifact.taking_turn(output, progress) as folder:
            artifact.require_room(folder, chosen.name, work.origin)  # Better now than after the compile.
    with Client(server) as client:
        try:
            with showing_progress() as progress:
                job = submit(client, work, None, progress)
        except KeyboardInterrupt:
            message = "Stopped during the upload. If it had just ended, `kiln jobs list` shows the job."
            raise KilnError(message, code="interrupted") from None
        say(f"Job {job.page}", err=True)
        if detach:
            return say_json(as_data(job)) if as_json else say(job.id)
        return collect(client, job, output, min_speedup, as_json, chosen.tune_seconds or 0)
