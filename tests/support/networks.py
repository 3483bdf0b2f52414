"""Small whole networks, each as its graph, some feeds and its hints."""

import numpy as np

from tests.support.graphs import cases, integers, normal


def encoder():
    """One layer in MiniLM's form, with free batch and sequence."""
    graph = cases(
        "int64[b, s] ids, int64[b, s] mask",
        "_e = Gather (table, ids)",
        "_x = LayerNormalization (_e, gain, shift)",
        *(f"_{n} = MatMul (_x, w{n})" for n in "qkv"),
        *(f"_{n}4 = Reshape (_{n}, [0, 0, 2, 20])" for n in "qkv"),
        "_qh = Transpose <perm = [0, 2, 1, 3]> (_q4)",
        "_kh = Transpose <perm = [0, 2, 3, 1]> (_k4)",
        "_vh = Transpose <perm = [0, 2, 1, 3]> (_v4)",
        "_scores = MatMul (_qh, _kh)",
        "_keep = Cast <to = 9> (mask)",
        "_wide = Unsqueeze (_keep, [1, 2])",
        "_masked = Where (_wide, _scores, -10000.0)",
        "_p = Softmax (_masked)",
        "_heads = MatMul (_p, _vh)",
        "_back = Transpose <perm = [0, 2, 1, 3]> (_heads)",
        "_joined = Reshape (_back, [0, 0, 40])",
        "_up = MatMul (_joined, wide)",
        "_g = Gelu (_up)",
        "_down = MatMul (_g, narrow)",
        "_sum = Add (_down, _x)",
        "LayerNormalization (_sum, gain, shift)",
        table=normal(50, 40),
        gain=normal(40),
        shift=normal(40, seed=1),
        wide=normal(40, 70) / 6,
        narrow=normal(70, 40) / 8,
        **{f"w{n}": normal(40, 40, seed=ord(n)) / 6 for n in "qkv"},
    )
    feeds = [
        {"ids": integers(0, 50, b, s), "mask": integers(0, 4, b, s).clip(0, 1)}
        for b, s in [(1, 20), (2, 35), (1, 1)]
    ]
    return graph, feeds, "b=1..2,s=1..20..35"


def convolutional():
    graph = cases(
        "float[1, 3, 17, 18] x",
        "_stem = Conv <pads = [2, 2, 2, 2], strides = [2, 2]> (x, stem, bias)",
        "_r = Relu (_stem)",
        "_pool = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (_r)",
        "_c = Conv <pads = [1, 1, 1, 1], group = 2> (_pool, body)",
        "_s = Add (_c, _pool)",
        "_d = Conv <pads = [1, 1, 1, 1], group = 36> (_s, depthwise)",
        "_mean = GlobalAveragePool (_d)",
        "_flat = Flatten (_mean)",
        "Gemm (_flat, head)",
        "ArgMax <axis = 1> (_d)",
        stem=normal(36, 3, 5, 5),
        bias=normal(36),
        body=normal(36, 18, 3, 3) / 12,
        depthwise=normal(36, 1, 3, 3),
        head=normal(36, 10),
    )
    return graph, [{"x": normal(1, 3, 17, 18)}], None


def recurrent():
    """A bidirectional LSTM under a GRU, on sequences of different lengths."""
    graph = cases(
        "float[s, b, 6] x, int32[b] lens",
        '_both = LSTM <hidden_size = 36, direction = "bidirectional"> (x, w, r, bias, lens)',
        "_beside = Transpose <perm = [0, 2, 1, 3]> (_both)",
        "_joined = Reshape (_beside, [0, 0, 72])",
        "y, last = GRU <hidden_size = 9> (_joined, upper_w, upper_r, , lens)",
        w=normal(2, 144, 6) / 2,
        r=normal(2, 144, 36) / 6,
        bias=normal(2, 288),
        upper_w=normal(1, 27, 72) / 4,
        upper_r=normal(1, 27, 9) / 3,
    )
    feeds = [
        {"x": normal(s, len(lens), 6), "lens": np.array(lens, np.int32)}
        for s, lens in [(4, [4, 2]), (5, [1, 5, 0]), (1, [1])]
    ]
    return graph, feeds, "b=1..2..3,s=1..4..5"
