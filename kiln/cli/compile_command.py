"""`kiln compile`, on this host or on a server."""

from pathlib import Path
from typing import Annotated, Any

import typer

from kiln import artifact
from kiln.cli import flags
from kiln.cli.progress import showing_progress
from kiln.cli.summary import conclude
from kiln.cli.terminal import as_data, say, say_json
from kiln.errors import InvalidRequestError, KilnError
from kiln.submission import Submission


@flags.with_option_flags
def compile_(
    model: flags.Model,
    shapes: flags.Shapes = None,
    target: Annotated[str, typer.Option(metavar="NAME", help="The processor to build for.")] = "cpu",
    output: flags.Output = Path("out"),
    server: Annotated[
        str | None,
        typer.Option(metavar="URL", envvar="KILN_SERVER", help="Compile on this server, not on this host."),
    ] = None,
    samples: flags.Samples = None,
    min_speedup: flags.MinSpeedup = None,
    detach: Annotated[bool, typer.Option("--detach", help="Print the job's id, and do not wait.")] = False,
    as_json: flags.AsJson = False,
    options: flags.OptionsJson = None,
    **option_flags: Any,
) -> None:
    """Compile a model, and leave the unpacked artifact in a folder."""
    chosen, hints = flags.read_options(options, option_flags), flags.read_shapes(shapes)
    output = output.expanduser()
    if detach and (not server or min_speedup):
        raise InvalidRequestError(
            "--detach needs --server, and leaves --min-speedup to `kiln jobs download`."
        )
    if not server:
        from kiln.local import compile_into

        submission = Submission.parse(model, hints, target, samples or (), chosen)
        try:
            with showing_progress(chosen.tune_seconds) as progress:
                report = compile_into(submission, output, progress).report()
        except KeyboardInterrupt:
            raise KilnError(f"Stopped. {output} is as it was.", code="interrupted") from None
        return conclude(report, output, None, min_speedup, as_json)

    from kiln.cli.job_commands import collect
    from kiln.client import Client

    if not detach:
        artifact.require_room(output)  # Better now than after the compile.
    with Client(server) as client:
        try:
            with showing_progress() as progress:
                job = client.compile(
                    model,
                    hints,
                    target=target,
                    samples=samples or (),
                    options=dict(chosen),
                    progress=progress,
                )
        except KeyboardInterrupt:
            message = "Stopped during the upload. If it had just ended, `kiln jobs list` shows the job."
            raise KilnError(message, code="interrupted") from None
        say(f"Job {job.page}", err=True)
        if detach:
            return say_json(as_data(job)) if as_json else say(job.id)
        return collect(client, job, output, min_speedup, as_json, chosen.tune_seconds)
