"""`kiln jobs`: what a server has been sent."""

import re
import time
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from kiln.base.errors import KilnError
from kiln.base.shell import shell_words
from kiln.cli import flags
from kiln.cli.failures import Command, ResultError
from kiln.cli.progress import showing_progress
from kiln.cli.summary import conclude, summary_rows
from kiln.cli.terminal import Row, as_data, printable, say, say_json, say_rows
from kiln.client import Client, Job
from kiln.spec.job import State
from kiln.spec.report import Summary

LOCAL_SERVER = "http://localhost:8000"
_LOG_POLL_SECONDS = 1.0
_COLOURS = {State.SUCCEEDED: "green", State.FAILED: "red", State.RUNNING: "cyan"}


def job_id_in(text: str) -> str:
    """A link gives only the id. The key goes to --server, and never to a host that someone else named."""
    linked = re.search(r"/jobs/(\w+)", text)
    return linked[1] if linked else text


JobId = Annotated[str, typer.Argument(parser=job_id_in, metavar="JOB", help="A job's id, or a link to it.")]
Server = Annotated[str, typer.Option(metavar="URL", envvar="KILN_SERVER", help="The server's address.")]

app = typer.Typer(
    name="jobs",
    help="List, follow, cancel and download a server's jobs. KILN_API_KEY holds the key, if it needs one.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
)


@app.command("list", cls=Command)
def list_(
    state: Annotated[
        State | None, typer.Option(case_sensitive=False, help="Only jobs in this state.")
    ] = None,
    model_id: Annotated[str | None, typer.Option(metavar="TEXT", help="Only jobs with this label.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=10**9, metavar="N", help="The most jobs to list.")] = 20,
    server: Server = LOCAL_SERVER,
    as_json: flags.AsJson = False,
) -> None:
    """List jobs, newest first."""
    with Client(server) as client:
        jobs = list(islice(client.jobs(state=state, model_id=model_id), limit))
    if as_json:
        return say_json({"jobs": list(map(as_data, jobs))})
    if not jobs:
        return say("No jobs.", err=True)
    headings = ("ID", "STATE", "CREATED", "TARGET", "PRECISION", "ERROR", "SPEED-UP", "MODEL")
    table = Table(*headings, box=None, pad_edge=False)
    for job in jobs:
        cells = (_when(job.created_at), job.target, *_figures(job), job.model_id or job.model_name or "-")
        state_cell = Text(job.state, _COLOURS.get(job.state, ""))
        table.add_row(Text(printable(job.id)), state_cell, *(Text(printable(cell)) for cell in cells))
    # Wide enough never to cut an id, which is there to be copied.
    return Console(width=1000).print(table)


@app.command(cls=Command)
def show(job_id: JobId, server: Server = LOCAL_SERVER, as_json: flags.AsJson = False) -> None:
    """Show a job's state and, once it has succeeded, its summary."""
    with Client(server) as client:
        job = client.job(job_id)
        if as_json:
            return say_json(as_data(job))
        return say_rows([*_job_rows(job), *(summary_rows(job.report()) if job.artifact else ())])


@app.command(cls=Command)
def logs(
    job_id: JobId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    server: Server = LOCAL_SERVER,
    as_json: flags.AsJson = False,
) -> None:
    """Print the compiler's log."""
    with Client(server) as client:
        job, shown = client.job(job_id), 0
        while True:
            is_last = job.state.ended or not follow
            log = job.log()
            end = len(log) if is_last else log.rfind("\n") + 1  # A line may be half written.
            if end > shown and not as_json:
                say(log[shown:end].removesuffix("\n"))
            if is_last:
                return say_json({"log": log}) if as_json else None
            shown = end
            time.sleep(_LOG_POLL_SECONDS)
            job.refresh()


@app.command(cls=Command)
def cancel(job_id: JobId, server: Server = LOCAL_SERVER, as_json: flags.AsJson = False) -> None:
    """Stop a job. One that has ended stays as it is."""
    with Client(server) as client:
        job = client.job(job_id).cancel()
    outcomes = {State.CANCELLED: "is cancelled", State.RUNNING: "will stop when its worker next reports"}
    outcome = outcomes.get(job.state, f"had already {job.state}")
    return say_json(as_data(job)) if as_json else say(f"Job {job.id} {outcome}.")


@app.command(cls=Command)
def download(
    job_id: JobId,
    output: flags.Output = Path("out"),
    min_speedup: flags.MinSpeedup = None,
    server: Server = LOCAL_SERVER,
    as_json: flags.AsJson = False,
) -> None:
    """Wait for a job, and unpack its artifact. A download that was cut off goes on where it stopped."""
    output = output.expanduser()
    with Client(server) as client:
        collect(client, client.job(job_id), output, min_speedup, as_json)


def collect(
    client: Client, job: Job, output: Path, min_speedup: float | None, as_json: bool, tune_seconds: float = 0
) -> None:
    """Follow a job to its artifact. Whatever breaks that off, say how to take it up again."""
    try:
        with showing_progress(tune_seconds) as show:
            job.download(output, progress=lambda stage, share: show(_with_reason(stage, job), share))
            report = job.report()
    except (KeyboardInterrupt, KilnError) as error:
        if isinstance(error, KilnError):
            code, lines = error.code, [error.message]
        else:
            code, lines = "interrupted", ["Stopped here, but the server keeps the job."]
        where = shell_words(job.id, "--server", client.url)
        if code in ("interrupted", "server_unreachable", "unavailable"):
            gate = f" --min-speedup {min_speedup:g}" if min_speedup else ""
            lines.append(f"To resume:  kiln jobs download {where} -o {shell_words(str(output))}{gate}")
            lines += [] if job.state.ended else [f"To cancel:  kiln jobs cancel {where}"]
        elif job.error:
            lines.append(f"For its log:  kiln jobs logs {where}")
        raise ResultError("\n".join(lines), code, {"job_id": job.id}) from None
    conclude(report, output, job.id, min_speedup, as_json)


def _figures(job: Job) -> tuple[str, str, str]:
    """Its precision, error and speed-up. A failed job's error is its code."""
    summary = job.summary or Summary()
    precision = summary.precision or job.options.get("precision", "fp32")
    error = "-" if summary.max_error is None else f"{summary.max_error:.1e}"
    speedup = f"{summary.speedup:.2f}x" if summary.speedup else "-"
    return precision, job.error.code if job.error else error, speedup


def _with_reason(stage: str, job: Job) -> str:
    return f"{stage}: {job.waiting_reason}" if job.waiting_reason else stage


def _job_rows(job: Job) -> Iterator[Row]:
    yield "Job", job.page
    yield "Model", ", ".join(filter(None, (job.model_name, job.model_id))) or "-"
    if job.state is State.RUNNING:
        yield (
            "State",
            f"running on {job.worker}: {_with_reason(job.stage or 'starting', job)}, {job.progress:.0%}",
        )
    else:
        yield "State", _with_reason(job.state, job) + (", from the cache" if job.cached else "")
    yield "Target", job.target
    times = {"Created": job.created_at, "Finished": job.finished_at, "Expires": job.expires_at}
    yield from ((label, _when(moment)) for label, moment in times.items() if moment)
    if job.artifact:
        yield "Artifact", f"{decimal(job.artifact.size)}, SHA-256 {job.artifact.sha256}"
    if job.error:
        first, *rest = job.error.message.split("\n")
        yield "Error", f"{job.error.code}: {first}"
        yield from (("", line) for line in rest)


def _when(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S %Z}"
