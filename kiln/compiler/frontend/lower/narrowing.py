"""Puts a lowered node into float16, bfloat16 or tfloat32, so that no rule has to know of precision.

- Its matmuls and convolutions may round their operands, and sum in float32.
- Its other large constants, such as embedding tables, are stored narrow.
- A node with neither has its results rounded.

Only the first applies to tfloat32, in which nothing is stored.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from kiln.compiler.frontend.graph.model import Node
from kiln.compiler.ir import expr
from kiln.compiler.ir.expr import HALVES, Expr, Load, Tensor, array_identity
from kiln.compiler.ir.program import Attention, BlockMatMul, Compute, Conv, Loop, MatMul, Op, StackedMatMul
from kiln.compiler.ir.program_builder import ProgramBuilder, constant


class Narrowing:
    def __init__(self, builder: ProgramBuilder) -> None:
        self._builder = builder
        # Each with its source: once that was freed, another array could take its address, and so its key.
        self._tables: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def apply(self, node: Node, first: int, results: Sequence[Tensor], dtype: str | None) -> Sequence[Tensor]:
        """Narrows the builder's ops from `first` on, which are the node's."""
        b = self._builder
        is_float16 = any(value and value.dtype == "float16" for value in node.outputs[:1])
        b.ops[first:] = [self._with_float16_noted(op, is_float16, dtype) for op in b.ops[first:]]
        if dtype is None:
            # Weights that the model has in float16 lose nothing by staying so.
            weights = [value for value in node.inputs if value and value.constant is not None]
            if any(value.dtype == "float16" and len(value.shape or ()) > 1 for value in weights):
                b.ops[first:] = [self._narrowed(op, "float16") for op in b.ops[first:]]
            return results
        before = b.ops[first:]
        b.ops[first:] = [self._narrowed(op, dtype) for op in before]
        if b.ops[first:] != before or dtype not in HALVES:
            return results
        return [b.cast(b.cast(x, dtype), x.dtype) if x.dtype == "float32" else x for x in results]

    def _with_float16_noted(self, op: Op, is_float16: bool, dtype: str | None) -> Op:
        """For a device that multiplies faster in it. ORT's CPU kernels widen it, and so do Kiln's."""
        if isinstance(op, MatMul) and is_float16:
            return replace(op, declared="float16")
        if isinstance(op, BlockMatMul) and (is_float16 or dtype == "float16"):
            return replace(op, halves=replace(op.weights, scales=self._table(op.weights.scales, "float16")))
        return op

    def _narrowed(self, op: Op, dtype: str) -> Op:
        if isinstance(op, MatMul | Conv):
            return op if op.zeros else replace(op, precision=dtype)
        if isinstance(op, Compute):
            if dtype not in HALVES:
                return op
            return replace(op, body=expr.rewrite(op.body, lambda load: self._load(load, dtype)))
        if isinstance(op, StackedMatMul) and isinstance(op.weights, Tensor):
            narrows = dtype in HALVES and op.weights.dtype == "float32"
            return replace(op, weights=self._table(op.weights, dtype)) if narrows else op
        if isinstance(op, Attention):
            return replace(op, precision=dtype)
        if isinstance(op, Loop):
            return replace(op, body=tuple(self._narrowed(each, dtype) for each in op.body))
        return op

    def _load(self, load: Load, dtype: str) -> Expr:
        """Biases and scales, which have one long axis, are too small to be worth their error."""
        data = load.tensor.data
        if data is None or load.dtype != "float32" or data.size == max(data.shape, default=1):
            return load
        return self._table(load.tensor, dtype)[load.index].astype("float32")

    def _table(self, source: Tensor, dtype: str) -> Tensor:
        assert source.data is not None
        key = array_identity(source.data), dtype
        if key not in self._tables:
            with np.errstate(over="ignore"):
                self._tables[key] = source, constant(source.data.astype(dtype))
        return self._tables[key][1]
