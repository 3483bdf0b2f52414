"""Makes attention weights 0 where they would be subnormal, as those behind a mask of -100 are.

Intel processors take many times as long over such numbers, in the softmax and in the matmul after it.
A softmax that anything else reads keeps them: a logarithm, for one, would tell them from 0.
Fused attention does the same in its own kernel.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from kiln.compiler.ir import expr
from kiln.compiler.ir.expr import Call, Expr, Load, Tensor
from kiln.compiler.ir.program import Compute, MatMul, Op

_LEAST_NORMAL_EXPONENT = math.log(np.finfo(np.float32).smallest_normal)
# What lies between a softmax and its matmul: scaling, and PyTorch's test for rows that are all masked.
_SCALING = frozenset({"mul", "select", "isnan"})


def without_subnormal_weights(ops: Sequence[Op], outputs: Collection[Tensor]) -> list[Op]:
    computes = [op for op in ops if isinstance(op, Compute)]
    peaks = {op.output for op in computes if op.reducer == "max"}
    exponents = {op.output: x for op in computes if (x := _softmax_exponent(op, peaks)) is not None}
    exact, result = set(outputs), []
    for op in reversed(ops):
        if isinstance(op, Compute) and op.output in exponents and op.output not in exact:
            x = exponents[op.output]
            op = replace(op, body=expr.call("exp", expr.select(x < _LEAST_NORMAL_EXPONENT, -math.inf, x)))
        if not _overlooks_subnormals(op, exponents, exact):
            exact.update(op.inputs)
        result.append(op)
    return result[::-1]


def _softmax_exponent(op: Compute, peaks: Collection[Tensor]) -> Expr | None:
    match op:
        case Compute(
            body=Call("float32", "exp", (Call(op="sub", args=(_, Load() as peak)) as x,)), reducer=None
        ):
            return x if peak.tensor in peaks else None
    return None


def _overlooks_subnormals(op: Op, powers: Collection[Tensor], exact: Collection[Tensor]) -> bool:
    if not isinstance(op, Compute):
        return isinstance(op, MatMul)
    if op.reducer is not None:  # A softmax's own total is 1 or more.
        return isinstance(op.body, Load) and op.body.tensor in powers
    calls = (node.op for node in expr.walk(op.body) if isinstance(node, Call))
    return op.output not in exact and _SCALING.issuperset(calls)
