"""Turns a program's ops into stages over flat buffers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from kiln.compiler import dims
from kiln.compiler.dims import Atom, Dim
from kiln.compiler.fusion import layout
from kiln.compiler.fusion.buffers import Array, Buffers, Order
from kiln.compiler.fusion.conv import conv_stages
from kiln.compiler.fusion.epilogues import fuse_epilogues
from kiln.compiler.fusion.inlining import choose_inlined
from kiln.compiler.fusion.machine import Tuning
from kiln.compiler.fusion.matmul import as_reduction, is_worth_tiling, matmul_stages
from kiln.compiler.fusion.operands import with_native_operands
from kiln.compiler.fusion.stages import Reduction, Stage, Total
from kiln.compiler.program import expr
from kiln.compiler.program.expr import Tensor
from kiln.compiler.program.ops import Compute, Conv, MatMul, Op, Program, axes_of, index_of


@dataclass(frozen=True)
class Staged:
    stages: tuple[Stage, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    constants: Mapping[Tensor, Callable[[], Array]]


def stage_program(program: Program, tuning: Tuning) -> Staged:
    ops, outputs = _with_own_outputs(program)
    ops = [_simplest_form(op, tuning) for op in ops]
    ops, origins = with_native_operands(ops, program.origins, tuning)
    stored, inlined = choose_inlined(ops, outputs, tuning)
    views = layout.view_indices(inlined, ops)
    buffers = Buffers(inlined, tuning)
    inputs = tuple(buffers.place(tensor) for tensor in program.inputs.values())
    stages: list[Stage] = []
    for op in stored:
        buffers.tuning = tuning.at(_site(op, tuning))
        row_major = tuple(range(op.output.rank)) if op.output in outputs else None
        if isinstance(op, Compute):
            made = [_compute_stage(op, buffers, row_major)]
        elif isinstance(op, MatMul):
            order = row_major or layout.suit_readers(op.output.shape, views.get(op.output, []))
            made = matmul_stages(op, buffers, order)
        else:
            made = conv_stages(op, buffers)
        nodes = _origins(op, inlined, origins)
        stages += [replace(stage, origins=nodes, site=buffers.tuning.site) for stage in made]
    results = tuple(buffers.locate(tensor, (0,) * tensor.rank)[0] for tensor in outputs)
    if "fuse" not in tuning.disabled_passes:
        stages = fuse_epilogues(stages, results)
    return Staged(tuple(stages), inputs, results, buffers.constants)


def _site(op: Op, tuning: Tuning) -> str:
    """Ops with the same site are as fast as each other, whatever model they are in."""
    if isinstance(op, Compute):
        return ""
    shapes = " ".join("x".join(str(tuning.expect(size)) for size in t.shape) for t in (*op.inputs, op.output))
    steps = f" {op.strides} {op.dilations}" if isinstance(op, Conv) else ""
    kind = f"{type(op).__name__} {op.inputs[0].dtype} {op.precision}"
    return f"{kind} {shapes}{steps}" + " constant" * (op.inputs[1].data is not None)


def _with_own_outputs(program: Program) -> tuple[list[Op], dict[Tensor, None]]:
    """Adds a copy for each output that no op can write in place, in row-major order."""
    ops = list(program.ops)
    writable = {op.output for op in ops if not isinstance(op, Conv)}
    outputs: dict[Tensor, None] = {}
    for tensor in program.outputs.values():
        if tensor in writable and tensor not in outputs:
            outputs[tensor] = None
        else:
            ops.append(Compute(Tensor(tensor.shape, tensor.dtype), tensor[index_of(axes_of(tensor.shape))]))
            outputs[ops[-1].output] = None
    return ops, outputs


def _simplest_form(op: Op, tuning: Tuning) -> Op:
    if op.output.size == 0 or (isinstance(op, Conv) and 0 in (op.image.size, op.weights.size)):
        return Compute(op.output, expr.const(0, op.output.dtype))
    return as_reduction(op) if isinstance(op, MatMul) and not is_worth_tiling(op, tuning) else op


def _compute_stage(op: Compute, buffers: Buffers, order: Order | None) -> Stage:
    """Loops run in the order of the output's memory, without the axes of size 1."""
    body = buffers.flatten(op.body)
    if order is None:
        order = layout.follow_operand(op.output.shape, body, buffers.tuning)
    old_axes = [axes_of(op.output.shape)[position] for position in order if op.output.shape[position] != 1]
    shape = tuple(axis.extent for axis in old_axes)
    index = index_of(axes_of(shape))
    renamed: dict[Atom, Dim] = dict(zip(old_axes, index, strict=True))
    body = expr.substitute(body, renamed)
    stage = Stage(buffers.place(op.output, order), shape, dims.ravel(index, shape), body)
    if op.reducer is None:
        return stage
    return replace(stage, value=Total(body.dtype), core=Reduction(op.reducer, op.extents, body))


def _origins(op: Op, inlined: Mapping[Tensor, Compute], origins: Mapping[Tensor, str]) -> tuple[str, ...]:
    """The nodes whose work `op` does: its own, and those that are inlined into it."""
    tensors = [op.output]
    pending = list(op.inputs)
    while pending:
        tensor = pending.pop()
        if tensor in inlined and tensor not in tensors:
            tensors.append(tensor)
            pending += inlined[tensor].inputs
    tensors.sort(key=lambda tensor: tensor.serial)
    return tuple(dict.fromkeys(origins[tensor] for tensor in tensors if tensor in origins))
