"""`kiln compile` on a folder of models."""

from collections.abc import Iterator
from pathlib import Path

from kiln import artifact
from kiln.cli.interruption import saying_what_is_left
from kiln.cli.progress import showing_progress
from kiln.cli.summary import require_speedup, summary_rows
from kiln.cli.terminal import Row, as_data, say, say_json, say_rows
from kiln.folder import FolderJob, ModelFolder
from kiln.folder.index import INDEX_FILE, artifact_at

_MOST_COPIES = 30


def compile_folder(
    folder: ModelFolder, output: Path, server: str | None, least: float | None, as_json: bool
) -> None:
    kept = " The server keeps its jobs, so the same command will find their results." * bool(server)
    with saying_what_is_left(output, kept):
        job = _on_server(folder, output, server) if server else _here(folder, output)
    reports = job.reports()
    models = {
        file: {"job_id": getattr(job.jobs[file], "id", None), **as_data(each)}
        for file, each in reports.items()
    }
    document = {
        "directory": str(output),
        "models": models,
        "copied": list(job.copied),
        "not_copied": job.not_copied,
        "left_out": list(folder.left_out),
    }
    if not as_json:
        for file, report in reports.items():
            say_rows([("Model", file), *summary_rows(report), ("", "")])
        say_rows([*_file_rows(job), ("Folder", str(output))])
        hook = artifact_at(output, folder.models[0]) / artifact.HOOK_FILE
        advice = f"Call kiln.autoload(), or import a copy of {hook}, and open it as you did the original."
        say("\nONNX Runtime GenAI opens it as it is." if folder.opens_in_genai else f"\n{advice}")
    for report in reports.values():
        require_speedup(report.summary.speedup, least, document)
    if as_json:
        say_json(document)


def _file_rows(job: FolderJob) -> Iterator[Row]:
    """Every file that is left out is named, since nothing else will say so."""
    if job.copied:
        more = len(job.copied) - _MOST_COPIES
        rest = f" and {more:,} more, which {INDEX_FILE} lists" * (more > 0)
        yield "Copied", ", ".join(job.copied[:_MOST_COPIES]) + rest
    for reason in dict.fromkeys(job.not_copied.values()):
        files = (file for file, each in job.not_copied.items() if each == reason)
        yield "Left out", f"{', '.join(files)} ({reason})"


def _here(folder: ModelFolder, output: Path) -> FolderJob:
    from kiln.runner.local import compile_folder_into

    with showing_progress() as progress:
        return compile_folder_into(folder, output, progress)


def _on_server(folder: ModelFolder, output: Path, server: str) -> FolderJob:
    from kiln.client import Client, Job, submit_folder

    with Client(server) as client, showing_progress() as progress:
        with artifact.taking_turn(output, progress) as turn:
            folder.require_room(turn)  # Better now than after the upload.
        job = submit_folder(client, folder, None, progress)
        jobs = {file: each for file, each in job.jobs.items() if isinstance(each, Job)}
        for file, each in jobs.items():
            say(f"Job {each.page} for {file}", err=True)
        folder.assemble(
            output,
            lambda member, parent: jobs[member.file].download(
                parent, progress=folder.progress_of(member, progress)
            ),
            progress,
        )
    return job
