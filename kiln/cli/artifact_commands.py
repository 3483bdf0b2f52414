"""`kiln verify` and `kiln profile`, after a compile."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kiln.artifact import MODEL_FILE, Artifact
from kiln.base.errors import InvalidModelError, InvalidRequestError, KilnError
from kiln.cli import flags
from kiln.cli.summary import counted, first_few, milliseconds, require_speedup
from kiln.cli.terminal import Row, as_data, printable, say, say_json, say_rows
from kiln.folder import artifacts_under
from kiln.folder.index import read_index
from kiln.folder.interface import Interface, require_takers
from kiln.spec.options import Options
from kiln.spec.report import Environment
from kiln.spec.submission import existing_file

if TYPE_CHECKING:
    from kiln.compiler.commands.profile import Profile
    from kiln.compiler.commands.verify import Verification

Unpacked = Annotated[
    Path,
    typer.Argument(
        exists=True, metavar="DIR", help="An unpacked artifact, or its model if the folder has several."
    ),
]
Threads = Annotated[
    int | None,
    typer.Option(min=1, max=1024, metavar="N", help="Threads to run on.", show_default="all cores"),
]


def verify(
    directory: Unpacked,
    baseline: Annotated[
        Path | None,
        typer.Option(exists=True, metavar="MODEL", help="The original model or folder, to time beside it."),
    ] = None,
    samples: Annotated[
        list[Path] | None,
        typer.Option(
            exists=True,
            dir_okay=False,
            metavar="FILE",
            help="An .npz of real inputs, to compare with the baseline on. May be repeated.",
        ),
    ] = None,
    min_speedup: flags.MinSpeedup = None,
    threads: Threads = None,
    as_json: flags.AsJson = False,
) -> None:
    """Check an artifact's files and test vectors on this host, and time it. This runs its code."""
    if min_speedup and not baseline:
        raise InvalidRequestError("--min-speedup needs --baseline: the original model, to time beside it.")

    from kiln.compiler.commands.verify import verify_artifact

    found = artifacts_under(directory)
    if directory.is_file() or (len(found) == 1 and read_index(directory) is None):
        result = verify_artifact(directory, baseline=baseline, samples=samples or (), threads=threads)
        results, document = [result], as_data(result)
        if not as_json:
            say_rows(_verdict(result))
    else:
        by_file = {}
        for file, original, taken in _pairs(directory, found, baseline, samples or ()):
            try:
                by_file[file] = verify_artifact(
                    directory / file, baseline=original, samples=taken, threads=threads
                )
            except KilnError as error:
                raise KilnError(f"{file}: {error.message}", code=error.code) from None
            if not as_json:
                say_rows([("Model", file), *_verdict(by_file[file]), ("", "")])
        results, document = (
            list(by_file.values()),
            {"models": {file: as_data(each) for file, each in by_file.items()}},
        )
    for result in results:
        require_speedup(result.speedup, min_speedup, document)
    if as_json:
        say_json(document)


def _pairs(
    directory: Path, found: Sequence[Artifact], baseline: Path | None, samples: Sequence[Path]
) -> list[tuple[str, Path | None, list[Path]]]:
    """Each model's path in the folder, with its original and the samples that it takes."""
    files = [str((each / MODEL_FILE).relative_to(directory)) for each in found]
    if baseline is None or (baseline.is_file() and len(files) == 1):
        return [(file, baseline, list(samples)) for file in files]
    if not baseline.is_dir():
        raise InvalidRequestError(f"{directory} has several models, so --baseline takes the original folder.")
    originals = {file: existing_file(baseline / file, InvalidModelError, "The baseline") for file in files}
    interfaces = {file: Interface.of(path) if samples else Interface() for file, path in originals.items()}
    require_takers(interfaces.values(), {}, samples, Options())
    return [
        (file, originals[file], [s for s in samples if interfaces[file].takes(s, Options())])
        for file in files
    ]


def profile(directory: Unpacked, threads: Threads = None, as_json: flags.AsJson = False) -> None:
    """Time each kernel of an artifact at its usual shape, beside this host's limits. This runs its code."""
    from kiln.compiler.commands.profile import profile_artifact

    result = profile_artifact(directory, threads)
    return say_json(as_data(result)) if as_json else say("\n".join(map(printable, _kernel_table(result))))


def host_row(host: Environment) -> Row:
    threads = counted(host.threads, "thread")
    return "Host", f"{host.processor}, {threads}, ONNX Runtime {host.onnxruntime_version}"


def shapes_text(shapes: Mapping[str, Sequence[int]]) -> str:
    return first_few([f"{name} {list(shape)}" for name, shape in shapes.items()])


def _verdict(result: "Verification") -> Iterator[Row]:
    yield host_row(result.environment)
    if len(result.levels) > 1:
        yield "Levels", f"{', '.join(result.levels)}; the last is timed"
    yield "Files", f"{result.files} match their checksums"
    samples = f" and {counted(len(result.checks), 'sample')}" if result.checks else ""
    yield "Values", f"{result.values}, on {counted(len(result.vectors), 'test vector')}{samples}"
    for vector in result.vectors:
        shapes = shapes_text(vector.input_shapes)
        line = f"{shapes}: error {vector.max_error:.1e}, {milliseconds(vector.compiled_ms)}"
        if vector.original_ms is not None:
            line += f"; the baseline takes {milliseconds(vector.original_ms)} ({vector.speedup:.2f}x)"
        yield "Vector", line
    for check in result.checks:
        yield "Sample", f"{check.label}: error {check.max_error or 0:.1e}"
    if result.speedup is not None:
        yield "Speed-up", f"{result.speedup:.2f}x the baseline"
    yield from (("Warning", warning.message) for warning in result.warnings)


def _kernel_table(result: "Profile") -> Iterator[str]:
    yield f"Host   {result.processor}, {result.gpu or counted(result.timed_threads, 'thread')}"
    if result.threads > result.timed_threads and not result.gpu:
        yield f"Tasks  for {result.threads} threads. Times are for the cores that this host has."
    bandwidth = result.memory_gigabytes_per_second
    yield f"Roofs  {result.peak_gflops:.0f} GFLOP/s of FMA, {bandwidth:.0f} GB/s from memory"
    team = "" if result.gpu else f" {'tasks':>5} {'threads':>7} {'balance':>7}"
    yield f"{'kernel':8} {'calls':>5} {'ms':>9} {'time':>6} {'GFLOP/s':>8} {'of roof':>12}{team}  ops"
    total = sum(kernel.milliseconds for kernel in result.kernels)
    for kernel in result.kernels:
        sharing = "" if result.gpu else f" {kernel.tasks:5} {kernel.threads:7} {kernel.balance:7.0%}"
        yield (
            f"{kernel.name.removeprefix('kernel_'):8.8} {kernel.calls:5} {kernel.milliseconds:9.3f} "
            f"{kernel.milliseconds / total:6.1%} {kernel.gflops:8.1f} "
            f"{kernel.share_of_roof:5.0%} {kernel.roof:6}{sharing}  {' '.join(kernel.op_types)}"
        )
    yield f"{total:.3f} ms in kernels. Over 100% of the memory roof means that the data was in cache."
    if result.gpu:
        yield "The roofs follow from the GPU's clocks. Tensor cores can pass that of FMA."
    by_type: dict[str, list[float]] = {}
    for node in result.onnxruntime_nodes:
        by_type.setdefault(node.op_type, []).append(node.milliseconds or 0)
    for op_type, times in sorted(by_type.items(), key=lambda pair: -sum(pair[1])):
        yield f"{'ORT':8} {len(times):5} {sum(times):9.3f} {'':{28 + len(team)}}  {op_type}"
    if by_type:
        yield f"{sum(map(sum, by_type.values())):.3f} ms on ONNX Runtime, as the compile timed the original."
