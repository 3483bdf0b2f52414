"""Walks over expressions, and rewrites them."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Atom, Dim
from kiln.compiler.ir.expr.nodes import Expr, Load, Lookup, lookup


def looks_up(dim: Dim) -> bool:
    """Whether an index depends on data."""
    return isinstance(dim, dims.Term) and not dim.is_plain


def rewrite(expr: Expr, on_load: Callable[[Load], Expr]) -> Expr:
    """Replace every load."""
    return transform(expr, lambda node: on_load(node) if isinstance(node, Load) else node)


def transform(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """Apply `change` to each subexpression, operands first, those that feed a lookup included."""
    done: dict[Expr, Expr] = {}

    def visit_dim(dim: Dim) -> Dim:
        if not looks_up(dim):
            return dim
        return sum(dims.product(map(visit_atom, atoms)) * factor for atoms, factor in dims.parts(dim))

    def visit_atom(atom: Atom) -> Dim:
        if isinstance(atom, dims.Binary):
            return dims.binary(atom.op, visit_dim(atom.left), visit_dim(atom.right))
        return lookup(visit(atom.value), atom.extent) if isinstance(atom, Lookup) else atom.dim

    def visit(node: Expr) -> Expr:
        if node not in done:
            new = node.rebuild([visit(e) for e in node.operands], tuple(map(visit_dim, node.indices)))
            done[node] = change(new) if type(new) is type(node) else new  # else it folded into an operand
        return done[node]

    return visit(expr)


def walk(*roots: Expr) -> Iterator[Expr]:
    """Each distinct subexpression once, those that feed a lookup included."""
    seen: set[Expr] = set()
    pending = list(reversed(roots))
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            pending += reversed(node.operands)
            pending += [a.value for dim in node.indices for a in dims.atoms_in(dim) if isinstance(a, Lookup)]


def loads(*roots: Expr) -> list[Load]:
    return [node for node in walk(*roots) if isinstance(node, Load)]
