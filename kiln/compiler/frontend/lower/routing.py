"""Chooses each token's experts and their shares, as ONNX Runtime's CPU kernels do."""

from __future__ import annotations

from kiln.compiler.frontend.lower.scalars import size_as, sort_key
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import Expr, Tensor, call, equal, lookup, select
from kiln.compiler.ir.program_builder import ProgramBuilder


def best_experts(b: ProgramBuilder, scores: Tensor, k: int, *, ties_go_later: bool) -> Tensor:
    """[tokens, k], the best first.

    Comparing every pair fills vectors and takes one kernel, and is little beside the work of one expert.
    """
    tokens, experts = scores.shape
    keys = b.map(sort_key, scores)

    def beats(i: Shape, r: Shape) -> Expr:
        own, rival = keys[i], keys[i[0], r[0]]
        lead = size_as(r[0], "int32") - size_as(i[1], "int32")
        wins_a_tie = lead > 0 if ties_go_later else lead < 0
        return (rival > own - wins_a_tie.astype("int32")).astype("int32")

    def if_ranked(i: Shape, r: Shape) -> Expr:
        rank, expert = (size_as(each, "int32") for each in (i[1], r[0]))
        return select(equal(ranks[i[0], r[0]], rank), expert, 0)

    ranks = b.reduce("add", scores.shape, [experts], beats)
    return b.reduce("max", (tokens, k), [experts], if_ranked)


def of_chosen(b: ProgramBuilder, values: Tensor, chosen: Tensor) -> Tensor:
    return b.compute(chosen.shape, lambda i: values[i[0], lookup(chosen[i], values.shape[1])])


def softmax_shares(b: ProgramBuilder, best: Tensor, among: Tensor) -> Tensor:
    """The softmax of each row of `among`, at its `best` scores."""
    totals = b.reduce_axes("add", among.shape, [1], lambda i: call("exp", among[i] - best[i[0], 0]))
    return b.compute(best.shape, lambda i: call("exp", best[i] - best[i[0], 0]) / totals[i])


def normalized(b: ProgramBuilder, shares: Tensor) -> Tensor:
    totals = b.reduce_axes("add", shares.shape, [1], shares.__getitem__)
    return b.map(lambda share, total: select(equal(total, 0), 0, share / total), shares, totals)
