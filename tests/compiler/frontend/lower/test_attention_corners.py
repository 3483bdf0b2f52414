"""The calls on which ONNX Runtime's attention kernels have ways of their own."""

import itertools

import numpy as np
import pytest

from kiln.compiler.frontend.ort.sessions import open_session
from tests.support import assert_equal_values, build, model
from tests.support.decoders import run_in_place
from tests.support.graphs import cases, normal

WINDOW, SOFTCAP = ", local_window_size = 4", ", softcap = 3.0"
# New tokens, each sequence's length, and the past's.
PROMPTS = [(1, [1], 0), (1, [1], 3), (7, [7, 2], 0), (7, [7, 5], 9), (150, [150, 20], 150)]
STEPS = [(1, [8], 7), (1, [8, 3], 8), (3, [10], 12), (1, [300, 33], 310), (20, [140], 140)]


def grouped(attributes, dtype="float", keys="K", bias=True):
    cache, angles = f"{dtype}[B, 2, P, 16]", normal(310, 8)
    floats = np.float32 if dtype == "float" else np.float16
    return model(
        f"""g ({dtype}[B, S, 64] q, {dtype}[B, {keys}, 32] k, {dtype}[B, {keys}, 32] v, {cache} past_key,
        {cache} past_value, int32[B] last, int32[T] ruler {f", {dtype}[N, H, S, T] bias" * bias})
        => ({dtype}[B, S, 64] y, {dtype}[?, ?, ?, ?] key, {dtype}[?, ?, ?, ?] value) {{
        length = Size (ruler) total = Cast <to = 6> (length)
        y, key, value = com.microsoft.GroupQueryAttention
            <num_heads = 4, kv_num_heads = 2, do_rotary = 1 {attributes}>
            (q, k, v, past_key, past_value, last, total, cos, sin {", , bias" * bias}) }}""",
        initializers={"cos": np.cos(angles).astype(floats), "sin": np.sin(angles).astype(floats)},
    )


def call(new, lengths, room, added, dtype=np.float32):
    """The cache's unused slots hold NaN."""
    batch, total, lengths = len(lengths), max(lengths), np.int32(lengths)
    held = (lengths - added) * (total > new or not added)
    is_used = (np.arange(room) < held[:, None])[:, None, :, None]
    feeds = {"q": normal(batch, new, 64)}
    for seed, (rows, past) in enumerate([("k", "past_key"), ("v", "past_value")], 1):
        feeds[rows] = normal(batch, added, 32, seed=seed)
        feeds[past] = np.where(is_used, normal(batch, 2, room, 16, seed=seed + 2), np.nan)
    feeds = {name: x.astype(dtype) for name, x in feeds.items()}
    return feeds | {"last": lengths - 1, "ruler": np.zeros(total, np.int32)}


def assert_same_both_ways(built, feeds):
    """With the cache copied, and in place where it has room."""
    sessions = built.session(), open_session(built.original)
    has_room = feeds["past_key"].shape[2] >= feeds["ruler"].size
    for pairs in [{}, {"key": "past_key", "value": "past_value"}][: 1 + has_room]:
        for actual, expected in zip(*(run_in_place(each, feeds, pairs) for each in sessions), strict=True):
            np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
            assert_equal_values(np.nan_to_num(actual), np.nan_to_num(expected))


def assert_right_on_each_call(built, calls, dtype=np.float32):
    for (new, lengths, room), adds in itertools.product(calls, (True, False)):
        batch, total = len(lengths), max(lengths)
        if not adds and room < total:
            continue
        feeds = call(new, lengths, room, new * adds, dtype)
        for lead, hidden, low in [
            ((1, 1), 0, 0),
            ((batch, 1), 3, np.finfo(dtype).min),
            ((1, 4), total, np.finfo(dtype).min),
            ((batch, 4), 3, -np.inf),
        ]:
            bias = normal(*lead, new, total).astype(dtype)
            bias[-1, -1, :, :hidden] = low
            assert_same_both_ways(built, feeds | {"bias": bias})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attributes", "dtype", "options"),
    [
        (WINDOW, "float", {}),
        (WINDOW + SOFTCAP, "float", {}),
        (WINDOW, "float16", {}),
        (", causal = 0", "float", {}),
        (WINDOW, "float", {"disable_passes": ["attention"]}),
    ],
)
def test_padding_hidden_rows_and_no_new_keys(tmp_path, attributes, dtype, options):
    built = build(grouped(attributes, dtype), tmp_path, **options)
    assert ("attention" in built.families) == (not options)
    assert_right_on_each_call(built, PROMPTS + STEPS, np.float32 if dtype == "float" else np.float16)


@pytest.mark.kernels
@pytest.mark.parametrize("attributes", [WINDOW, WINDOW + SOFTCAP])
def test_those_on_a_gpu(tmp_path, cuda_device, attributes):
    def test(_):
        built = build(grouped(attributes), tmp_path, target="cuda")
        for new, lengths, room, added in [(7, [7, 2], 0, 7), (1, [8, 3], 8, 0), (1, [1], 0, 1)]:
            bias = np.zeros((1, 1, new, max(lengths)), np.float32)
            bias[..., :3] = np.finfo(np.float32).min
            built.assert_matches(call(new, lengths, room, added) | {"bias": bias})

    cuda_device(test)


def test_a_layer_that_never_adds_keys(tmp_path):
    built = build(grouped(WINDOW, keys=0, bias=False), tmp_path)
    for new, lengths, room in [(1, [8, 3], 8), (7, [7, 2], 9), (3, [10], 12)]:
        assert_same_both_ways(built, call(new, lengths, room, 0))


def test_causal_attention_with_fewer_or_more_queries_than_keys(tmp_path):
    attention = "com.microsoft.MultiHeadAttention <num_heads = 2, unidirectional = 1>"
    graph = cases(
        "float[B, S, 8] q, float[B, K, 8] k, float[B, 2, P, 4] past",
        f"{attention} (q, k, k)",
        f'y, keys, values = {attention} (q, k, k, "", "", "", past, past)',
    )
    built = build(graph, tmp_path)
    for queries, keys, past in [
        (1, 5, 0),
        (1, 5, 3),
        (3, 40, 2),
        (40, 3, 2),
        (19, 19, 1),
        (35, 70, 0),
        (2, 0, 3),
    ]:
        feeds = {"q": normal(2, queries, 8), "k": normal(2, keys, 8, seed=1), "past": normal(2, 2, past, 4)}
        built.assert_matches(feeds)


def test_masks_whose_layout_only_the_call_tells(tmp_path):
    graph = cases(
        "float[B, S, 8] x, int32[N] bounds, int32[R, C] mask",
        "com.microsoft.Attention <num_heads = 2> (x, w, bias, bounds)",
        "com.microsoft.Attention <num_heads = 2> (x, w, bias, mask)",
        w=normal(8, 24) / 3,
        bias=normal(24),
    )
    built = build(graph, tmp_path)
    for bounds, mask in [
        ([3, 2], [[1, 0, 1], [0, 1, 1]]),
        ([3, 2, 1, 0], [[0], [1]]),
        ([3, 2, 0, 3, 5, 0, 3, 5], [[0]]),
    ]:
        built.assert_matches({"x": normal(2, 3, 8), "bounds": np.int32(bounds), "mask": np.int32(mask)})


def test_operands_that_opset_25_broadcasts_or_cuts_short(tmp_path):
    graph = cases(
        "float[B, 2, 3, 8] q, float[C, 2, 5, 8] k, float[3, M] mask, int64[N] count",
        'Attention (q, k, k, mask, "", "", count)',
        opset=25,
    )
    built = build(graph, tmp_path)
    for batch, covered, count in [(1, 7, [4]), (2, 4, [5, 2])]:
        operands = {"q": normal(2, 2, 3, 8), "k": normal(batch, 2, 5, 8, seed=1), "mask": normal(3, covered)}
        built.assert_matches(operands | {"count": np.array(count)})
