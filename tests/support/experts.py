"""Small mixtures of experts with random weights."""

import numpy as np

from tests.support.compiling import model
from tests.support.graphs import normal

EXPERTS = 6
_FLOATS = {"float": np.float32, "float16": np.float16}


def expert_weights(
    bits=4,
    block=32,
    *,
    hidden=64,
    inner=96,
    gated=True,
    zeros=False,
    bias=True,
    dtype="float",
    experts=EXPERTS,
):
    """By the names that `mixture` gives its inputs. With no `bits` they are floats."""
    rng, floats, weights = np.random.default_rng(0), _FLOATS[dtype], {}
    for nth, (columns, depth) in enumerate([(inner * (1 + gated), hidden), (hidden, inner)], 1):
        if bias:
            weights[f"bias{nth}"] = normal(experts, columns).astype(floats)
        if not bits:
            weights[f"w{nth}"] = (normal(experts, columns, depth) / depth**0.5).astype(floats)
            continue
        shape = (experts, columns, -(-depth // block)) if block else (experts, columns)
        weights[f"w{nth}"] = rng.integers(0, 256, (experts, columns, depth * bits // 8), np.uint8)
        weights[f"scales{nth}"] = (rng.uniform(-4, 4, shape) / 2**bits / depth**0.5).astype(floats)
        if zeros:
            weights[f"zeros{nth}"] = rng.integers(0, 256, (*shape[:-1], -(-shape[-1] * bits // 8)), np.uint8)
    return weights


def mixture(weights, x="x", scores="scores", shares="", **attributes):
    """The right side of a node, in `onnx.parser`'s syntax."""
    is_quantized = "scales1" in weights
    names = "w1 scales1 bias1 w2 scales2 bias2 - - - zeros1 zeros2 -" if is_quantized else "w1 bias1 w2 bias2"
    inputs = ", ".join([x, scores, *(name * (name in weights) for name in names.split()), shares])
    gate = {} if "activation_type" in attributes else {"activation_type": "swiglu", "swiglu_fusion": 1}
    given = {"k": 2, **gate, **attributes}
    settings = ", ".join(f"{name} = {value!r}" for name, value in given.items()).replace("'", '"')
    return f"com.microsoft.{'Q' * is_quantized}MoE <{settings}> ({inputs.rstrip(', ')})"


def one_mixture(bits=4, block=32, *, tokens="tokens", shares=False, transposed=False, attributes=(), **sizes):
    """`transposed` declares 4-bit codes as [experts, inputs, outputs], as GenAI's builder does for CUDA."""
    attributes, dtype = dict(attributes), sizes.get("dtype", "float")
    weights = expert_weights(bits, block, gated="activation_type" not in attributes, **sizes)
    if bits:
        attributes |= {"expert_weight_bits": bits} | ({"block_size": block} if block else {})
    experts, hidden = weights["w2"].shape[:2]
    for name in ("w1", "w2") * transposed:
        weights[name] = weights[name].reshape(experts, -1, weights[name].shape[1] // 2)
    rows, scores = f"{dtype}[{tokens}, {hidden}]", f"{dtype}[{tokens}, {experts}]"
    return model(
        f"""g ({rows} x, {scores} scores {f", {scores} shares" * shares}) => ({rows} y) {{
        y = {mixture(weights, shares="shares" * shares, **attributes)} }}""",
        initializers=weights,
    )
