"""`kiln compare`: two artifacts side by side."""

import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from kiln import artifact
from kiln.base.errors import InvalidRequestError, KilnError, quote
from kiln.cli import flags
from kiln.cli.artifact_commands import Threads, host_row, shapes_text
from kiln.cli.job_commands import LOCAL_SERVER, Server, job_id_in
from kiln.cli.summary import counted, milliseconds
from kiln.cli.terminal import Row, as_data, say_json, say_rows
from kiln.client import Client
from kiln.folder import artifacts_under
from kiln.spec.comparison import Comparison, Contender, OutputDifference, Race
from kiln.spec.submission import sample_files

_KINDS = "an artifact's folder, model or zip, or a job's id or link"
_SOURCES = {True: "the same model", False: "different models", None: "not recorded by an earlier release"}
_VERDICTS = {"faster": "B is faster", "slower": "B is slower", "within_noise": "within noise"}


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help=f"The one to measure against: {_KINDS}.")],
    b: Annotated[str, typer.Argument(metavar="B", help="The other, in any of those forms.")],
    samples: flags.Samples = None,
    threads: Threads = None,
    server: Server = LOCAL_SERVER,
    as_json: flags.AsJson = False,
) -> None:
    """Race two artifacts here, and compare their outputs, sizes and requests. This runs their code."""
    from kiln.compiler.commands.compare import compare_artifacts

    given = sample_files(samples or ())
    with tempfile.TemporaryDirectory(prefix="kiln-") as scratch:
        first, second = (_find(name, Path(scratch, side), server) for name, side in ((a, "a"), (b, "b")))
        result = compare_artifacts(first, second, samples=given, threads=threads)
    return say_json(as_data(result)) if as_json else say_rows(_rows(result, a, b))


def _find(name: str, scratch: Path, server: str) -> artifact.Artifact:
    """A zip or a job is unpacked into `scratch`."""
    path = Path(name).expanduser()
    if not (name and path.exists()):
        if not re.fullmatch("[0-9a-f]{32}", job_id := job_id_in(name)):
            raise InvalidRequestError(f"{quote(name, 300)} does not exist. Give {_KINDS}.")
        with Client(server) as client:
            path = client.job(job_id).download(scratch)
    elif path.is_file() and path.suffix != ".onnx":
        try:
            return artifact.Artifact(scratch, artifact.unpack(path, scratch).name)
        except KilnError as error:
            raise KilnError(f"{name}: {error.message}", code=error.code) from None
    found = artifacts_under(path)
    if len(found) > 1:
        models = quote([str(each / artifact.MODEL_FILE) for each in found], 300)
        raise InvalidRequestError(f"{path} holds several artifacts. Give the path of one's model: {models}.")
    return found[0]


def _rows(result: Comparison, a: str, b: str) -> Iterator[Row]:
    yield "A", _contender(a, result.a)
    yield "B", _contender(b, result.b)
    yield "Source", _SOURCES[result.same_source]
    if not result.differences:
        yield "Asked", _SOURCES[None] if result.differences is None else "the same of both"
    for each in result.differences or ():
        yield "Asked", f"{each.name}: {_value(each.a)} in A, {_value(each.b)} in B"
    yield "Size", f"B is {result.b.size_bytes / result.a.size_bytes:.2f} times A's"
    yield host_row(result.environment)
    yield from (("Speed", _race(each)) for each in result.races)
    if result.inputs == "samples":
        yield "Inputs", counted(result.cases, "sample")
    else:
        yield "Inputs", f"{counted(result.cases, 'generated case')}; --samples compares on real ones"
    yield from (("Output", f"{each.name}: {_difference(each)}") for each in result.outputs)
    yield from (("Warning", warning.message) for warning in result.warnings)


def _contender(name: str, each: Contender) -> str:
    label = f" ({each.model_id})" if each.model_id else ""
    return f"{name}{label}: {each.precision} for {each.target}, {decimal(each.size_bytes)}"


def _value(asked: object) -> str:
    return "the default" if asked is None else json.dumps(asked, ensure_ascii=False)


def _race(race: Race) -> str:
    line = f"{shapes_text(race.input_shapes)}: A {milliseconds(race.a_ms)}, B {milliseconds(race.b_ms)}"
    line += f", {race.speedup:.3f}x"
    if race.speedup_interval and race.verdict:
        low, high = race.speedup_interval
        line += f" ({low:.3f} to {high:.3f} in {counted(race.pairs, 'pair')}); {_VERDICTS[race.verdict]}"
    return line


def _difference(each: OutputDifference) -> str:
    parts = [
        each.mismatch or f"error {each.max_error:.1e} of A's peak",
        each.unequal and f"{counted(each.unequal, 'unequal value')}",
        each.cosine is not None and f"cosine {each.cosine:.5f}",
        each.top1_agreement is not None and f"top-1 agreement {each.top1_agreement:.1%}",
        each.rank_correlation is not None and f"rank correlation {each.rank_correlation:.4f}",
    ]
    return ", ".join(str(part) for part in parts if part)
