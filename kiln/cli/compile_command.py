"""`kiln compile`, on this host or on a server."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kiln.cli.terminal import StageLines, describe, say
from kiln.errors import ArtifactError, InvalidOptionsError

if TYPE_CHECKING:
    from kiln.report import Report
    from kiln.request import CompileRequest


def compile_(
    model: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="The ONNX file.")],
    shapes: Annotated[
        str | None, typer.Option(metavar="HINTS", help="Shape hints, such as input_ids:1x128.")
    ] = None,
    target: Annotated[str, typer.Option(help="The processor to build for.")] = "cpu",
    output: Annotated[
        Path, typer.Option("--output", "-o", file_okay=False, help="Where to leave the unpacked artifact.")
    ] = Path("out"),
    server: Annotated[
        str | None, typer.Option(metavar="URL", help="Compile on this Kiln server, not on this host.")
    ] = None,
    samples: Annotated[
        list[Path] | None,
        typer.Option(exists=True, dir_okay=False, help="An .npz of real inputs. May be repeated."),
    ] = None,
    options: Annotated[str | None, typer.Option(metavar="JSON", help="A JSON object of options.")] = None,
    keep: Annotated[
        str | None,
        typer.Option(metavar="faster|all", help="Keep only what beats ONNX Runtime, or all that is correct."),
    ] = None,
) -> None:
    """Compile a model, and leave the unpacked artifact in a folder."""
    from kiln.artifact import MANIFEST_FILE, MODEL_FILE

    request = _request(shapes, target, options, keep)
    # Installing would refuse this too, but only after the whole compile.
    if (output / MODEL_FILE).exists() and not (output / MANIFEST_FILE).exists():
        raise ArtifactError(f"{output / MODEL_FILE} is not part of a Kiln artifact. Choose another -o.")
    if server is None:
        report = _compile_here(model, request, samples or (), output)
    else:
        report = _compile_on(server, model, request, samples or (), output)
    say(describe(report, output))


def _request(shapes: str | None, target: str, options: str | None, keep: str | None) -> "CompileRequest":
    from kiln.request import CompileRequest, Options

    chosen = Options.parse(options).model_dump(exclude_unset=True)
    if keep is not None and chosen.setdefault("keep", keep) != keep:
        raise InvalidOptionsError("--keep and --options disagree about keep. Give only one of them.")
    return CompileRequest.parse(shapes, target, chosen)


def _compile_here(model: Path, request: "CompileRequest", samples: Sequence[Path], output: Path) -> "Report":
    from kiln import artifact
    from kiln.compiler.pipeline import compile_model

    # Built aside, so that a failure leaves an earlier artifact as it was.
    is_new = not output.exists()
    output.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=output.absolute(), prefix=".kiln-") as scratch:
            report = compile_model(model, request, Path(scratch), samples=samples, progress=StageLines())
            artifact.install(Path(scratch), output)
    finally:
        if is_new and not any(output.iterdir()):
            output.rmdir()
    return report


def _compile_on(
    server: str, model: Path, request: "CompileRequest", samples: Sequence[Path], output: Path
) -> "Report":
    from kiln.client import Client
    from kiln.external_data import locations

    data = {location: model.parent / location for location in locations(model)}
    show = StageLines()
    with Client(server) as client:
        job = client.submit(model, request, data=data, samples=samples)
        say(f"Job {client.url}/jobs/{job.id}", err=True)
        job = client.wait(job, lambda job: show(job.stage or job.waiting_reason or job.state, job.progress))
        client.download(job, output)
        return client.report(job)
