"""Lets a rule give one form for a decoder's single new token, and another for a prompt."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim
from kiln.compiler.ir.expr import Tensor, if_less
from kiln.compiler.ir.program_builder import ProgramBuilder


def by_token_count(
    b: ProgramBuilder, tokens: Dim, many: Callable[[], Sequence[Tensor]], one: Callable[[], Sequence[Tensor]]
) -> list[Tensor]:
    """`one` also serves no tokens. A decoder's phase keeps only its own form, but a program with no phases
    runs both, so each must be harmless at any count."""
    if dims.at_most(tokens, 1):
        return list(one())
    if dims.at_most(2, tokens):
        return list(many())

    def either(first: Tensor, second: Tensor) -> Tensor:
        return b.compute(first.shape, lambda i: if_less(1, tokens, first[i], second[i]))

    return list(map(either, many(), one()))
