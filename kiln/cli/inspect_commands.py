"""`kiln explain`, before a compile, and `kiln verify` and `kiln profile`, after one."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kiln.cli.terminal import precision_lines, say

if TYPE_CHECKING:
    from kiln.compiler.profiling import Profile
    from kiln.compiler.verification import Verification
    from kiln.report import FallbackNode, Node, Record, Report, Tensor

AsJson = Annotated[bool, typer.Option("--json", help="Print everything, as JSON.")]
Unpacked = Annotated[Path, typer.Argument(exists=True, metavar="DIR", help="An unpacked artifact.")]
Threads = Annotated[
    int | None, typer.Option(min=1, max=1024, help="Threads to run on.", show_default="all cores")
]

_MOST_NAMES = 5


def explain(
    model: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="The ONNX file.")],
    shapes: Annotated[
        str | None, typer.Option(metavar="HINTS", help="Shape hints, such as input_ids:1x128.")
    ] = None,
    options: Annotated[str | None, typer.Option(metavar="JSON", help="A JSON object of options.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show what would be compiled, and why the rest would not, without building."""
    from kiln.compiler.explain import explain_model
    from kiln.request import CompileRequest

    report = explain_model(model, CompileRequest.parse(shapes, None, options))
    say(_json(report) if as_json else "\n".join(_explanation(report)))


def verify(
    directory: Unpacked,
    baseline: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, metavar="MODEL", help="The original, to time beside it."),
    ] = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Check an artifact's files and test vectors on this host, and time it. This runs its code."""
    from kiln.compiler.verification import verify_artifact

    result = verify_artifact(directory, baseline=baseline, threads=threads)
    say(_json(result) if as_json else "\n".join(_verdict(result)))


def profile(directory: Unpacked, threads: Threads = None, as_json: AsJson = False) -> None:
    """Time each kernel of an artifact at its usual shape, beside this host's limits. This runs its code."""
    from kiln.compiler.profiling import profile_artifact

    result = profile_artifact(directory, threads)
    say(_json(result) if as_json else "\n".join(_kernel_table(result)))


def _kernel_table(result: "Profile") -> Iterator[str]:
    yield f"Host   {result.processor}, {result.threads} thread(s)"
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


def _json(record: "Record") -> str:
    # In ASCII, so that `say` finds nothing to escape.
    return json.dumps(json.loads(record.model_dump_json()), indent=2)


def _explanation(report: "Report") -> Iterator[str]:
    yield from (f"Input      {_tensor(tensor)}" for tensor in report.inputs)
    yield from (f"Output     {_tensor(tensor)}" for tensor in report.outputs)
    share = report.summary.compiled_share
    yield f"Compiles   {share:.1%} of arithmetic, in {len(report.partitions)} partition(s)"
    for number, partition in enumerate(report.partitions):
        yield f"Partition  {number}: {partition.compiled_share:.1%} of arithmetic; {_census(partition.nodes)}"
    yield from precision_lines(report)
    by_reason: dict[tuple[str, str | None], list[FallbackNode]] = {}
    for node in report.fallback_nodes:
        by_reason.setdefault((node.reason, node.remedy), []).append(node)
    for (reason, remedy), nodes in by_reason.items():
        yield f"On ORT     {_census(nodes)}: {reason}"
        yield f"           at {_first([f'{node.name} (#{node.position})' for node in nodes])}"
        if remedy:
            yield f"           {remedy}"
    yield from (f"Warning    {warning.message}" for warning in report.warnings)
    yield "Nothing was built. A compile also gives back what is wrong or, by default, no faster."


def _tensor(tensor: "Tensor") -> str:
    shape = " of unknown rank" if tensor.shape is None else f"[{', '.join(map(str, tensor.shape))}]"
    return f"{tensor.name}: {tensor.dtype}{shape}"


def _census(nodes: Sequence["Node"]) -> str:
    counts = Counter(node.op_type for node in nodes)
    return _first([f"{count} {op_type}" for op_type, count in counts.most_common()])


def _first(items: Sequence[str]) -> str:
    more = len(items) - _MOST_NAMES
    return ", ".join(items[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")


def _verdict(result: "Verification") -> Iterator[str]:
    host = result.environment
    yield f"Host       {host.processor}, {host.threads} thread(s), ONNX Runtime {host.onnxruntime_version}"
    yield f"Files      {result.files} match their checksums"
    yield f"Values     {result.values}, on {len(result.vectors)} test vector(s)"
    for vector in result.vectors:
        shapes = _first([f"{name} {list(shape)}" for name, shape in vector.input_shapes.items()])
        line = f"Vector     {shapes}: error {vector.max_error:.1e}, {vector.compiled_ms:,.3f} ms"
        if vector.speedup is not None:
            line += f"; the baseline takes {vector.original_ms:,.3f} ms ({vector.speedup:.2f}x)"
        yield line
    yield from (f"Warning    {warning.message}" for warning in result.warnings)
