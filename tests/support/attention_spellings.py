"""Graphs that spell attention in different ways, each with inputs at ragged sizes, for any backend."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx

from tests.support import model
from tests.support.graphs import cases, normal

# (batch, queries, keys): across blocks of keys, within one vector, and a single score.
SIZES = ((2, 83, 203), (1, 5, 17), (1, 1, 1))
HEADS, DEPTH, WIDTH = 2, 24, 20

_QKV = f"float[b, 2, m, {DEPTH}] q, float[b, 2, n, {DEPTH}] k, float[b, 2, n, {WIDTH}] v"
_SCORES = ("_kt = Transpose <perm = [0, 1, 3, 2]> (k)", "_s = MatMul (q, _kt)")
_BLEND = ("_p = Softmax (_m)", "MatMul (_p, v)")


@dataclass(frozen=True)
class Spelling:
    """`inputs` gives those that are not just normal numbers, from the sizes (b, m, n)."""

    model: onnx.ModelProto
    inputs: Callable[[int, int, int], dict] = lambda b, m, n: {}
    hints: str = "b=1..2..3,m=1..83..200,n=1..203..300"

    def feeds(self, b, m, n):
        sizes, feeds = {"b": b, "m": m, "n": n}, {}
        for seed, value in enumerate(self.model.graph.input):
            kind = value.type.tensor_type
            shape = [sizes.get(size.dim_param, size.dim_value) for size in kind.shape.dim]
            feeds[value.name] = normal(
                *shape, seed=seed, dtype=onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
            )
        return feeds | self.inputs(b, m, n)

    def every_feed(self):
        return [self.feeds(*sizes) for sizes in SIZES]


def padding(b, m, n):
    """The first sequence starts with a block of hidden keys, and any other has no key at all."""
    mask = np.zeros((b, n), np.int64)
    mask[0, n // 2 :] = 1
    return {"mask": mask}


def holes(b, m, n):
    """Every third query sees no key, and the others a random half of them."""
    mask = normal(b, 1, m, n) > 0
    mask[:, :, 2::3] = False
    return {"mask": mask}


def unruly_bias(b, m, n):
    """Rows of -inf, rows that start with it, and rows with one NaN or +inf."""
    bias = normal(HEADS, m, n)
    bias[:, 1::7] = -np.inf
    bias[:, 2::7, : n // 2] = -np.inf
    bias[:, 3::7, n // 3] = np.nan
    bias[:, 4::7, -1] = np.inf
    return {"bias": bias}


def _split(name, length):
    return (
        f"_{name}0 = MatMul ({length}, w{name})",
        f"_{name}1 = Add (_{name}0, b{name})",
        f"_{name}2 = Reshape (_{name}1, [0, 0, 2, 16])",
        f"_{name} = Transpose <perm = [0, 2, {'3, 1' if name == 'k' else '1, 3'}]> (_{name}2)",
    )


def encoder_layer(dtype=np.float32):
    """As PyTorch exports it: projections, the scale on both operands, and a guard against NaN."""
    kind = "float16" if dtype == np.float16 else "float"
    weights = {f"w{name}": normal(32, 32, dtype=dtype, seed=ord(name)) / 6 for name in "qkvo"}
    weights |= {f"b{name}": normal(32, dtype=dtype, seed=ord(name)) for name in "qkv"}
    return cases(
        f"{kind}[b, m, 32] x, {kind}[b, n, 32] memory, int64[b, n] mask",
        *_split("q", "x"),
        *_split("k", "memory"),
        *_split("v", "memory"),
        "_qs = Mul (_q, half)",
        "_ks = Mul (_k, half)",
        "_s = MatMul (_qs, _ks)",
        "_kept = Cast <to = 9> (mask)",
        "_wide = Unsqueeze (_kept, [1, 2])",
        "_bias = Where (_wide, zero, hidden)",
        "_m = Add (_s, _bias)",
        "_p = Softmax (_m)",
        "_nan = IsNaN (_p)",
        "_w = Where (_nan, zero, _p)",
        "_y = MatMul (_w, _v)",
        "_t = Transpose <perm = [0, 2, 1, 3]> (_y)",
        "_merged = Reshape (_t, [0, 0, 32])",
        "MatMul (_merged, wo)",
        half=dtype(0.5),
        zero=dtype(0),
        hidden=dtype(-np.inf),
        **weights,
    )


def _contrib(inputs, node, **weights):
    return model(f"g ({inputs}) => (float[b, m, 32] y) {{ y = com.microsoft.{node} }}", initializers=weights)


SPELLINGS = {
    "exported": Spelling(encoder_layer(), padding),
    "float16": Spelling(encoder_layer(np.float16), padding),
    "additive mask and epilogue": Spelling(
        cases(
            f"{_QKV}, int64[b, n] mask",
            *_SCORES,
            "_scaled = Div (_s, 4.9)",
            "_wide = Unsqueeze (mask, [1, 2])",
            "_float = Cast <to = 1> (_wide)",
            "_hidden = Sub (1.0, _float)",
            "_bias = Mul (_hidden, lowest)",
            "_m = Add (_scaled, _bias)",
            "_p = Softmax (_m)",
            "_y = MatMul (_p, v)",
            "_shifted = Add (_y, offset)",
            "Relu (_shifted)",
            lowest=np.finfo(np.float32).min,
            offset=normal(WIDTH),
        ),
        padding,
    ),
    "bias with NaN": Spelling(
        cases(f"{_QKV}, float[2, m, n] bias", *_SCORES, "_m = Add (_s, bias)", *_BLEND), unruly_bias
    ),
    "bias with NaN, guarded": Spelling(
        cases(
            f"{_QKV}, float[2, m, n] bias",
            *_SCORES,
            "_m = Add (_s, bias)",
            "_p = Softmax (_m)",
            "_nan = IsNaN (_p)",
            "_w = Where (_nan, 0.0, _p)",
            "MatMul (_w, v)",
        ),
        unruly_bias,
    ),
    "spelled out, with masks for heads and queries": Spelling(
        cases(
            f"{_QKV}, bool[b, 1, m, n] mask, float[2, 1, 1] heads, float[m, 1] rows",
            *_SCORES,
            "_m = Where (mask, _s, -10000.0)",
            "_peak = ReduceMax (_m, [-1])",
            "_shifted = Sub (_m, _peak)",
            "_e = Exp (_shifted)",
            "_total = ReduceSum (_e, [-1])",
            "_p = Div (_e, _total)",
            "_scaled = Mul (_p, heads)",
            "_dropped = Less (rows, 0.0)",
            "_w = Where (_dropped, 0.0, _scaled)",
            "MatMul (_w, v)",
        ),
        holes,
    ),
    "no maximum": Spelling(
        cases(
            f"{_QKV}, bool[b, 1, m, n] mask",
            *_SCORES,
            "_m = Where (mask, _s, -10000.0)",
            "_e = Exp (_m)",
            "_total = ReduceSum (_e, [-1])",
            "_p = Div (_e, _total)",
            "MatMul (_p, v)",
        ),
        holes,
    ),
    "heads in the batch": Spelling(
        cases(
            f"{_QKV}, float[b, 1, m, 1] temperature",
            "_qs = Shape <start = 2> (q)",
            "_ks = Shape <start = 2> (k)",
            "_vs = Shape <start = 2> (v)",
            "_q_shape = Concat <axis = 0> ([-1], _qs)",
            "_k_shape = Concat <axis = 0> ([-1], _ks)",
            "_v_shape = Concat <axis = 0> ([-1], _vs)",
            "_q = Reshape (q, _q_shape)",
            "_k = Reshape (k, _k_shape)",
            "_v = Reshape (v, _v_shape)",
            "_kt = Transpose <perm = [0, 2, 1]> (_k)",
            "_s = MatMul (_q, _kt)",
            "_flat = Shape (_s)",
            "_sides = Shape <start = 1> (_s)",
            "_apart = Concat <axis = 0> ([-1, 2], _sides)",
            "_heads = Reshape (_s, _apart)",
            "_scaled = Mul (_heads, temperature)",
            "_m = Reshape (_scaled, _flat)",
            "_p = Softmax (_m)",
            "MatMul (_p, _v)",
        )
    ),
    "transposed": Spelling(
        cases(
            f"float[b, {DEPTH}, m] q, float[b, {DEPTH}, n] k, float[b, {WIDTH}, n] v",
            '_s = Einsum <equation = "bdn,bdm->bnm"> (k, q)',
            "_p = Softmax <axis = 1> (_s)",
            "MatMul (v, _p)",
        )
    ),
    "one key head": Spelling(cases(_QKV.replace("2, n", "1, n"), *_SCORES, "_m = Mul (_s, 0.2)", *_BLEND)),
    "ONNX, grouped and masked": Spelling(
        cases(
            _QKV.replace("2, m", "6, m") + ", bool[b, 1, m, n] mask",
            "Attention <softcap = 3.0> (q, k, v, mask)",
            opset=23,
        ),
        holes,
    ),
    "ONNX, causal": Spelling(cases(_QKV, "Attention <is_causal = 1> (q, k, v)", opset=23)),
    "MultiHeadAttention": Spelling(
        _contrib(
            "float[b, m, 32] q, float[b, n, 32] k, float[b, n, 32] v, int32[b, n] mask",
            "MultiHeadAttention <num_heads = 2> (q, k, v, bias, mask)",
            bias=normal(96),
        ),
        lambda b, m, n: {"mask": np.tile(padding(1, m, n)["mask"], (b, 1)).astype(np.int32)},
    ),
    "com.microsoft.Attention": Spelling(
        _contrib(
            "float[b, m, 32] x",
            "Attention <num_heads = 2, unidirectional = 1> (x, w, bias)",
            w=normal(32, 96) / 6,
            bias=normal(96),
        ),
        hints="b=1..2..3,m=1..83..200",
    ),
}
