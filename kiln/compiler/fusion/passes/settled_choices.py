"""Drops what a program computes only for sizes that a phase never has, such as a prompt's form of an op."""

from __future__ import annotations

from dataclasses import replace

from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Axis, Symbol
from kiln.compiler.ir.expr import Expr, Load, Tensor, When
from kiln.compiler.ir.program import Compute, Op, Program, axes_of, index_of, live_ops


def with_size_between(program: Program, size: Symbol, low: int, high: int) -> Program:
    """The program for the calls in which `size` is from `low` to `high`."""
    narrowed = low + Axis("narrowed", high - low + 1).dim if low < high else low
    outputs = dict(program.outputs)
    made = {op.output for op in program.ops}
    ops: list[Op] = []
    for op in program.ops:
        if isinstance(op, Compute) and isinstance(op.body, When) and dims.variables(op.body.margin) == {size}:
            margin = dims.substitute(op.body.margin, {size: narrowed})
            if dims.at_most(0, margin) or dims.at_most(margin, -1):
                body = op.body.then if dims.at_most(0, margin) else op.body.otherwise
                ops.append(replace(op, body=body))
                # Its source is written in an output's place, so that a state is updated where it lies.
                if (source := _copied(op, body)) and source in made:
                    outputs = {name: source if each is op.output else each for name, each in outputs.items()}
                continue
        ops.append(op)
    return replace(program, outputs=outputs, ops=tuple(live_ops(ops, outputs.values())))


def _copied(op: Compute, body: Expr) -> Tensor | None:
    shape = op.output.shape
    if op.reducer or not isinstance(body, Load):
        return None
    return body.tensor if (body.tensor.shape, body.index) == (shape, index_of(axes_of(shape))) else None
