"""Writes device kernels as TIR functions, which TVM prints as CUDA C++."""

from __future__ import annotations

from collections.abc import Mapping

import tvm
from tvm import ir, tirx

from kiln.compiler.cuda.emitter import DeviceEmitter
from kiln.compiler.cuda.kernel import THREADS, DeviceKernel
from kiln.compiler.cuda.rows import write_results, write_rows
from kiln.compiler.cuda.tiles import write_contraction
from kiln.compiler.dims import Axis
from kiln.compiler.fusion.stages import Contraction
from kiln.compiler.tir.builder import Tir


def prim_func(kernel: DeviceKernel, name: str) -> Tir:
    code = DeviceEmitter()
    count = 1 + len(kernel.parameters) + len(kernel.symbols)
    faults, *values = arguments = [tirx.Var(f"argument{slot}", "int64") for slot in range(count)]
    for parameter in kernel.parameters:
        code.declare(parameter, values.pop(0))
    code.known.update(zip(kernel.symbols, values, strict=True))
    block, thread = Axis("block", kernel.tasks), Axis("thread", THREADS)
    launch = {"threadIdx.x": (thread, THREADS), "blockIdx.x": (block, 2**31 - 1)}
    indices = {tag: tirx.Var(axis.name, "int32") for tag, (axis, _) in launch.items()}
    code.known.update({axis: tirx.Cast("int64", indices[tag]) for tag, (axis, _) in launch.items()})

    first = kernel.stages[0]
    if isinstance(first.core, Contraction):
        write_contraction(code, first, block.dim, thread.dim)
    elif kernel.rows is None:
        write_results(code, first, block.dim, thread.dim)
    else:
        write_rows(code, kernel.stages, kernel.rows, block.dim, thread.dim)
    code.save_faults(faults)

    body = code.finish()
    for tag, (_, extent) in launch.items():
        bound = tirx.IterVar(ir.Range(0, extent), indices[tag], tirx.IterVar.ThreadIndex, tag)
        body = tirx.AttrStmt(bound, "thread_extent", tirx.IntImm("int32", extent), body)
    attributes = {"global_symbol": name, "calling_conv": int(ir.CallingConv.DEVICE_KERNEL_LAUNCH)}
    return tirx.PrimFunc(arguments, body).with_attr(attributes)


def cuda_source(kernels: Mapping[str, DeviceKernel], architecture: str) -> str:
    target = tvm.target.Target({"kind": "cuda", "arch": architecture})
    module = tvm.IRModule(
        {name: prim_func(kernel, name).with_attr("target", target) for name, kernel in kernels.items()}
    )
    return str(tvm.get_global_func("target.build.cuda")(module, target).inspect_source("cuda"))
