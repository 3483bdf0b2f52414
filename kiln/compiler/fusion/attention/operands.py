"""Follows an attention's operands and masks back through the ops that it can do without.

- A constant scale on the queries or keys moves into the score. As an op it would be a copy wherever it
  reads a slice of a projection.
- A float16 model's projection is kept in float32, rounded, so that nothing has to widen it.
- Values that are zeroed outside the window of keys are read as they were, since no kernel visits those.
- A cheap mask is computed inside the score. Any other is left to the rules of inlining.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Atom, Axis, Dim
from kiln.compiler.ir.expr import Call, Const, Expr, Index, Load, Tensor
from kiln.compiler.ir.program import Compute, Op, axes_of, index_of
from kiln.compiler.ir.stages import operation_count

# How many ops are looked at for one operand or mask, so that the pass takes linear time.
MOST_STEPS = 48
# Operations for each score. More is worth it for a mask that would take queries x keys values to store.
MOST_OPS_IN_A_SMALL_MASK, MOST_OPS_IN_A_LARGE_MASK = 4, 16
# Scales within these cannot take a product out of range by moving.
LEAST_SCALE, LARGEST_SCALE = 2.0**-16, 2.0**16


def has_lookup(node: Expr) -> bool:
    return any(map(expr.looks_up, node.indices))


class AttentionOperands:
    def __init__(
        self, producers: Mapping[Tensor, Op], shared: Collection[Tensor], query: Axis, key: Axis
    ) -> None:
        self._producers, self._shared, self._score_axes = producers, shared, {query, key}
        self.ops: list[Op] = []
        self.absorbed: list[Tensor] = []  # results whose work is now the attention's
        self.scale = 1.0  # what was taken off the queries and keys
        self._widened: dict[Tensor, Tensor] = {}
        self._steps = 0

    def view(self, element: Expr, axes: Sequence[Axis], *, hoists_scale: bool) -> Tensor:
        """A tensor with these axes, which holds `element` but for a factor that goes into `scale`."""
        for _ in range(MOST_STEPS):
            if not isinstance(element, Load) or (body := self._definition(element)) is None:
                break
            # Where something else reads the scaled tensor, the unscaled one would have to be stored too.
            hoists_scale = hoists_scale and element.tensor not in self._shared
            source, factor = _scaled_load(body)
            if source is None or (factor != 1 and not hoists_scale):
                break
            self.absorbed.append(element.tensor)
            element, self.scale = source, self.scale * factor
        if isinstance(element, Load) and element.dtype in expr.HALVES:
            element = self._widen(element)
        shape = tuple(axis.extent for axis in axes)
        renamed: dict[Atom, Dim] = dict(zip(axes, index_of(axes_of(shape)), strict=True))
        self.ops.append(
            Compute(Tensor(shape, "float32"), expr.substitute(element, renamed).astype("float32"))
        )
        return self.ops[-1].output

    def unzeroed(self, value: Expr, window: Collection[Expr]) -> Expr:
        """What `value` is made from, if it only zeroes the keys that fail a condition of the `window`."""
        if isinstance(value, Load):
            match self._definition(value):
                case Call(op="select", args=(condition, Load() as source, Const(value=0))) if (
                    condition in window
                ):
                    self.absorbed.append(value.tensor)
                    return source
        return value

    def mask(self, load: Load) -> Expr:
        self._steps = 0
        return self._spelled_out(load)

    def _spelled_out(self, load: Load) -> Expr:
        self._steps += 1
        data = load.tensor.data
        if data is not None and data.size and (data == data.flat[0]).all():  # a mask that hides nothing
            return expr.const(data.flat[0].item(), load.dtype)
        if self._steps > MOST_STEPS or (body := self._definition(load)) is None:
            return load
        before = len(self.absorbed)
        body = expr.transform(expr.rewrite(body, self._spelled_out), _settled)
        most = MOST_OPS_IN_A_LARGE_MASK if self._is_large(load) else MOST_OPS_IN_A_SMALL_MASK
        if operation_count(body) > most or any(map(self._is_large, expr.loads(body))):
            del self.absorbed[before:]
            return load
        self.absorbed.append(load.tensor)
        return body

    def _is_large(self, load: Load) -> bool:
        return self._score_axes <= load.variables

    def _definition(self, load: Load) -> Expr | None:
        """The expression of an element that is neither reduced nor gathered."""
        op = self._producers.get(load.tensor)
        if not isinstance(op, Compute) or op.reducer is not None or has_lookup(load):
            return None
        return None if any(map(has_lookup, expr.walk(op.body))) else op.at(load.index)

    def _widen(self, load: Load) -> Expr:
        op = self._producers.get(load.tensor)
        if not isinstance(op, Compute) or op.reducer is not None:
            return load
        if load.tensor not in self._widened:
            self.ops.append(Compute(Tensor(op.output.shape, "float32"), op.body.astype("float32")))
            self._widened[load.tensor] = self.ops[-1].output
            self.absorbed.append(load.tensor)
        return self._widened[load.tensor][load.index]


def _scaled_load(body: Expr) -> tuple[Load | None, float]:
    """The load that `body` is a constant multiple of, if there is one."""
    match body:
        case Load():
            return body, 1.0
        case Call("float32", "cast", (Load() as load,)) if load.dtype in expr.HALVES:
            return load, 1.0
        case Call("float32", "mul", (Load() as load, Const(value=by)) | (Const(value=by), Load() as load)):
            return (load, by) if LEAST_SCALE <= by <= LARGEST_SCALE else (None, 1.0)
        case Call("float32", "div", (Load() as load, Const(value=by))) if LEAST_SCALE <= by <= LARGEST_SCALE:
            return load, 1 / by
    return None, 1.0


def _settled(node: Expr) -> Expr:
    """Drops the tests that always hold, such as the `position >= 0` of exported masks."""
    match node:
        case Call(op="le", args=(Const(value=int(low)), Index(dim=position))) if dims.at_most(low, position):
            return expr.const(True, "bool")
        case Call("bool", "and", (Const(value=True), other) | (other, Const(value=True))):
            return other
    return node
