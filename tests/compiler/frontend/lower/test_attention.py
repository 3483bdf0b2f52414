import numpy as np
import pytest

from tests.support import assert_compiles
from tests.support.graphs import cases, integers, normal

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("opset", [24, 25])
def test_attention_with_masks_shared_heads_and_a_cache(tmp_path, opset):
    graph = cases(
        "float[B, 4, S, 8] q, float[B, 2, S, 8] k, float[B, 2, P, 8] past, float[S, S] bias, bool[S, S] seen",
        "Attention (q, q, q, bias)",
        "Attention <softcap = 1.5> (q, k, k, seen)",
        'y, keys, values = Attention <is_causal = 1> (q, k, k, "", past, past)',
        opset=opset,
    )

    def feeds(batch, length, past):
        bias, seen = normal(length, length), normal(length, length) > 0
        bias[0], bias[-1], seen[0] = -np.inf, np.finfo(np.float32).min, False
        operands = {"q": normal(batch, 4, length, 8), "k": normal(batch, 2, length, 8)}
        return {**operands, "past": normal(batch, 2, past, 8), "bias": bias, "seen": seen}

    assert_compiles(graph, tmp_path, feeds(2, 5, 3), feeds(1, 1, 9), feeds(1, 19, 0))


def test_rotary_embedding(tmp_path):
    graph = cases(
        "float[B, S, 16] x, int64[B, S] at",
        "RotaryEmbedding <num_heads = 4> (x, cos, sin, at)",
        "RotaryEmbedding <num_heads = 2, interleaved = 1, rotary_embedding_dim = 4> (x, cos, sin, at)",
        opset=23,
        cos=normal(50, 2),
        sin=normal(50, 2, seed=1),
    )
    feeds = ({"x": normal(*size, 16), "at": integers(0, 50, *size)} for size in [(2, 5), (1, 1)])
    assert_compiles(graph, tmp_path, *feeds)


def test_onnx_runtimes_attention_ops(tmp_path):
    graph = cases(
        "float[B, S, 8] x, int32[B, S] mask, int32[B] ends, float[1, 2, S, S] extra, float[B, 2, P, 4] past",
        'com.microsoft.Attention <num_heads = 2> (x, w, bias, mask, "", extra)',
        "com.microsoft.Attention <num_heads = 2, unidirectional = 1, scale = 0.2> (x, w, bias, mask)",
        "com.microsoft.Attention <num_heads = 2, qkv_hidden_sizes = [6, 6, 12]> (x, w, bias, ends)",
        "com.microsoft.MultiHeadAttention <num_heads = 2> (x, x, x, bias, mask, extra)",
        "y, keys, values = com.microsoft.MultiHeadAttention <num_heads = 2, unidirectional = 1> "
        '(x, x, x, "", "", "", past, past)',
        w=normal(8, 24) / 3,
        bias=normal(24),
    )
    feeds = [
        {
            "x": normal(batch, length, 8),
            "mask": np.int32(np.arange(length) % 3 != 1) * np.ones((batch, 1), np.int32),
            "ends": integers(1, length + 1, batch, dtype=np.int32),
            "extra": normal(1, 2, length, length),
            "past": normal(batch, 2, past, 4),
        }
        for batch, length, past in [(2, 5, 3), (1, 1, 4), (3, 18, 0), (1, 9, 1)]
    ]
    assert_compiles(graph, tmp_path, *feeds)


def test_masks_of_any_integers_and_a_finite_penalty(tmp_path):
    built = cases(
        "float[2, 5, 8] x, int32[2, 5] keys, int32[2, 5, 5] pairs, float[1, 2, 5, 5] bias",
        "com.microsoft.Attention <num_heads=2, unidirectional=0, do_rotary=0> (x, w, b, keys)",
        'com.microsoft.Attention <num_heads=2, mask_filter_value=-3.0> (x, w, b, pairs, "", bias)',
        "com.microsoft.Attention <num_heads=3, qkv_hidden_sizes=[6, 6, 12]> (x, w, b)",
        w=normal(8, 24),
        b=normal(24),
    )
    feeds = {
        "x": normal(2, 5, 8),
        "keys": np.int32([[1, 2, 1, 0, 0], [1, 0, -1, 1, 1]]),
        "pairs": integers(0, 2, 2, 5, 5, dtype=np.int32),
        "bias": normal(1, 2, 5, 5),
    }
    assert_compiles(built, tmp_path, feeds)
