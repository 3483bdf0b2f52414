"""Lets a gather read its table from the panels that a matmul packed it into, so that it is stored once."""

from __future__ import annotations

from kiln.compiler.fusion.buffers import Buffers
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.expr import Expr, Load, Lookup
from kiln.compiler.ir.stages import Stage


def with_tied_weights(stage: Stage, buffers: Buffers) -> list[Stage]:
    def from_panels(load: Load) -> Expr:
        is_gather = any(isinstance(atom, Lookup) for atom in dims.atoms_in(load.index[0]))
        reader = buffers.offered(load.tensor) if is_gather else None
        return reader(load.index[0]) if reader else load

    if not any(buffers.offered(load.tensor) for load in stage.loads):
        return [stage]
    return [stage.map(lambda body: expr.rewrite(body, from_panels))]
