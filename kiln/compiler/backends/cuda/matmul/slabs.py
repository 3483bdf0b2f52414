"""Fetches operands into slabs of shared memory, in a pipeline of cp.async copies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypeAlias

from tvm import tirx

from kiln.compiler.backends.cuda.emitter import DeviceEmitter
from kiln.compiler.backends.cuda.instructions import ROW_BYTES, ROW_CHUNKS
from kiln.compiler.backends.tir.builder import int64
from kiln.compiler.ir.dims import Dim
from kiln.compiler.ir.expr import Const, Expr, Load, When

Fetch: TypeAlias = Callable[[Dim, Dim], None]  # given a step and its slot
# One is being multiplied, and the one before may still be.
WGMMA_SLOTS_IN_USE = 2


def thread_rows(code: DeviceEmitter, rows: int) -> list[Dim]:
    """The rows of a slab in which this thread copies a chunk."""
    return [code.thread // ROW_CHUNKS + first for first in range(0, rows, code.threads // ROW_CHUNKS)]


def thread_chunk(code: DeviceEmitter) -> Dim:
    return code.name(code.thread % ROW_CHUNKS, ROW_CHUNKS)


def copy_slab(code: DeviceEmitter, slab: Dim, chunks: Sequence[Expr]) -> None:
    """`chunks` has the first element for each of `thread_rows`: a load, under conditions that give zeros."""
    for nth, chunk in enumerate(chunks):
        margins: list[Dim] = []
        while isinstance(chunk, When):
            margins.append(chunk.margin)
            chunk = chunk.then
        if isinstance(chunk, Load):
            source = code.address(chunk.tensor, chunk.index[0])
        else:
            assert isinstance(chunk, Const) and chunk.value == 0
            source, margins = code.address(next(iter(code.arrays)), 0), [-1]
        conditions = [tirx.GE(code.integer(margin), int64(0)) for margin in margins]
        is_inside = reduce(tirx.And, conditions, tirx.const(True, "bool"))
        rows = slab + nth * (code.threads // ROW_CHUNKS) * ROW_BYTES
        code.call("kiln::copy_chunk", code.int32(rows), source, is_inside)


def fetch_ahead(code: DeviceEmitter, steps: Dim, depth: int, fetch: Fetch, in_use: int = 1) -> None:
    """Starts part of what a pipeline's first steps fetch. It arrives with the first of them."""
    with code.loop(depth - in_use) as step:
        code.emit(code.block(lambda: _fetch_if_any(code, steps, depth, fetch, step)))


def pipeline(
    code: DeviceEmitter, steps: Dim, depth: int, fetch: Fetch, use: Fetch, fetch_rest: Fetch | None = None
) -> None:
    """Calls use(step, slot) for each step, with fetch(step, slot) running depth - 1 steps ahead.

    After `fetch_ahead`, `fetch_rest` completes the first steps.
    One barrier in a step is enough: it publishes this step's slot, and all warps have left the last one.
    """
    with code.loop(depth - 1) as step:
        code.emit(code.block(lambda: _fetch_group(code, steps, depth, fetch_rest or fetch, step)))
    with code.loop(steps) as step:
        code.call(f"kiln::await_copies<{depth - 2}>")
        _fetch_group(code, steps, depth, fetch, step + depth - 1)
        use(step, code.name(step % depth, depth))
    code.call("kiln::await_copies<0>")


def wgmma_pipeline(
    code: DeviceEmitter, steps: Dim, depth: int, fetch: Fetch, start: Fetch, fetch_rest: Fetch | None
) -> None:
    """As `pipeline`, but start(step, slot) publishes the slot, and its wgmmas run on into the next step.

    `steps` must be provably positive, or ptxas serialises the wgmmas.
    """
    ahead = depth - WGMMA_SLOTS_IN_USE
    with code.loop(ahead) as step:
        code.emit(code.block(lambda: _fetch_group(code, steps, depth, fetch_rest or fetch, step)))
    with code.pragma_loop(steps, unrolled=False) as step:
        code.call(f"kiln::await_own_copies<{ahead - 1}>")
        start(step, code.name(step % depth, depth))
        _fetch_group(code, steps, depth, fetch, step + ahead)
        code.call("kiln::await_multiplies<1>")
    code.call("kiln::await_multiplies<0>")


def _fetch_group(code: DeviceEmitter, steps: Dim, depth: int, fetch: Fetch, step: Dim) -> None:
    _fetch_if_any(code, steps, depth, fetch, step)
    code.call("kiln::commit_copies")


def _fetch_if_any(code: DeviceEmitter, steps: Dim, depth: int, fetch: Fetch, step: Dim) -> None:
    code.branch(steps - 1 - step, lambda: fetch(code.name(step, steps), code.name(step % depth, depth)))
