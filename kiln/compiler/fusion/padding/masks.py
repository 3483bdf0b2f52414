"""What a mask hides, worked out from the bounds of expressions, so that its spelling does not matter."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache

from kiln.compiler.fusion.padding.layouts import Place
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Dim
from kiln.compiler.ir.expr import Call, Const, Expr, Load, Tensor, Total
from kiln.compiler.ir.expr.bounds import FALSE, TRUE, UNBOUNDED, Bounder, Bounds
from kiln.compiler.ir.padding import Padding
from kiln.compiler.ir.program import Attention, Compute, Op, Program, axes_of

# A mask of -10000 hides a key only while dot products are ordinary. This is taken to bound them.
LARGEST_DOT_PRODUCT = 4000.0
# So far below a row's largest score, exp gives exactly 0.
VANISHING_GAP = 110.0
MOST_EXPANSIONS = 200
_COUNTABLE = ("bool", "uint8", *expr.SIGNED, "float32", "float64")  # the types that the host reads


class Speller:
    """Spells element-wise ops out in their readers, down to the inputs."""

    def __init__(self, producers: Mapping[Tensor, Op]) -> None:
        self._producers = producers

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._producers

    def __call__(self, body: Expr) -> Expr:
        expanded: dict[Load, Expr] = {}

        def expand(load: Load) -> Expr:
            op = self._producers.get(load.tensor)
            is_open = load not in expanded and len(expanded) < MOST_EXPANSIONS
            if is_open and isinstance(op, Compute) and op.reducer is None:
                expanded[load] = load
                expanded[load] = expr.rewrite(op.at(load.index), expand)
            return expanded.get(load, load)

        return expr.fold(expr.rewrite(body, expand))


def paddings_read(program: Program, op: Attention, score: Expr) -> Iterator[Padding]:
    """Guesses, from the inputs of which the spelled-out score reads a value for each key."""
    length, key = op.key.shape[-2], axes_of(op.score_shape)[-1]
    for name, mask in program.inputs.items():
        loads = [load for load in expr.loads(score) if load.tensor is mask and key in load.variables]
        is_mask = loads and mask.dtype in _COUNTABLE and mask.shape[-1] == length
        if is_mask and (rows := dims.exact_div(mask.size, length)):
            compared = (value for node in expr.walk(score) for value in _compared_with(node, loads[0]))
            values = [*((pad, None) for pad in compared), (0.0, 1.0), (1.0, 0.0)]
            yield from (Padding(name, rows, length, pad, live) for pad, live in values)


def _compared_with(node: Expr, load: Load) -> Iterator[float]:
    """The value from which the node tells the load apart, if that is all that it does."""

    def is_load(x: Expr) -> bool:
        is_widened = isinstance(x, Call) and x.op == "cast" and x.dtype == "int64"
        return x == load or (is_widened and x.operands[0] == load and load.dtype in expr.SIGNED)

    if isinstance(node, Call) and node.op == "cast" and node.dtype == "bool" and is_load(node.args[0]):
        yield 0.0
    elif isinstance(node, Call) and node.op == "eq" and any(map(is_load, node.args)):
        yield from (float(x.value) for x in node.args if isinstance(x, Const) and abs(x.value) < 2**24)


class Mask:
    def __init__(self, padding: Padding, tensor: Tensor) -> None:
        self.padding, self.tensor = padding, tensor

    def row_hidden_by(self, op: Attention, score: Expr, query: Place | None) -> Dim | None:
        """The row whose padding gets no weight from any query, in a row that has a live token.

        Given a `query`, only live ones count.
        """
        *_, query_axis, key_axis = axes_of(op.score_shape)
        for _, flat in self._loads(score):
            row = dims.exact_div(flat - key_axis.dim, self.padding.length)
            if row is None or not dims.variables(row).isdisjoint((query_axis, key_axis)):
                continue
            own = query if query and query.token == (row, query_axis.dim) else None
            asking = [own.token] if own else []
            hidden = self._bounder(score, asking, [(row, key_axis.dim)])(score)
            visible = [self._bounder(score, [*asking, (row, key_axis.dim)], [])(score)]
            if own:  # Under a causal mask, the only live key that a query is sure to see is itself.
                itself = expr.fold(expr.substitute(score, {key_axis: query_axis.dim}))
                visible.append(self._bounder(itself, asking, [])(itself))
            elif (anchor := self.padding.anchor) is not None:
                fixed = expr.fold(expr.substitute(score, {key_axis: anchor}))
                visible.append(self._bounder(fixed, [(row, anchor)], [])(fixed))
            if hidden[1] + VANISHING_GAP < max(low for low, _ in visible):
                return row
        return None

    def hides(self, body: Expr, tensor: Tensor, place: Place) -> bool:
        """Whether `body` is the same for any finite values of the tensor, if this token is padding."""
        bounds = self._bounder(body, [], [place.token])

        @cache
        def depends(node: Expr) -> bool:
            match node:
                case Call(op="mul", args=(left, right)) if FALSE in (bounds(left), bounds(right)):
                    # An infinity, as from exp, would not vanish.
                    return any(depends(x) and not _is_plain_read(x) for x in (left, right))
                case Call(op="select", args=(condition, then, otherwise)) if bounds(condition) in (
                    TRUE,
                    FALSE,
                ):
                    return depends(then if bounds(condition) == TRUE else otherwise)
            own = [node, *expr.loads(*map(expr.index_value, node.indices))]
            return any(isinstance(x, Load) and x.tensor is tensor for x in own) or any(
                map(depends, node.operands)
            )

        return not depends(body)

    def _loads(self, body: Expr) -> list[tuple[Load, Dim]]:
        own = (load for load in expr.loads(body) if load.tensor is self.tensor)
        return [(load, dims.ravel(load.index, self.tensor.shape)) for load in own]

    def _bounder(self, body: Expr, live: list[tuple[Dim, Dim]], padded: list[tuple[Dim, Dim]]) -> Bounder:
        pad, value, length = self.padding.pad, self.padding.live, self.padding.length
        facts: dict[Expr, Bounds] = {Total("float32"): (-LARGEST_DOT_PRODUCT, LARGEST_DOT_PRODUCT)}
        for load, flat in self._loads(body):
            is_live = any(flat == row * length + position for row, position in live)
            if any(flat == row * length + position for row, position in padded):
                facts[load] = pad, pad
            elif value is not None:
                facts[load] = (value, value) if is_live else (min(pad, value), max(pad, value))
            else:
                facts[load] = UNBOUNDED
                tests = (node for node in expr.walk(body) if is_live and pad in _compared_with(node, load))
                facts |= {
                    node: FALSE if isinstance(node, Call) and node.op == "eq" else TRUE for node in tests
                }
        return Bounder(facts)


def _is_plain_read(node: Expr) -> bool:
    return isinstance(node, Load) or (
        isinstance(node, Call) and node.op == "cast" and _is_plain_read(node.args[0])
    )
