"""A program with a faster form for the calls in which the sizes that share a name are equal."""

from __future__ import annotations

from dataclasses import dataclass

from kiln.compiler.ir.dims import Dim
from kiln.compiler.ir.program import Program


@dataclass(frozen=True, kw_only=True)
class Specialized(Program):
    """Its own ops are right for every call. Its requirements include those of `tied`, where that runs."""

    tied: Program  # with the same inputs and outputs, in the same order
    is_tied: Dim  # 1 in the calls that `tied` answers, and else 0
