"""`kiln verify` and `kiln profile`, after a compile."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kiln.cli import flags
from kiln.cli.summary import counted, first_few, milliseconds, require_speedup
from kiln.cli.terminal import Row, as_data, printable, say, say_json, say_rows
from kiln.errors import InvalidRequestError

if TYPE_CHECKING:
    from kiln.compiler.commands.profile import Profile
    from kiln.compiler.commands.verify import Verification

Unpacked = Annotated[Path, typer.Argument(exists=True, metavar="DIR", help="An unpacked artifact.")]
Threads = Annotated[
    int | None,
    typer.Option(min=1, max=1024, metavar="N", help="Threads to run on.", show_default="all cores"),
]


def verify(
    directory: Unpacked,
    baseline: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, metavar="MODEL", help="The original, to time beside it."),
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

    result = verify_artifact(directory, baseline=baseline, samples=samples or (), threads=threads)
    if not as_json:
        say_rows(_verdict(result))
    require_speedup(result.speedup, min_speedup, as_data(result))
    if as_json:
        say_json(as_data(result))


def profile(directory: Unpacked, threads: Threads = None, as_json: flags.AsJson = False) -> None:
    """Time each kernel of an artifact at its usual shape, beside this host's limits. This runs its code."""
    from kiln.compiler.commands.profile import profile_artifact

    result = profile_artifact(directory, threads)
    return say_json(as_data(result)) if as_json else say("\n".join(map(printable, _kernel_table(result))))


def _verdict(result: "Verification") -> Iterator[Row]:
    host = result.environment
    yield (
        "Host",
        f"{host.processor}, {counted(host.threads, 'thread')}, ONNX Runtime {host.onnxruntime_version}",
    )
    yield "Files", f"{result.files} match their checksums"
    samples = f" and {counted(len(result.checks), 'sample')}" if result.checks else ""
    yield "Values", f"{result.values}, on {counted(len(result.vectors), 'test vector')}{samples}"
    for vector in result.vectors:
        shapes = first_few([f"{name} {list(shape)}" for name, shape in vector.input_shapes.items()])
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
    yield f"Host   {result.processor}, {result.gpu or counted(result.threads, 'thread')}"
    bandwidth = result.memory_gigabytes_per_second
    yield f"Roofs  {result.peak_gflops:.0f} GFLOP/s of FMA, {bandwidth:.0f} GB/s from memory"
    yield f"{'kernel':8} {'calls':>5} {'ms':>9} {'time':>6} {'GFLOP/s':>8} {'of roof':>12}  ops"
    total = sum(kernel.milliseconds for kernel in result.kernels)
    for kernel in result.kernels:
        yield (
            f"{kernel.name.removeprefix('kernel_'):8.8} {kernel.calls:5} {kernel.milliseconds:9.3f} "
            f"{kernel.milliseconds / total:6.1%} {kernel.gflops:8.1f} "
            f"{kernel.share_of_roof:5.0%} {kernel.roof:6}  {' '.join(kernel.op_types)}"
        )
    yield f"{total:.3f} ms in kernels. Over 100% of the memory roof means that the data was in cache."
    if result.gpu:
        yield "The roofs follow from the GPU's clocks. Tensor cores can pass that of FMA."
    by_type: dict[str, list[float]] = {}
    for node in result.onnxruntime_nodes:
        by_type.setdefault(node.op_type, []).append(node.milliseconds or 0)
    for op_type, times in sorted(by_type.items(), key=lambda pair: -sum(pair[1])):
        yield f"{'ORT':8} {len(times):5} {sum(times):9.3f} {'':28}  {op_type}"
    if by_type:
        yield f"{sum(map(sum, by_type.values())):.3f} ms on ONNX Runtime, as the compile timed the original."
