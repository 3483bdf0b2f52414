"""GroupQueryAttention, TensorScatter and ORT's RotaryEmbedding, with the cache copied and in place."""

import numpy as np
import pytest

from kiln.compiler.frontend.ort.sessions import open_session
from tests.support import assert_equal_values, build, model
from tests.support.decoders import grouped_attention, run_in_place, step
from tests.support.graphs import normal

pytestmark = pytest.mark.kernels

# New tokens, each sequence's length, and the past's.
PROMPTS = [(1, [1], 0), (5, [5, 2], 0), (130, [130], 200)]
STEPS = [(1, [8], 7), (1, [150, 33], 160), (3, [110], 107), (20, [140], 300)]


def assert_same_in_place(built, feeds, pairs):
    ours, theirs = (
        run_in_place(each, feeds, pairs) for each in (built.session(), open_session(built.original))
    )
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))  # Only the new rows were written.
        assert_equal_values(np.nan_to_num(actual), np.nan_to_num(expected))
    assert np.isfinite(ours[0]).all()


@pytest.mark.parametrize(
    ("attributes", "more"),
    [
        (", local_window_size = 17, softcap = 2.0, scale = 0.3", {"rotated": 32}),
        (", rotary_interleaved = 1", {"rotated": 16, "dtype": "float16", "packed": False}),
        (", qk_norm_epsilon = 0.1", {"normalised": True}),  # which ORT's CPU provider has to have spelled out
    ],
)
def test_group_query_attention(tmp_path, attributes, more):
    built = build(grouped_attention(attributes, **more), tmp_path)
    assert built.families.count("attention") == 2  # one for each phase
    for new, lengths, room in PROMPTS + STEPS:
        feeds = step(new, lengths, room, np.float16 if "dtype" in more else np.float32)
        built.assert_matches(feeds)
        if room >= max(lengths):
            assert_same_in_place(built, feeds, {"key": "past_key", "value": "past_value"})
    feeds = step(1, [8], 7, feeds["x"].dtype)
    with pytest.raises(Exception, match="out of bounds"):
        built.run(feeds | {"mask": 0 * feeds["mask"]})


def test_group_query_attention_on_a_gpu(tmp_path, cuda_device):
    def test(_):
        built = build(grouped_attention(", local_window_size = 17", rotated=32), tmp_path, target="cuda")
        built.assert_matches(step(5, [5, 2], 0), step(1, [70, 33], 80))

    cuda_device(test)


def with_extras(feeds, extras):
    (batch, new, _), total = feeds["x"].shape, feeds["mask"].shape[1]
    positions = np.random.default_rng(0).integers(0, 300, (batch, new))
    made = {"positions": positions, "bias": normal(batch, 1, new, total).astype(feeds["x"].dtype)}
    return feeds | {name: made[name] for name in extras if name in made}


@pytest.mark.parametrize(
    ("attributes", "extras"),
    [(", local_window_size = 3", ("positions", "sinks")), (", smooth_softmax = 1", ("bias",))],
)
def test_sinks_and_given_positions(tmp_path, attributes, extras):
    built = build(grouped_attention(attributes, rotated=16, extras=extras), tmp_path)
    assert built.families.count("attention") == 2
    built.assert_matches(*(with_extras(step(*call), extras) for call in PROMPTS + STEPS))


WINDOW = ", local_window_size = 6, sliding_window_cache = 1"
# A full cache drops one row at a time, and one with room beyond its window drops several.
WINDOW_CALLS = [
    (1, [1], 6),
    (4, [4, 4], 6),
    (23, [23], 9),
    (1, [40, 3], 6),
    (1, [10, 11], 9),
    (3, [9], 9),
    (20, [51], 7),
]


def window_step(new, lengths, room, dtype=np.float32):
    feeds = step(new, lengths, room, dtype)
    return feeds | {name: np.nan_to_num(feeds[name], nan=7) for name in ("past_key", "past_value")}


@pytest.mark.parametrize(("attributes", "extras"), [(", softcap = 2.0", ()), ("", ("bias", "sinks"))])
def test_a_cache_of_a_window(tmp_path, attributes, extras):
    built = build(grouped_attention(WINDOW + attributes, rotated=32, extras=extras), tmp_path)
    assert built.families.count("attention") == 2
    for call in WINDOW_CALLS:
        feeds = with_extras(window_step(*call), extras)
        built.assert_matches(feeds)
        assert_same_in_place(built, feeds, {"key": "past_key", "value": "past_value"})
    with pytest.raises(Exception, match="must hold the window"):
        built.run(with_extras(window_step(1, [3], 5), extras))


def test_a_cache_of_a_window_with_sinks_on_a_gpu(tmp_path, cuda_device):
    def test(_):
        graph = grouped_attention(WINDOW, dtype="float16", rotated=32, extras=("sinks",))
        calls = (window_step(*call, np.float16) for call in (WINDOW_CALLS[4], WINDOW_CALLS[-1]))
        build(graph, tmp_path, target="cuda").assert_matches(*calls)

    cuda_device(test)


@pytest.mark.parametrize(("mode", "starts"), [("linear", [0, 37]), ("circular", [0, 40])])
def test_tensor_scatter_and_attention_over_the_valid_keys(tmp_path, mode, starts):
    graph = model(
        f"""g (float[2, 2, n, 8] x, float[2, 2, room, 8] past, int64[2] start, int64[2] count)
        => (float[2, 2, n, 8] y, float[2, 2, room, 8] present) {{
        present = TensorScatter<mode = "{mode}">(past, x, start)
        y = Attention(x, present, present, , , , count) }}""",
        opset=24,
    )
    built = build(graph, tmp_path)
    feeds = {
        "x": normal(2, 2, 3, 8),
        "past": normal(2, 2, 40, 8, seed=1),
        "start": np.array(starts),
        "count": np.array([3, 40]),
    }
    built.assert_matches(feeds, feeds | {"start": feeds["start"] - [0, 1]})
    assert_same_in_place(built, feeds, {"present": "past"})


@pytest.mark.parametrize(
    ("attributes", "half", "positions"),
    [
        ("interleaved = 1", 8, np.array([3])),
        ("num_heads = 2, rotary_embedding_dim = 8", 4, np.array([[4, 0, 9]] * 2)),
    ],
)
def test_rotary_embedding_of_onnxruntime(tmp_path, attributes, half, positions):
    graph = model(
        f"""g (float[2, n, 32] x, int64{list(positions.shape)} positions) => (float[2, n, 32] y) {{
        y = com.microsoft.RotaryEmbedding<{attributes}>(x, positions, cos, sin) }}""",
        initializers={"cos": normal(10, half), "sin": normal(10, half, seed=1)},
    )
    build(graph, tmp_path).assert_matches({"x": normal(2, 3, 32), "positions": positions})
