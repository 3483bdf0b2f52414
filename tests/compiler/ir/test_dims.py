import itertools
import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Axis, Symbol, at_most, evaluate, interval, substitute

A, B = Symbol("a", 0, 6), Symbol("b", 1, 5)
INDEX = Axis("i", B.dim)
POINTS = [{A: a, B: b, INDEX: i} for a in (0, 1, 2, 5, 6) for b in (1, 2, 3, 5) for i in range(b)]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)

OPERATORS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (operator.floordiv, operator.floordiv),
    "%": (operator.mod, operator.mod),
    "min": (dims.minimum, min),
    "max": (dims.maximum, max),
}
trees = st.recursive(
    st.sampled_from([A, B, INDEX]) | st.integers(-4, 8),
    lambda inner: (
        st.tuples(st.sampled_from(["+", "-", "*", "min", "max"]), inner, inner)
        | st.tuples(st.sampled_from(["//", "%"]), inner, st.sampled_from([B, 2, 3, 4, 6, -2, ("+", A, B)]))
    ),
    max_leaves=7,
)


def symbolic(tree):
    if isinstance(tree, tuple):
        return OPERATORS[tree[0]][0](symbolic(tree[1]), symbolic(tree[2]))
    return tree if isinstance(tree, int) else tree.dim


def concrete(tree, point):
    if isinstance(tree, tuple):
        return OPERATORS[tree[0]][1](concrete(tree[1], point), concrete(tree[2], point))
    return point.get(tree, tree)


@seeded
@given(trees)
def test_expressions_evaluate_as_ints_do_and_stay_in_their_interval(tree):
    dim = symbolic(tree)
    low, high = interval(dim)
    for point in POINTS:
        assert low <= substitute(dim, point) == concrete(tree, point) <= high


@seeded
@given(trees, trees)
def test_at_most_proves_nothing_false(left, right):
    a, b = symbolic(left), symbolic(right)
    worst = max(concrete(left, point) - concrete(right, point) for point in POINTS)
    assert not at_most(a, b + worst - 1)


def test_at_most_proves_what_indexing_needs():
    assert at_most(INDEX.dim, B.dim - 1)
    assert at_most(dims.minimum(A.dim, B.dim), B.dim)
    assert at_most(A.dim // 4 * 4, A.dim)
    assert not at_most(A.dim, B.dim)


def test_equal_polynomials_are_equal_terms():
    a, b = A.dim, B.dim
    assert (a + b) * (a - b) == a * a - b * b
    assert a * b * 12 // (b * 4) == a * 3
    assert a // 4 * 4 + a % 4 == a
    assert a + 1 - a == 1


def test_unravel_is_numpys_and_ravel_undoes_it():
    shape = (3, B.dim, 1, 4)
    flat = Axis("flat", dims.product(shape))
    index = dims.unravel(flat.dim, shape)
    assert dims.ravel(index, shape) == flat.dim
    for position in range(60):
        found = tuple(substitute(entry, {flat: position, B: 5}) for entry in index)
        assert found == np.unravel_index(position, (3, 5, 1, 4))


def test_stretch_is_the_broadcast_size():
    sizes = [A.dim, B.dim, 1, 3, dims.minimum(A.dim, 4), dims.stretch(A.dim, B.dim)]
    for left, right, a, b in itertools.product(sizes, sizes, range(7), range(1, 6)):
        point = {A: a, B: b}
        x, y = evaluate(left, point), evaluate(right, point)
        takes_both = sizes[-1] in (left, right)
        if (x == y or 1 in (x, y)) and (not takes_both or a == b or 1 in (a, b)):
            assert (evaluate(dims.stretch(left, right), point),) == np.broadcast_shapes(x, y)
