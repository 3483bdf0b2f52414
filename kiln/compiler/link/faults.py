"""Whether a kernel can fail by its data, as `Emitter` reports it."""

from kiln.compiler.fusion.fused import Fused
from kiln.compiler.ir import expr
from kiln.compiler.ir.expr import Call, Const, Expr
from kiln.compiler.ir.stages import InOrder, Stage


def may_fault(kernel: Fused) -> bool:
    return any(_looks_up(s) or any(map(_may_divide_by_zero, expr.walk(*s.exprs))) for s in kernel.stages)


def _looks_up(stage: Stage) -> bool:
    has_count = isinstance(stage.core, InOrder) and stage.core.count is not None
    return has_count or any(map(expr.looks_up, stage.all_dims()))


def _may_divide_by_zero(node: Expr) -> bool:
    if not isinstance(node, Call) or node.op not in ("div", "rem") or node.dtype in expr.FLOATS:
        return False
    divisor = node.args[1]
    return not isinstance(divisor, Const) or divisor.value == 0
