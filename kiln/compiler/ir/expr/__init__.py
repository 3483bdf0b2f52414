"""Scalar expressions: the value of one element of a tensor."""

# What is imported here is the package's interface.
# ruff: noqa: F401
# mypy: implicit-reexport
from kiln.compiler.ir.expr.folding import fold
from kiln.compiler.ir.expr.nodes import (
    Call,
    Const,
    Expr,
    Index,
    Load,
    Lookup,
    Operand,
    Tensor,
    Total,
    When,
    array_identity,
    as_dim,
    call,
    const,
    equal,
    fma,
    if_inside,
    if_less,
    index_value,
    lookup,
    select,
    substitute,
)
from kiln.compiler.ir.expr.rewriting import loads, looks_up, rewrite, transform, walk
from kiln.compiler.ir.expr.vocabulary import DTYPES, FLOATS, FUNCTIONS, HALVES, INTEGERS, SIGNED, UNSIGNED
