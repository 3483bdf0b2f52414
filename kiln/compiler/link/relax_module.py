"""`format: "tvm"`: the scheduled kernels as a Relax function, for TVM's own runtime and thread pool."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax, tirx

from kiln.compiler.backends.cpu.machine import MACHINES
from kiln.compiler.backends.tir.builder import Tir, int64
from kiln.compiler.backends.tir.emitter import FaultFlag
from kiln.compiler.fusion.fused import Fused, Repetition, Schedule
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Symbol
from kiln.compiler.ir.expr import Tensor
from kiln.compiler.ir.program import ITERATION, THREADS, Program, Requirement
from kiln.compiler.link import toolchain
from kiln.target import Target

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
    FaultFlag.INDEX_OUT_OF_BOUNDS: "an index in the data is out of bounds",
    FaultFlag.DIVISION_BY_ZERO: "an integer division by zero",
}


def _size(dim: Dim, symbols: Mapping[Any, Tir]) -> Tir:
    total = int64(0)
    for atoms, factor in dims.parts(dim):
        term = int64(factor)
        for atom in atoms:
            term = term * (symbols[atom] if atom in symbols else _compound(atom, symbols))
        total = total + term
    return total


def _with_named_sizes(used: Sequence[Dim], known: dict[Any, Tir]) -> Iterator[Tir]:
    """Stores each in a variable, which it adds to `known`. Spelled out, they grow exponentially."""
    for atom in (atom for dim in used for atom in dims.atoms_in(dim)):
        if isinstance(atom, dims.Named) and atom not in known:
            yield from _with_named_sizes([atom.value], known)
            variable = tirx.decl_buffer((int64(1),), "int64", scope="local", layout=None)
            yield tirx.AllocBuffer(variable)
            yield tirx.BufferStore(variable, _size(atom.value, known), [int64(0)])
            known[atom] = tirx.BufferLoad(variable, [int64(0)])


def _compound(atom: dims.Atom, symbols: Mapping[Any, Tir]) -> Tir:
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


def _launch(kernel: Fused, name: str, buffers: Sequence[Tir], symbols: Mapping[Symbol, Tir]) -> list[Tir]:
    """Runs all of a kernel's tasks."""
    sizes = dict(symbols)
    named = list(_with_named_sizes([*kernel.sizes, kernel.tasks, kernel.scratch_bytes], sizes))
    values = [*map(_address, buffers), *(_size(size, sizes) for size in kernel.sizes)]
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
    return [
        *named,
        tirx.AllocBuffer(table),
        tirx.AllocBuffer(faults),
        *(tirx.BufferStore(table, value, [int64(slot)]) for slot, value in enumerate(values)),
        tirx.BufferStore(faults, none, first),
        tirx.IfThenElse(_size(kernel.work, sizes) > 0, launch, None),
        *(_require(tirx.BufferLoad(faults, first) & int(flag) == 0, text) for flag, text in _FAULTS.items()),
    ]


def _launcher(
    run: Repetition,
    names: Sequence[str],
    given: Collection[Tensor],
    symbols: Sequence[Symbol],
    requirements: Sequence[Requirement],
    threads: int,
) -> Tir:
    """Makes a run's calls. It takes the `given` tensors, the symbols, then the run's other tensors."""
    sizes = {symbol: tirx.Var(f"size{number}", "int64") for number, symbol in enumerate(symbols)}
    buffers = {
        buffer: tirx.decl_buffer((tirx.Var("length", "int64"),), buffer.dtype, layout=None)
        for buffer in run.buffers
    }
    iteration, steps = tirx.Var("iteration", "int64"), []
    for call, name in zip(run.calls, names, strict=True):
        known = sizes | {ITERATION: iteration, THREADS: int64(threads)}
        steps += _launch(call.kernel, name, [buffers[b] for b in call.buffers], known)
    loop = tirx.For(
        iteration, int64(0), _size(run.iterations, sizes), tirx.ForKind.SERIAL, tirx.SeqStmt(steps)
    )
    checks = [_require(_size(each.zero, sizes) == 0, each.message) for each in requirements]
    read, results = ([b for t, b in buffers.items() if (t in given) == side] for side in (True, False))
    return tirx.PrimFunc(
        [*read, *sizes.values(), *results], tirx.SeqStmt([*checks, loop]) if checks else loop
    )


def _written(run: Repetition) -> set[Tensor]:
    return {
        buffer
        for call in run.calls
        for buffer, parameter in zip(call.buffers, call.kernel.parameters, strict=True)
        if any(stage.output is parameter for stage in call.kernel.stages)
    }


def _range_requirement(symbol: Symbol) -> Requirement:
    # An unbounded symbol of the same name, because the algebra takes a symbol's own bounds for granted.
    free = Symbol(symbol.name).dim
    outside = dims.maximum(symbol.low - free, 0) + dims.maximum(free - symbol.high, 0)
    remainder = free % symbol.step
    sizes = f"{symbol.low}..{symbol.high}{symbol.steps_text}"
    return Requirement(outside + remainder, f"a size is outside the range {sizes} of the shape hints")


def relax_module(program: Program, schedule: Schedule, name_of: Callable[[Fused], str], threads: int) -> Tir:
    main = _Main(program, name_of, threads)
    builder, held = main.builder, main.held
    inputs = [relax.Var(name, main.type_of(tensor)) for name, tensor in program.inputs.items()]
    with builder.function("main", inputs):
        with builder.dataflow():
            for buffer, given in zip(schedule.inputs, inputs, strict=True):
                held[buffer] = builder.emit(relax.op.reshape(given, main.shape_of(buffer)))
            for buffer, pack in schedule.constants.items():
                held[buffer] = relax.const(np.ascontiguousarray(pack()).reshape(-1))
            for number, run in enumerate(schedule.runs):
                main.launch(number, run)
            ports = zip(schedule.outputs, program.outputs.values(), strict=True)
            outputs = [relax.op.reshape(held[buffer], main.shape_of(tensor)) for buffer, tensor in ports]
            result = builder.emit_output(outputs[0] if len(outputs) == 1 else relax.Tuple(outputs))
        builder.emit_func_output(result)
    return builder.get()


class _Main:
    """The function that is being written. Its first launch also checks the sizes."""

    def __init__(self, program: Program, name_of: Callable[[Fused], str], threads: int) -> None:
        self.builder = relax.BlockBuilder()
        self.held: dict[Tensor, Tir] = {}  # the Relax value of each buffer so far
        self._name_of, self._threads = name_of, threads
        self._launchers: dict[int | str, Tir] = {}
        symbols = dims.symbols(size for tensor in program.inputs.values() for size in tensor.shape)
        self._checks = (*map(_range_requirement, symbols), *program.requirements)
        sizes = {symbol: tirx.Var(f"size{number}", "int64") for number, symbol in enumerate(symbols)}
        self._sizes = sizes | {Symbol(s.name): size for s, size in sizes.items()}  # as the checks spell them

    def shape_of(self, tensor: Tensor) -> list[Tir]:
        return [_size(side, self._sizes) for side in tensor.shape]

    def type_of(self, tensor: Tensor) -> Tir:
        return relax.TensorType(self.shape_of(tensor), tensor.dtype)

    def launch(self, number: int, run: Repetition) -> None:
        builder, held = self.builder, self.held
        names = [self._name_of(call.kernel) for call in run.calls]
        given = [buffer for buffer in run.buffers if buffer in held]
        # A loop goes on with the history that an earlier call began.
        continued = [buffer for buffer in given if buffer in _written(run)]
        # Plain calls of one kernel share a launcher.
        key = number if continued or number == 0 or run.iterations != 1 else names[0]
        if key not in self._launchers:
            checks = self._checks if number == 0 else ()
            function = _launcher(run, names, given, list(self._sizes), checks, self._threads)
            self._launchers[key] = builder.add_func(function, f"launch{number}")
        results = [*continued, *(buffer for buffer in run.buffers if buffer not in held)]
        arguments = [*(held[buffer] for buffer in given), *self._sizes.values()]
        types = list(map(self.type_of, results))
        if continued:
            places = [given.index(buffer) if buffer in given else -1 for buffer in results]
            made = builder.emit(relax.call_tir_inplace(self._launchers[key], arguments, places, types))
        else:
            made = builder.emit(relax.call_tir(self._launchers[key], arguments, types))
        held |= {buffer: made[i] if len(results) > 1 else made for i, buffer in enumerate(results)}


def export(module: Tir, kernels: Sequence[Path], target: Target, path: Path) -> None:
    llvm = tvm.target.Target({"kind": "llvm", "mtriple": target.triple, "mcpu": MACHINES[target.name].cpu})

    passes = tvm.transform.Sequential([getattr(relax.transform, name)() for name in _PASSES])

    def link(output: str, objects: Sequence[str]) -> None:
        helper = toolchain.HOST_SOURCES / "tvm" / "launch.c"
        toolchain.zig_cc(target, ["-shared", "-s", helper, *objects, *kernels, "-lm", "-o", output])

    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        relax.build(module, llvm, relax_pipeline=passes).export_library(
            str(path), fcompile=link, workspace_dir=folder
        )
