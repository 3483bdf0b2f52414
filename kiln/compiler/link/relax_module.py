"""`format: "tvm"`: the scheduled kernels as a Relax function, for TVM's own runtime and thread pool."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import tvm
from tvm import ir, relax, tirx

from kiln.compiler import dims
from kiln.compiler.dims import Dim, Symbol
from kiln.compiler.fusion.fused import Fused, Schedule
from kiln.compiler.fusion.machine import machine_for
from kiln.compiler.link import toolchain
from kiln.compiler.program.expr import Tensor
from kiln.compiler.program.ops import Program, Requirement
from kiln.compiler.tir.builder import Tir, int64
from kiln.compiler.tir.emitter import Fault

# TVM's pool gives each thread an equal run of a parallel loop, so these divide well among most counts.
SHARES = 48
# TVM's default pipeline less its legalisation: the kernels are scheduled, and reshapes stay views.
_PASSES = (
    "ToNonDataflow",
    "RemovePurityChecking",
    "CallTIRRewrite",
    "StaticPlanBlockMemory",
    "LowerAllocTensor",
    "KillAfterLastUse",
    "LowerRuntimeBuiltin",
    "ComputePrimValue",
    "VMShapeLower",
    "AttachGlobalSymbol",
)
_NO_MEMORY = 1 << 8
_FAULTS = {
    _NO_MEMORY: "there is not enough memory for these shapes",
    Fault.INDEX_OUT_OF_BOUNDS: "an index in the data is out of bounds",
    Fault.DIVISION_BY_ZERO: "an integer division by zero",
}


def _size(dim: Dim, symbols: Mapping[Symbol, Tir]) -> Tir:
    total = int64(0)
    for atoms, factor in dims.parts(dim):
        term = int64(factor)
        for atom in atoms:
            term = term * (symbols[atom] if isinstance(atom, Symbol) else _compound(atom, symbols))
        total = total + term
    return total


def _compound(atom: dims.Atom, symbols: Mapping[Symbol, Tir]) -> Tir:
    assert isinstance(atom, dims.Binary)
    left, right = _size(atom.left, symbols), _size(atom.right, symbols)
    if atom.op == "div":
        return tirx.Select(
            right == 0, int64(0), tirx.floordiv(left, tirx.Select(right == 0, int64(1), right))
        )
    if atom.op == "stretch":
        return tirx.Select(left == 1, right, left)
    return {"min": tirx.min, "max": tirx.max}[atom.op](left, right)


def _require(condition: Tir, message: str) -> Tir:
    return tirx.AssertStmt(condition, ir.StringImm("ValueError"), [ir.StringImm(f"Kiln: {message}.")])


def _address(buffer: Tir) -> Tir:
    return tirx.call_extern("int64", "kiln_address", tirx.address_of(tirx.BufferLoad(buffer, [int64(0)])))


def _launcher(
    kernel: Fused, name: str, symbols: Sequence[Symbol], requirements: Sequence[Requirement]
) -> Tir:
    """Runs all of a kernel's tasks. It takes the tensors read, the symbols, then the tensors written."""
    sizes = {symbol: tirx.Var(f"size{number}", "int64") for number, symbol in enumerate(symbols)}
    buffers = {
        parameter: tirx.decl_buffer((tirx.Var("length", "int64"),), parameter.dtype, layout=None)
        for parameter in kernel.parameters
    }
    values = [*map(_address, buffers.values()), *(sizes[symbol] for symbol in kernel.symbols)]
    table = tirx.decl_buffer((int64(len(values)),), "int64", scope="local", layout=None)
    faults = tirx.decl_buffer((int64(1),), "int32", scope="local", layout=None)
    scratch, flags = tirx.Var("scratch", "int64"), tirx.Var("flags", "int32")
    first, none = [int64(0)], tirx.IntImm("int32", 0)

    share, task = tirx.Var("share", "int64"), tirx.Var("task", "int64")
    tasks = _size(kernel.tasks, sizes)
    start = tasks * share // SHARES
    count = tasks * (share + 1) // SHARES - start
    call = tirx.Evaluate(tirx.call_extern("int32", name, _address(table), start + task, scratch))
    run = [
        tirx.For(task, int64(0), count, tirx.ForKind.SERIAL, call),
        tirx.Bind(flags, tirx.call_extern("int32", "kiln_scratch_free", scratch)),
        tirx.IfThenElse(flags != 0, tirx.BufferStore(faults, flags, first), None),
    ]
    give_up = tirx.BufferStore(faults, tirx.IntImm("int32", _NO_MEMORY), first)
    allocate = tirx.Bind(
        scratch, tirx.call_extern("int64", "kiln_scratch_new", _size(kernel.scratch_bytes, sizes))
    )
    each_share = tirx.SeqStmt([allocate, tirx.IfThenElse(scratch != 0, tirx.SeqStmt(run), give_up)])
    launch = tirx.For(
        share, int64(0), int64(SHARES), tirx.ForKind.PARALLEL, tirx.IfThenElse(count > 0, each_share, None)
    )
    body = [
        *(_require(_size(each.zero, sizes) == 0, each.message) for each in requirements),
        tirx.AllocBuffer(table),
        tirx.AllocBuffer(faults),
        *(tirx.BufferStore(table, value, [int64(slot)]) for slot, value in enumerate(values)),
        tirx.BufferStore(faults, none, first),
        tirx.IfThenElse(_size(kernel.work, sizes) > 0, launch, None),
        *(_require(tirx.BufferLoad(faults, first) & int(flag) == 0, text) for flag, text in _FAULTS.items()),
    ]
    written = {stage.output for stage in kernel.stages}
    read, results = ([b for p, b in buffers.items() if (p in written) == side] for side in (False, True))
    return tirx.PrimFunc([*read, *sizes.values(), *results], tirx.SeqStmt(body))


def _range_requirement(symbol: Symbol) -> Requirement:
    # A plain symbol of the same name, because the algebra takes a symbol's own bounds for granted.
    free = Symbol(symbol.name).dim
    outside = dims.maximum(symbol.low - free, 0) + dims.maximum(free - symbol.high, 0)
    return Requirement(outside, f"a size is outside the range {symbol.low}..{symbol.high} of the shape hints")


def relax_module(program: Program, schedule: Schedule, name_of: Callable[[Fused], str]) -> Tir:
    symbols = dims.symbols(size for tensor in program.inputs.values() for size in tensor.shape)
    sizes = {symbol: tirx.Var(f"size{number}", "int64") for number, symbol in enumerate(symbols)}
    unbounded = {Symbol(s.name): size for s, size in sizes.items() if Symbol(s.name) != s}
    checks = (*map(_range_requirement, symbols), *program.requirements)

    def shape(sides: Sequence[Dim]) -> list[Tir]:
        return [_size(side, sizes) for side in sides]

    inputs = [
        relax.Var(name, relax.TensorType(shape(t.shape), t.dtype)) for name, t in program.inputs.items()
    ]
    builder, launchers = relax.BlockBuilder(), {}
    with builder.function("main", inputs):
        with builder.dataflow():
            held: dict[Tensor, Tir] = {
                buffer: builder.emit(relax.op.reshape(given, shape(buffer.shape)))
                for buffer, given in zip(schedule.inputs, inputs, strict=True)
            }
            for buffer, pack in schedule.constants.items():
                held[buffer] = relax.const(np.ascontiguousarray(pack()).reshape(-1))
            for number, call in enumerate(schedule.calls):
                name, passed = name_of(call.kernel), sizes | unbounded
                if (name, number == 0) not in launchers:
                    function = _launcher(call.kernel, name, list(passed), checks if number == 0 else ())
                    launchers[name, number == 0] = builder.add_func(function, f"launch{number}")
                results = [buffer for buffer in call.buffers if buffer not in held]
                arguments = [*(held[buffer] for buffer in call.buffers if buffer in held), *passed.values()]
                types = [relax.TensorType(shape(buffer.shape), buffer.dtype) for buffer in results]
                made = builder.emit(relax.call_tir(launchers[name, number == 0], arguments, types))
                held |= {buffer: made[i] if len(results) > 1 else made for i, buffer in enumerate(results)}
            ports = zip(schedule.outputs, program.outputs.values(), strict=True)
            outputs = [relax.op.reshape(held[buffer], shape(tensor.shape)) for buffer, tensor in ports]
            result = builder.emit_output(outputs[0] if len(outputs) == 1 else relax.Tuple(outputs))
        builder.emit_func_output(result)
    return builder.get()


def export(module: Tir, kernels: Sequence[Path], target: str, path: Path) -> None:
    machine = machine_for(target)
    llvm = tvm.target.Target({"kind": "llvm", "mtriple": machine.triple, "mcpu": machine.cpu})

    passes = tvm.transform.Sequential([getattr(relax.transform, name)() for name in _PASSES])

    def link(output: str, objects: Sequence[str]) -> None:
        helper = toolchain.HOST_SOURCES / "tvm" / "launch.c"
        toolchain.zig_cc(target, ["-shared", "-s", helper, *objects, *kernels, "-lm", "-o", output])

    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        relax.build(module, llvm, relax_pipeline=passes).export_library(
            str(path), fcompile=link, workspace_dir=folder
        )
