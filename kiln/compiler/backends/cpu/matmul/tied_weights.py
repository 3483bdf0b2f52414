"""Lets a gather read its table from the panels that a matmul packed it into, so that it is stored once."""

from __future__ import annotations

from kiln.compiler.fusion.buffers import Buffers
from kiln.compiler.ir import expr
from kiln.compiler.ir.expr import Expr, Load
from kiln.compiler.ir.stages import Stage


def with_tied_weights(stage: Stage, buffers: Buffers) -> list[Stage]:
    def from_panels(load: Load) -> Expr:
        reader = buffers.offered(load.tensor) if expr.looks_up(load.index[0]) else None
        return reader(load.index[0]) if reader else load

    if not any(buffers.offered(load.tensor) for load in stage.loads):
        return [stage]
    return [stage.map(lambda body: expr.rewrite(body, from_panels))]
