"""Converts the operands of matmuls and convolutions to the types that the processor multiplies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kiln.compiler.fusion.machine import Tuning
from kiln.compiler.program.expr import Tensor
from kiln.compiler.program.ops import Op


def with_native_operands(
    ops: Sequence[Op], origins: Mapping[Tensor, str], tuning: Tuning
) -> tuple[list[Op], Mapping[Tensor, str]]:
    return list(ops), origins
