"""Fuses an element-wise stage into the stage that it reads: bias, activation and residual in registers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.expr import Expr, Load, Tensor
from kiln.compiler.ir.stages import Stage


def fuse_epilogues(stages: Sequence[Stage], outputs: Collection[Tensor]) -> list[Stage]:
    readers = Counter(load.tensor for stage in stages for load in stage.loads)
    readers.update(outputs)
    kept: dict[Tensor, Stage] = {}
    awaiting: dict[Tensor, int] = {}  # results that may still take an epilogue, with their positions
    for position, stage in enumerate(stages):
        sources = [load for load in stage.loads if load.tensor in awaiting and _is_epilogue(stage, load)]
        if sources:
            # The latest producer, because the other operands are ready by then.
            source = max(sources, key=lambda load: awaiting[load.tensor])
            stage = _fuse(kept.pop(source.tensor), stage, source)
        elif stage.core and readers[stage.output] == 1:
            awaiting[stage.output] = position
        kept[stage.output] = stage
    return list(kept.values())


def _is_epilogue(stage: Stage, load: Load) -> bool:
    same_element = load.index == (stage.offset,) and load.tensor.size == stage.output.size
    return stage.core is None and not stage.unrolled and same_element


def _fuse(producer: Stage, consumer: Stage, source: Load) -> Stage:
    index = dims.unravel(producer.offset, consumer.shape)
    value = expr.substitute(consumer.value, dict(zip(consumer.axes, index, strict=True)))

    def in_place(load: Load) -> Expr:
        return producer.value if load.tensor is source.tensor else load

    origins = producer.origins + consumer.origins
    return replace(producer, output=consumer.output, value=expr.rewrite(value, in_place), origins=origins)
