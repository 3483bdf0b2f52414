"""Writes device kernels as TIR functions, which TVM prints as CUDA C++."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import tvm
from tvm import ir, tirx

from kiln.compiler.backends.cuda.attention.flash import AttentionWriter
from kiln.compiler.backends.cuda.attention.tiling import FlashAttention
from kiln.compiler.backends.cuda.attention.warpgroups import WarpgroupAttentionWriter
from kiln.compiler.backends.cuda.block_weights.gemv import BlockGemv, GemvWriter
from kiln.compiler.backends.cuda.emitter import DeviceEmitter
from kiln.compiler.backends.cuda.kernel import DeviceKernel
from kiln.compiler.backends.cuda.matmul.gemm import write_gemm
from kiln.compiler.backends.cuda.matmul.plain import write_plain
from kiln.compiler.backends.cuda.matmul.tiling import Gemm
from kiln.compiler.backends.cuda.rows import write_results, write_rows
from kiln.compiler.backends.cuda.wgmma import wgmma_definitions
from kiln.compiler.backends.tir.builder import Tir, pointer_type
from kiln.compiler.backends.tir.results import Point
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Axis, Dim
from kiln.compiler.ir.stages import Contraction, Stage

_HEADERS = ("memory.cuh", "instructions.cuh", "warp_tile.cuh", "attention.cuh", "block_weights.cuh")
_WGMMA_HEADERS = ("warpgroup.cuh", "warpgroup_attention.cuh")


def prim_func(kernel: DeviceKernel, name: str) -> Tir:
    code = DeviceEmitter(kernel.threads, converts_bfloat16=kernel.architecture.is_ampere_or_later)
    faults = tirx.Var("faults", pointer_type("int32"))
    pointers = [tirx.Var(f"buffer{n}", pointer_type(each.dtype)) for n, each in enumerate(kernel.parameters)]
    sizes = [tirx.Var(f"size{n}", "int64") for n in range(len(kernel.symbols))]
    for parameter, pointer in zip(kernel.parameters, pointers, strict=True):
        code.arrays[parameter] = code.array_behind(pointer, parameter.dtype)
    code.known.update(zip(kernel.symbols, sizes, strict=True))
    block = Axis("block", kernel.tasks)
    launch = {"threadIdx.x": (code.thread_axis, kernel.threads), "blockIdx.x": (block, 2**31 - 1)}
    indices = {tag: tirx.Var(axis.name, "int32") for tag, (axis, _) in launch.items()}
    code.known.update({axis: tirx.Cast("int64", indices[tag]) for tag, (axis, _) in launch.items()})

    code.unchanging.update(kernel.read_only)
    code.call("kiln::let_next_kernel_start")
    if not isinstance(kernel.stages[0].core, Gemm | BlockGemv):  # A product first fetches its weights.
        code.call("kiln::await_previous_kernel")
    if kernel.grids:
        _write_tiled(code, list(zip(kernel.stages, kernel.grids, strict=True)), block.dim)
    elif kernel.rows is None:
        write_results(code, kernel.stages[0], block.dim)
    else:
        write_rows(code, kernel.stages, kernel.rows, kernel.rows_in_a_block, kernel.private, block.dim)
    code.save_faults(faults)

    body = code.finish()
    for tag, (_, extent) in launch.items():
        bound = tirx.IterVar(ir.Range(0, extent), indices[tag], tirx.IterVar.ThreadIndex, tag)
        body = tirx.AttrStmt(bound, "thread_extent", tirx.IntImm("int32", extent), body)
    attributes = {"global_symbol": name, "calling_conv": int(ir.CallingConv.DEVICE_KERNEL_LAUNCH)}
    if blocks := kernel.resident_blocks:
        attributes["tirx.launch_bounds_min_blocks_per_sm"] = blocks
    return tirx.PrimFunc([faults, *pointers, *sizes], body).with_attr(attributes)


def _with_restrict(source: str, kernels: Mapping[str, DeviceKernel]) -> str:
    """Marks only what nothing writes meanwhile, where TVM would mark all its pointers or none.

    `__restrict__` lets nvcc move a load above a barrier, and so above another thread's store.
    """

    def signature(found: re.Match[str]) -> str:
        kernel = kernels[found[1]]
        read_only = "|".join(str(kernel.parameters.index(each)) for each in kernel.read_only)
        return re.sub(rf"\* (?=buffer(?:{read_only})\b)", "* __restrict__ ", found[0])

    return re.sub(rf"\b({'|'.join(kernels)})\(.*\)", signature, source) if kernels else source


def _write_tiled(code: DeviceEmitter, stages: list[tuple[Stage, dict[Axis, Dim]]], block: Dim) -> None:
    (stage, grid), *others = stages
    count, extents = dims.product(grid.values()), list(grid.values())

    def first() -> None:
        place = zip(grid, dims.unravel(code.name(block, count), extents), extents, strict=True)
        point: Point = {axis: code.name(at, extent) for axis, at, extent in place}
        if isinstance(stage.core, Gemm):
            write_gemm(code, stage, stage.core, point)
        elif isinstance(stage.core, FlashAttention):
            writer = WarpgroupAttentionWriter if stage.core.tile.uses_wgmma else AttentionWriter
            writer(code, stage, stage.core, point).write()
        elif isinstance(stage.core, BlockGemv):
            GemvWriter(code, stage, stage.core, point).write()
        else:
            assert isinstance(stage.core, Contraction)
            write_plain(code, stage, stage.core, point)

    code.branch(count - 1 - block if others else 0, first, partial(_write_tiled, code, others, block - count))


def cuda_source(kernels: Mapping[str, DeviceKernel], architecture: str) -> str:
    target = tvm.target.Target({"kind": "cuda", "arch": architecture})
    module = tvm.IRModule(
        {name: prim_func(kernel, name).with_attr("target", target) for name, kernel in kernels.items()}
    )
    printed = str(tvm.get_global_func("target.build.cuda")(module, target).inspect_source("cuda"))
    preamble, *functions = _with_restrict(printed, kernels).partition('extern "C"')
    return preamble + with_headers("".join(functions))


def with_headers(functions: str) -> str:
    wgmmas = wgmma_definitions(functions)
    names = _HEADERS + _WGMMA_HEADERS if wgmmas else _HEADERS
    headers = "".join(Path(__file__).with_name(name).read_text() for name in names)
    return f"// Kiln's device code\n#include <math.h>\n#include <string.h>\n{headers}{wgmmas}{functions}"
