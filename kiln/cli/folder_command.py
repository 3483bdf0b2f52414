"""`kiln compile` on a folder of models."""

from pathlib import Path

from kiln.artifact import HOOK_FILE
from kiln.base.errors import KilnError
from kiln.cli.progress import showing_progress
from kiln.cli.summary import first_few, require_speedup, summary_rows
from kiln.cli.terminal import as_data, say, say_json, say_rows
from kiln.folder import FolderJob, ModelFolder


def compile_folder(
    folder: ModelFolder, output: Path, server: str | None, least: float | None, as_json: bool
) -> None:
    folder.require_room(output)
    try:
        job = _on_server(folder, output, server) if server else _here(folder, output)
    except KeyboardInterrupt:
        kept = " The server keeps its jobs, so the same command will find their results." * bool(server)
        raise KilnError(f"Stopped. {output} is as it was.{kept}", code="interrupted") from None
    reports = job.reports()
    models = {
        file: {"job_id": getattr(job.jobs[file], "id", None), **as_data(each)}
        for file, each in reports.items()
    }
    document = {"directory": str(output), "models": models, "left_out": list(folder.left_out)}
    if not as_json:
        for file, report in reports.items():
            say_rows([("Model", file), *summary_rows(report), ("", "")])
        if folder.left_out:
            say_rows([("Left out", f"{first_few(folder.left_out)}; --variant and --only choose")])
        say_rows([("Folder", str(output))])
        hook = (output / folder.members[0].file).with_name(HOOK_FILE)
        advice = f"Call kiln.autoload(), or import a copy of {hook}, and open it as you did the original."
        say("\nONNX Runtime GenAI opens it as it is." if folder.rewritten else f"\n{advice}")
    for report in reports.values():
        require_speedup(report.summary.speedup, least, document)
    if as_json:
        say_json(document)


def _here(folder: ModelFolder, output: Path) -> FolderJob:
    from kiln.runner.local import compile_folder_into

    with showing_progress() as progress:
        return compile_folder_into(folder, output, progress)


def _on_server(folder: ModelFolder, output: Path, server: str) -> FolderJob:
    from kiln.client import Client, Job, submit_folder

    with Client(server) as client, showing_progress() as progress:
        job = submit_folder(client, folder, None, progress)
        jobs = {file: each for file, each in job.jobs.items() if isinstance(each, Job)}
        for file, each in jobs.items():
            say(f"Job {each.page} for {file}", err=True)
        folder.assemble(
            output,
            lambda member, parent: jobs[member.file].download(
                parent, progress=folder.progress_of(member, progress)
            ),
        )
    return job
