"""The cells of LSTM, GRU and RNN. `recurrence.py` has the loop around them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from kiln.compiler.frontend.lower import scalars
from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.quantized_recurrence import QuantizedRecurrence
from kiln.compiler.frontend.lower.recurrence import Recurrence
from kiln.compiler.frontend.lower.registry import ANY_VALUE, MICROSOFT, rule
from kiln.compiler.frontend.lower.rules import activations
from kiln.compiler.ir.dims import Shape
from kiln.compiler.ir.expr import Expr, Tensor, call, if_less
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported

_PEEPHOLES = 7  # the position of that input

# Each with its defaults for alpha and beta, as far as it takes them. None: the node must give one.
_FUNCTIONS: dict[str, tuple[Callable[..., Expr], tuple[float | None, ...]]] = {
    "sigmoid": (partial(call, "sigmoid"), ()),
    "tanh": (partial(call, "tanh"), ()),
    "relu": (activations.relu, ()),
    "softsign": (activations.softsign, ()),
    "softplus": (activations.softplus, ()),
    "leakyrelu": (activations.leaky_relu, (0.01,)),
    "elu": (activations.elu, (1.0,)),
    "thresholdedrelu": (activations.thresholded_relu, (None,)),
    "hardsigmoid": (activations.hard_sigmoid, (0.2, 0.5)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (None, None)),
    "scaledtanh": (lambda x, alpha, beta: alpha * call("tanh", x * beta), (None, None)),
}

_recurrent_rule = partial(
    rule,
    since=7,
    dtypes=("float16", "float32"),
    attributes={
        "direction": ("forward", "reverse", "bidirectional"),
        "layout": (0,),  # ONNX Runtime runs no other
        **dict.fromkeys(("activations", "activation_alpha", "activation_beta", "clip"), ANY_VALUE),
    },
)


class _Activations:
    """A node's functions, by their place among those of one direction."""

    def __init__(self, op: Operation, directions: int, defaults: Sequence[str]) -> None:
        attributes, self._count = op.node.attributes, len(defaults)
        names = attributes.get("activations") or [*defaults] * directions
        if op.node.op_type == "RNN":
            names = names[:directions]  # the standard's default has two, whatever the direction
        if len(names) != self._count * directions:
            raise Unsupported(f"it needs {self._count * directions} activations")
        self._limit = attributes.get("clip")
        remaining = [iter(attributes.get(key, ())) for key in ("activation_alpha", "activation_beta")]
        self._functions = [_function(name, remaining) for name in names]

    def __call__(self, nth: int, i: Shape, x: Expr, *, clips: bool = True) -> Expr:
        if clips and self._limit is not None:
            x = scalars.clip(x, -self._limit, self._limit)
        first, last = self._functions[nth](x), self._functions[nth - self._count](x)
        return first if first == last else if_less(i[0], 1, first, last)


def _function(name: str, parameters: Sequence[Iterator[float]]) -> Callable[[Expr], Expr]:
    """Takes an alpha and a beta from `parameters` only if it needs them."""
    if name.lower() not in _FUNCTIONS:
        raise Unsupported(f"the activation {name!r} is not implemented")
    function, defaults = _FUNCTIONS[name.lower()]
    values = [next(given, default) for given, default in zip(parameters, defaults, strict=False)]
    if None in values:
        raise Unsupported(f"the activation {name!r} is not implemented without its alpha and beta")
    return partial(function, **dict(zip(("alpha", "beta"), values, strict=False)))


@_recurrent_rule("RNN")
def rnn(
    b: ProgramBuilder, op: Operation, *, hidden_size: int = 0, direction: str = "forward"
) -> list[Tensor]:
    net = Recurrence(b, op, hidden_size, direction, gates=1)
    activate = _Activations(op, net.directions, ["Tanh"])
    projected, (weights,) = net.project(net.bias(), 1), net.weights(range(1))

    def step() -> list[Tensor]:
        sums = net.times(weights)
        return [net.compute(lambda i: activate(0, i, projected(i, 0) + sums(i, 0)))]

    return net.run(step)


@_recurrent_rule("GRU")
def gru(
    b: ProgramBuilder,
    op: Operation,
    *,
    hidden_size: int = 0,
    direction: str = "forward",
    linear_before_reset: int = 0,
) -> list[Tensor]:
    update, reset, fresh = range(3)
    net = Recurrence(b, op, hidden_size, direction, gates=3)
    activate = _Activations(op, net.directions, ["Sigmoid", "Tanh"])
    bias = net.bias()
    projected = net.project(bias, 2 if linear_before_reset else 3)
    weights = net.weights(range(3)) if linear_before_reset else net.weights(range(2), range(2, 3))

    def step() -> list[Tensor]:
        sums = net.times(weights[0])

        def gate(i: Shape, nth: int) -> Expr:
            return activate(0, i, projected(i, nth) + sums(i, nth))

        after_reset = None if linear_before_reset else net.times(weights[1], lambda i: gate(i, reset))

        def recalled(i: Shape) -> Expr:
            if after_reset:
                return after_reset(i, 0)
            linear = sums(i, fresh) if bias is None else sums(i, fresh) + bias[*i[:2], 3 + fresh, i[3]]
            return gate(i, reset) * linear

        def hidden(i: Shape) -> Expr:
            kept = gate(i, update)
            return (1 - kept) * activate(1, i, projected(i, fresh) + recalled(i)) + kept * net.state(i)

        return [net.compute(hidden)]

    return net.run(step)


@_recurrent_rule("LSTM")
@_recurrent_rule("DynamicQuantizeLSTM", domain=MICROSOFT, since=1, dtypes=("float32",))
def lstm(
    b: ProgramBuilder,
    op: Operation,
    *,
    hidden_size: int = 0,
    direction: str = "forward",
    input_forget: int = 0,
) -> list[Tensor]:
    admit, emit, forget, fresh = range(4)
    kind = Recurrence if op.node.op_type == "LSTM" else QuantizedRecurrence
    net = kind(b, op, hidden_size, direction, gates=4, states=2)
    activate = _Activations(op, net.directions, ["Sigmoid", "Tanh", "Tanh"])
    projected, (weights,) = net.project(net.bias(), 4), net.weights(range(4))
    peepholes = net.parameter(_PEEPHOLES, 3) if op.has(_PEEPHOLES) else None

    def step() -> list[Tensor]:
        sums = net.times(weights)

        def gate(i: Shape, nth: int, cell: Expr) -> Expr:
            total = projected(i, nth) + sums(i, nth)
            return activate(0, i, total if peepholes is None else total + peepholes[*i[:2], nth, i[3]] * cell)

        def next_cell(i: Shape) -> Expr:
            before = net.state(i, 1)
            admitted = gate(i, admit, before)
            kept = 1 - admitted if input_forget == 1 else gate(i, forget, before)
            return kept * before + admitted * activate(1, i, projected(i, fresh) + sums(i, fresh))

        cell = net.compute(next_cell)
        return [net.compute(lambda i: gate(i, emit, cell[i]) * activate(2, i, cell[i], clips=False)), cell]

    return net.run(step)
