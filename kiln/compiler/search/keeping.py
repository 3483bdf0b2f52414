"""Time a build. With `keep: "faster"`, the partitions that do not win go back to ONNX Runtime."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import geometric_mean

from kiln.compiler.frontend.graph.model import Node
from kiln.compiler.frontend.partition import Reason
from kiln.compiler.measure import races
from kiln.compiler.measure.node_times import time_nodes
from kiln.compiler.measure.races import throughput
from kiln.compiler.measure.stopwatch import LEAST_SPEEDUP
from kiln.compiler.search.evaluation import Result
from kiln.spec.options import QUANTISED
from kiln.spec.report import Timing
from kiln.target import CPU, CUDA

log = logging.getLogger("kiln")

_FIRST_WITH_TF32 = 80  # Ampere
_TF32_GAIN = 4  # On an H100, whole models that are mostly products run 2.4 to 3.4 times as fast in it.


def timed(result: Result) -> Result:
    checker, built, stopwatch = result.checker, result.built, result.builder.stopwatch
    if not result.plan.groups and result.builder.options.precision not in QUANTISED:  # It is the original.
        return result
    device = checker.device if result.plan.groups else CPU  # With nothing compiled, it is a CPU model.
    timings = races.time_model(
        checker, built.directory, stopwatch, baseline_on=device, takes_provider=not result.provider_fault
    )
    if not result.plan.reasons:  # One partition is the whole model.
        return replace(result, timings=timings, partition_timings=timings[:1])
    by_partition = races.time_partitions(checker, built.directory, built.edges, stopwatch)
    return replace(result, timings=timings, partition_timings=by_partition)


def with_kernel_times(result: Result) -> Result:
    if not result.timings or not result.plan.groups:
        return result
    builder, reference, usual = result.builder, result.checker.reference, result.timings[0]
    times = races.time_kernels(reference, result.built.directory, builder.stopwatch)
    if result.plan.reasons:
        run_seconds = usual.original_ms / 1000 if usual.provider == CPU.provider else math.inf
        with builder.stopwatch.alone():
            result = replace(result, node_seconds=time_nodes(builder.graph, reference, run_seconds))
    return replace(result, kernel_seconds=times)


def too_slow(result: Result) -> dict[Node, Reason]:
    """The nodes to give back: those of the partitions that lose, or else all unless the whole model wins."""
    plan, timings = result.plan, result.timings
    if not plan.groups:
        return {}
    # One burst of noise can spoil a short race, so a partition has to lose in two, on fresh sessions.
    suspects = [n for n, timing in enumerate(result.partition_timings) if _loses(timing) and plan.reasons]
    slow: dict[Node, Reason] = {}
    for number, timing in zip(suspects, _time_again(result, suspects) if suspects else (), strict=True):
        if timing and _loses(timing):
            message = f"Compiled, its partition ran at {timing.speedup:.2f}x ONNX Runtime's speed."
            slow |= dict.fromkeys(plan.groups[number].nodes, _not_faster(message))
    speedup, words = _deciding_speedup(result)
    if slow or speedup >= LEAST_SPEEDUP:
        return slow
    measured = words or (f"ran at {_relative_speed(timings[0])}" if timings else "could not be timed")
    reason = _not_faster(f"Compiled, the model {measured}; keeping it takes {LEAST_SPEEDUP}x.")
    if _would_win_in_tf32(result):
        why = "That provider rounds the operands of float32 products to tf32, and Kiln does so only if asked."
        reason = replace(reason, message=f"{reason.message} {why}", remedy='Set precision to "tf32".')
    return dict.fromkeys(result.builder.graph.nodes, reason) | dict(plan.reasons)


def _would_win_in_tf32(result: Result) -> bool:
    """Whether the time of its float32 products is why it loses to a provider that multiplies in tf32."""
    builder, kernels = result.builder, result.built.kernels
    is_unfair = any(timing.provider == CUDA.provider for timing in result.timings)
    has_choice = builder.options.precision == "fp32" and builder.target.architecture >= _FIRST_WITH_TF32
    if not (is_unfair and has_choice and any(k.multiplies_float32 for each in kernels for k in each)):
        return False
    times = races.time_kernels(result.checker.reference, result.built.directory, builder.stopwatch)
    products = sum(
        seconds
        for number, steps in times.items()
        for kernel, seconds in zip(kernels[number], steps.seconds, strict=False)
        if kernel.multiplies_float32
    )
    usual = result.timings[0]
    return usual.original_ms >= LEAST_SPEEDUP * (usual.compiled_ms - 1000 * products * (1 - 1 / _TF32_GAIN))


def quantised_too_slow(result: Result) -> Reason | None:
    """Why int8 or int4 is dropped: even on ONNX Runtime alone, a quantised model may lose to the original."""
    timings, precision = result.timings, result.builder.options.precision
    if result.builder.target.device != CPU and not result.plan.groups:
        return _not_faster(
            f'In {precision}, nothing was kept on the GPU. Set keep to "all" to have it anyway.'
        )
    speedup, words = _deciding_speedup(result)
    if speedup >= LEAST_SPEEDUP:
        return None
    measured = words or (f"ran at {speedup:.2f}x the original's speed" if timings else "could not be timed")
    return _not_faster(f'In {precision}, the model {measured}. Set keep to "all" to have it anyway.')


def _deciding_speedup(result: Result) -> tuple[float, str | None]:
    """That at the usual shape. For a decoder it is the mean over both phases, and comes with their words."""
    speedups = [phase.speedup for phase in throughput(result.builder.graph, result.timings)]
    if len(speedups) < 2:
        return result.timings[0].speedup if result.timings else 0.0, None
    words = f"prefilled at {speedups[0]:.2f}x ONNX Runtime's speed and decoded at {speedups[1]:.2f}x"
    return geometric_mean(speedups), words


def _time_again(result: Result, numbers: Sequence[int]) -> Sequence[Timing | None]:
    built, stopwatch = result.built, result.builder.stopwatch
    edges = [built.edges[number] for number in numbers]
    return races.time_partitions(result.checker, built.directory, edges, stopwatch)


def _relative_speed(timing: Timing) -> str:
    where = " on its CUDA provider" if timing.provider == CUDA.provider else ""
    return f"{timing.speedup:.2f}x ONNX Runtime's speed{where}"


def _loses(timing: Timing | None) -> bool:
    return timing is not None and timing.speedup < 1


def _not_faster(message: str) -> Reason:
    log.info("%s", message)
    return Reason("not_faster", message, 'Set keep to "all".')
