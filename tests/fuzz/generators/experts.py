"""Mixtures of experts."""

from tests.fuzz.generators.registry import generates


def _draw(g, x):
    """The router's scores, the [experts, outputs, inputs] of both layers, and the attributes."""
    experts, inner, hidden = g.between(1, 9), g.pick(2, 16, 34, 64), x.shape[1]
    # Not gelu: its tail is the rounding of 1 + tanh, and the judge cannot shake a value inside a node.
    activation = g.pick("identity", "relu", "silu", "swiglu", "swiglu")
    is_gated = activation == "swiglu"
    attributes = {
        "k": g.between(1, experts),
        "activation_type": activation,
        "swiglu_fusion": int(is_gated),
        "normalize_routing_weights": g.pick(0, 1),
        "activation_alpha": g.pick(None, 1.702),
        "activation_beta": g.pick(None, 1.0),
        "swiglu_limit": g.pick(None, 0.5),
    }
    layers = [(experts, inner * (1 + is_gated), hidden), (experts, hidden, inner)]
    return g.uniform([x.shape[0], experts], -2, 2, x.dtype), layers, attributes


def _weights(g, shape, dtype, largest=1):
    return g.uniform(shape, -largest, largest, dtype, constant=True)


@generates("", microsoft="MoE")
def mixture(g):
    x = g.first(2, 2, fixed=[1])
    scores, layers, attributes = _draw(g, x)
    inputs = []
    for shape in layers:
        inputs += [_weights(g, shape, x.dtype), g.optional(_weights(g, shape[:2], x.dtype))]
    return g.node(x, scores, *inputs, **attributes)


@generates("", microsoft="QMoE")
def quantized_mixture(g):
    """Blocks of 8 bits are left out: their activations are rounded, and any last bit may flip a code."""
    x = g.first(2, 2, fixed=[1], shape=[g.size(), g.pick(2, 16, 34, 64)])
    scores, layers, attributes = _draw(g, x)
    bits, block = g.pick((4, 16), (4, 32), (4, None), (8, None))
    inputs = []
    for experts, columns, depth in layers:
        shape = experts, columns, depth * bits // 8
        codes = g.operand(shape, "uint8", constant=True, fill=lambda rng, at, _: rng.integers(0, 256, at))
        scales = _weights(g, [experts, columns, *([-(-depth // block)] if block else [])], x.dtype, 2**-bits)
        inputs += [codes, scales, g.optional(_weights(g, shape[:2], x.dtype))]
    sizes = {"expert_weight_bits": bits, "block_size": block, "weights_prepacked": g.pick(None, 0)}
    return g.node(x, scores, *inputs, **attributes, **sizes)
