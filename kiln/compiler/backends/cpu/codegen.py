"""Writes a kernel as a TIR function and compiles it with TVM's LLVM backend."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import tvm
from tvm import ir, tirx

from kiln.compiler.backends.cpu.attention.online_softmax import write_attention
from kiln.compiler.backends.cpu.attention.row_attention import write_row_attention
from kiln.compiler.backends.cpu.attention.tiling import AttentionKernel, RowAttentionKernel
from kiln.compiler.backends.cpu.emitter import CpuEmitter
from kiln.compiler.backends.cpu.forests.tiling import ForestKernel
from kiln.compiler.backends.cpu.forests.walking import ForestWriter
from kiln.compiler.backends.cpu.instructions import with_definitions
from kiln.compiler.backends.cpu.kernel import Kernel
from kiln.compiler.backends.cpu.loops import write_loops
from kiln.compiler.backends.cpu.matmul.block_panels import BlockPanels
from kiln.compiler.backends.cpu.matmul.block_tiles import BlockWriter
from kiln.compiler.backends.cpu.matmul.bundles import write_bundle
from kiln.compiler.backends.cpu.matmul.panels import PanelContraction
from kiln.compiler.backends.cpu.matmul.tiles import ContractionWriter, TaskShare, divide_rows
from kiln.compiler.backends.tir.builder import Span, Tir, int64, nth_block
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Axis, Dim
from kiln.target.record import LINUX


def prim_func(kernel: Kernel, name: str, os: str = LINUX) -> Tir:
    """The function has a C signature: the host has checked every size, once for each shape."""
    code, split = CpuEmitter(kernel.machine), kernel.split
    arguments, task, scratch = (tirx.Var(label, "int64") for label in ("arguments", "task", "scratch"))
    table = code.array_at(arguments, "int64")
    values = (tirx.BufferLoad(table, [int64(slot)]) for slot in itertools.count())
    for parameter in kernel.parameters:
        code.declare(parameter, next(values))
    for size in kernel.sizes:
        code.known[dims.as_atom(size)] = code.bind(next(values))

    task_axis = Axis("task", kernel.tasks)
    code.known[task_axis] = task
    place = zip(dims.unravel(task_axis.dim, split.grid), split.grid, strict=True)
    *outer, row_block, panel_block = (code.name(position, extent) for position, extent in place)
    addresses = [tirx.Add(scratch, code.integer(at)) for at in kernel.scratch_offsets]
    if isinstance(kernel, AttentionKernel):
        write_attention(code, kernel, outer, nth_block(row_block, split.block_tiles, split.tiles), addresses)
    elif isinstance(kernel, RowAttentionKernel):
        write_row_attention(code, kernel, outer, Span(row_block, 1), addresses[0])
    elif isinstance(kernel, ForestKernel):
        ForestWriter(code, kernel, row_block, addresses).write()
    else:
        _write_stages(code, kernel, outer, row_block, panel_block, addresses)
    code.save_faults(scratch)
    code.emit(tirx.Return(tirx.IntImm("int32", 0)))

    dots = kernel.machine.instruction("bfloat16"), kernel.machine.instruction("int8")
    body = with_definitions(code.finish(), *dots, kernel.machine.lanes)
    function = tirx.PrimFunc([arguments, task, scratch], body, ir.PrimType("int32"))
    return function.with_attr({"global_symbol": name, "target": _target(kernel, os), "calling_conv": 0})


def _write_stages(
    code: CpuEmitter,
    kernel: Kernel,
    outer: Sequence[Dim],
    row_block: Dim,
    panel_block: Dim,
    addresses: Sequence[Tir],
) -> None:
    split = kernel.split
    row_tiles = divide_rows(code, split)
    tiles = nth_block(row_block, split.block_tiles, split.tiles)
    top = row_tiles.start(tiles.start)
    rows = Span(top, row_tiles.start(tiles.start + tiles.count) - top)

    *private, partial_sums, zeros, widened, _ = addresses
    for tensor, address in zip(kernel.private, private, strict=True):
        # Shifted, so that the tensor's own offsets of this block's rows land in the scratch memory.
        skipped = dims.ravel((*outer, top), split.rows) * kernel.row_bytes(tensor)
        code.declare(tensor, tirx.Sub(address, code.integer(skipped)))
    panels = nth_block(panel_block, split.block_panels, split.panels) if split.block_panels else None
    for stage in kernel.stages:
        if isinstance(stage.core, PanelContraction):
            room = widened if kernel.widened_bytes(stage.core) else None
            block = TaskShare(outer, tiles, panels, partial_sums, zeros, room)
            writer = BlockWriter if isinstance(stage.core, BlockPanels) else ContractionWriter
            if stage.bundles:
                write_bundle(code, writer, stage, split, block)
            else:
                code.emit(code.block(writer(code, stage, split, row_tiles, block).write))
        else:
            spans = [*(Span(position, 1) for position in outer), rows]
            code.emit(code.block(partial(write_loops, code, stage, spans)))


def _target(kernel: Kernel, os: str) -> tvm.target.Target:
    machine = kernel.machine
    extensions = [f"+{name}" for name in machine.extensions]
    triple = machine.target.on(os).llvm_triple
    settings = {"kind": "llvm", "mtriple": triple, "mcpu": machine.cpu, "mattr": extensions}
    if isinstance(kernel, ForestKernel):  # LLVM would join its scalar walks into gathers, at half the speed.
        settings["cl-opt"] = ["-slp-threshold:int=1000000"]
    return tvm.target.Target(settings)


def write_object(kernel: Kernel, name: str, path: Path, os: str = LINUX) -> None:
    # The function is already flat, unrolled and vectorised, so TVM's passes have nothing to do.
    module = tvm.IRModule({name: prim_func(kernel, name, os)})
    tvm.get_global_func("target.build.llvm")(module, _target(kernel, os)).write_to_file(str(path), "o")
