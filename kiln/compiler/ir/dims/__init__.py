"""Integer arithmetic on sizes and indices that may be unknown until the call.

A `Dim` is an int, or a `Term`: a polynomial over atoms, kept in one normal form so that `==` is
structural. A remainder is spelled `x - d * (x // d)`, which makes a split index cancel when it is
flattened again. Terms have no `<`: ask `at_most`, which answers true only when it has a proof.
"""

# What is imported here is the package's interface.
# ruff: noqa: F401
# mypy: implicit-reexport
from kiln.compiler.ir.dims.bounds import clamp, maximum, minimum, named
from kiln.compiler.ir.dims.broadcasting import broadcast_shapes, is_capped, stretch
from kiln.compiler.ir.dims.equality import EqualSizes
from kiln.compiler.ir.dims.indexing import ravel, stride_of, unravel
from kiln.compiler.ir.dims.substitution import binary, evaluate, substitute, with_leaders
from kiln.compiler.ir.dims.terms import (
    LARGEST_SIZE,
    Atom,
    Axis,
    Binary,
    Counted,
    Dim,
    Keyed,
    Named,
    Shape,
    Substitution,
    Symbol,
    Term,
    as_atom,
    at_most,
    atoms_in,
    ceil_div,
    exact_div,
    floor_div,
    interval,
    parts,
    product,
    symbols,
    variables,
)
