"""Attention as the GPU runs it: in the type of the model or of its cache, over a window of keys."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from kiln.compiler.backends.cuda.attention.tiling import has_tile
from kiln.compiler.fusion.attention.mask_bounds import with_masks_as_bounds
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import expr
from kiln.compiler.ir.expr import Tensor
from kiln.compiler.ir.program import Attention, Compute, Op, Scatter, axes_of


def suits_attention(op: Attention, tuning: Tuning) -> bool:
    return has_tile(op, _precision(op), tuning)


def native_attention(op: Attention, producers: Mapping[Tensor, Op], tuning: Tuning) -> Attention:
    precision = _precision(op)
    # A cache is multiplied as it is stored. To convert it would take its whole buffer at every step.
    match _cache_type(op.key, producers):
        case "float16":
            precision = "float16"
        case "float32" if precision != "float32" and has_tile(op, "tfloat32", tuning):
            precision = "tfloat32"
    score = with_masks_as_bounds(op.score, axes_of(op.score_shape)[-1], op.hidden)
    return replace(op, score=score, precision=precision)


def _precision(op: Attention) -> str:
    return op.precision if op.declared == "float32" else op.declared


def _cache_type(operand: Tensor, producers: Mapping[Tensor, Op]) -> str | None:
    view = producers[operand]
    assert isinstance(view, Compute)
    sources = (producers.get(load.tensor) for load in expr.loads(view.body))
    return next((op.output.dtype for op in sources if isinstance(op, Scatter) and op.cache), None)
