"""Where an artifact's time goes on this host, kernel by kernel."""

from pathlib import Path
from typing import NamedTuple

from kiln.artifact import locate
from kiln.base.errors import ArtifactError, InvalidTargetError, VerificationError
from kiln.compiler.check.original.runner import LOAD_SECONDS, RUN_SECONDS
from kiln.compiler.commands.verify import read_report, runnable_manifest
from kiln.compiler.measure.kernel_times import PartitionTimes, Sharing, partition_times, step_sharing
from kiln.compiler.measure.roofs import measure_roofs
from kiln.compiler.measure.stopwatch import HOST_STOPWATCH, Stopwatch
from kiln.compiler.output.vectors import read_usual_inputs
from kiln.compiler.support.disposable import Failure, attempt
from kiln.spec.report import FallbackNode, KernelCall, Record
from kiln.target import Target, can_run, core_count, gpu_for, processor_name

_SECONDS = 2.0


class KernelProfile(Record):
    """All the calls of one kernel in a run of the model."""

    name: str
    family: str
    op_types: tuple[str, ...]
    calls: int
    milliseconds: float
    gflops: float
    roof: str  # "fma" or "memory", whichever the kernel is nearer to
    share_of_roof: float
    # On a CPU: a call's tasks, the threads that share them, and the average thread's over the busiest one's.
    tasks: int | None = None
    threads: int | None = None
    balance: float | None = None


class Profile(Record):
    processor: str
    gpu: str | None = None  # Its roofs follow from its clocks, and leave out tensor cores.
    threads: int
    timed_threads: int  # no more than this host has cores
    peak_gflops: float
    memory_gigabytes_per_second: float
    kernels: tuple[KernelProfile, ...]  # the slowest first
    onnxruntime_nodes: tuple[FallbackNode, ...] = ()  # as timed in the original, the slowest first


class _Step(NamedTuple):
    """A call in the report, with its totals in one run of the model."""

    call: KernelCall
    repeats: int
    seconds: float
    flops: int


def profile_artifact(
    directory: Path, threads: int | None = None, stopwatch: Stopwatch = HOST_STOPWATCH
) -> Profile:
    """Runs the artifact at its usual shape. This forks."""
    where, team = locate(directory), threads or core_count()
    requires, report = runnable_manifest(where).requires, read_report(where)
    target = Target.named(report.target or requires.target)
    if not can_run(target):
        raise InvalidTargetError(
            f"The report lists the kernels of {target}. Profile on a host that runs that level."
        )
    gpu, timed_threads = gpu_for(target), min(team, core_count())
    if (feeds := read_usual_inputs(where)) is None:
        raise ArtifactError(
            "The artifact holds no inputs of its usual shape: they were your samples, too large, "
            "or not tensors. Compile it with shape hints in place of samples to profile it."
        )

    def measure() -> tuple[tuple[float, float], dict[int, PartitionTimes], dict[int, list[Sharing]]]:
        roofs = (gpu.peak_flops, gpu.peak_bytes_per_second) if gpu else measure_roofs(target, timed_threads)
        sharing = {} if gpu else step_sharing(where, feeds, team, target.name)
        return roofs, partition_times([where], feeds, timed_threads, _SECONDS, level=target.name)[0], sharing

    with stopwatch.alone():
        measured = attempt(measure, LOAD_SECONDS + RUN_SECONDS)
    if isinstance(measured, Failure):
        raise VerificationError(f"The artifact could not be profiled: {measured.message}.")
    (peak, bandwidth), times, sharing = measured
    op_types = {node.name: node.op_type for partition in report.partitions for node in partition.nodes}
    calls: dict[str, list[_Step]] = {}
    shared: dict[str, Sharing] = {}
    for number, partition in enumerate(report.partitions):
        shared |= zip((call.kernel for call in partition.calls), sharing.get(number, ()), strict=False)
        if (own := times.get(number)) is None:  # It is in a branch that these inputs do not take.
            continue
        # The last steps may be for unequal sizes under one name, and are not in the report.
        for call, repeats, seconds in zip(partition.calls, own.calls, own.seconds, strict=False):
            if not call.idle:
                calls.setdefault(call.kernel, []).append(_Step(call, repeats, seconds, call.flops * own.runs))

    def summed(steps: list[_Step]) -> KernelProfile:
        call, seconds = steps[0].call, max(sum(step.seconds for step in steps), 1e-9)
        repeats = sum(step.repeats for step in steps)
        flops, traffic = sum(step.flops for step in steps) / seconds, call.bytes * repeats / seconds
        share, roof = max((flops / peak, "fma"), (traffic / bandwidth, "memory"))
        division = shared.get(call.kernel)
        return KernelProfile(
            name=call.kernel,
            family=call.family,
            op_types=tuple(dict.fromkeys(op_types[name] for name in call.nodes if name in op_types)),
            calls=repeats,
            milliseconds=1e3 * seconds,
            gflops=flops / 1e9,
            roof=roof,
            share_of_roof=share,
            tasks=division.tasks if division else None,
            threads=division.threads if division else None,
            balance=division.balance if division else None,
        )

    timed_nodes = (node for node in report.fallback_nodes if node.milliseconds)
    return Profile(
        processor=processor_name(),
        gpu=gpu.name if gpu else None,
        threads=team,
        timed_threads=timed_threads,
        peak_gflops=peak / 1e9,
        memory_gigabytes_per_second=bandwidth / 1e9,
        kernels=tuple(sorted(map(summed, calls.values()), key=lambda kernel: -kernel.milliseconds)),
        onnxruntime_nodes=tuple(sorted(timed_nodes, key=lambda node: -(node.milliseconds or 0))),
    )
