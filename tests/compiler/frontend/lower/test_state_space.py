"""Linear attention and the ops around it, for a prompt in chunks and for one token, copied and in place."""

import numpy as np
import pytest

from kiln.compiler.frontend.ort.sessions import open_session
from tests.support import assert_compiles, assert_equal_values, build, compile_artifact
from tests.support.decoders import hybrid_decoder, run_in_place
from tests.support.graphs import cases, normal

pytestmark = pytest.mark.kernels

DEPTH, WIDTH, HEADS = 8, 20, 4


def linear_attention(rule, queries, keys, gates, rates, heads=HEADS):
    """The matmul by weights makes it a decoder, with a phase for each form."""
    widths = {"q": queries * DEPTH, "k": keys * DEPTH, "v": 6, "g": gates, "beta": rates}
    inputs = ", ".join(f"float[n, t, {width}] {name}" for name, width in widths.items())
    decay, rate = "g" * ("gated" in rule), "beta" * ("delta" in rule)
    graph = cases(
        f"{inputs}, float[n, {heads}, {DEPTH}, {WIDTH}] past",
        "_v = MatMul (v, w)",
        f"y, state = com.microsoft.LinearAttention <q_num_heads={queries}, kv_num_heads={heads}, "
        f'update_rule="{rule}"> (q, k, _v, past, "{decay}", "{rate}")',
        w=normal(6, heads * WIDTH),
    )

    def feeds(batch, tokens):
        made = {
            name: normal(batch, tokens, width, seed=n) / 3 for n, (name, width) in enumerate(widths.items())
        }
        return made | {
            "g": -abs(made["g"]),
            "beta": abs(made["beta"]),
            "past": normal(batch, heads, DEPTH, WIDTH),
        }

    return graph, feeds


@pytest.mark.parametrize(
    "form",
    [
        ("gated_delta", 2, 2, HEADS, HEADS),
        ("gated_delta", 8, 4, HEADS * DEPTH, 1),
        ("gated", 4, 1, HEADS, 1),
        ("delta", 1, 4, 1, HEADS),
        ("linear", 8, 2, 1, 1),
        ("gated_delta", 2, 3, 6, 6, 6),  # Queries and keys are shared by different heads.
    ],
    ids=str,
)
def test_linear_attention(tmp_path, form):
    graph, feeds = linear_attention(*form)
    built = build(graph, tmp_path)
    for each in (feeds(2, 1), feeds(1, 2), feeds(2, 16), feeds(1, 53)):
        built.assert_matches(each)
        ours = run_in_place(built.session(), each, {"state": "past"})
        for actual, expected in zip(ours, open_session(built.original).run(None, each), strict=True):
            assert_equal_values(actual, expected)


def test_shut_gates_and_later_nans_leave_a_chunk_as_the_recurrence_does(tmp_path):
    graph, feeds = linear_attention("gated_delta", 4, 4, HEADS, HEADS)
    built, given = build(graph, tmp_path), feeds(1, 40)
    given["g"][0, [3, 16, 21]] = [[-np.inf], [-1e9], [-60]]
    given["v"][0, 37] = np.nan
    built.assert_matches(given)
    y, _ = built.run(given)
    assert np.isfinite(y[0, :37]).all() and np.isnan(y[0, 37:]).all()


def around_linear_attention(dtype="float"):
    floats = {"float": np.float32, "float16": np.float16}[dtype]
    graph = cases(
        f"{dtype}[n, t, 32] x, {dtype}[n, t, 32] z, {dtype}[n, t, 1] gate, "
        f"{dtype}[n, 32, 4] past, int64[3, n, t] at",
        "decay, rate = com.microsoft.LinearAttentionGate (x, bias, scale, z)",
        "com.microsoft.GatedRMSNorm (x, gain, z)",
        'com.microsoft.GatedRMSNorm <activation="sigmoid", epsilon=0.5> (x, gain, z)',
        "com.microsoft.GatedAdd (x, z, gate)",
        "_channels = Transpose <perm=[0, 2, 1]> (x)",
        'y, tail = com.microsoft.CausalConvWithState <activation="silu", dilation=2>'
        '(_channels, taps, "", past)',
        "com.microsoft.MRotaryEmbedding <num_heads=2, mrope_section=[3, 1, 4]> (x, at, cos, sin)",
        "com.microsoft.MRotaryEmbedding <num_heads=1, mrope_section=[4, 3, 1], mrope_layout=1, "
        "interleaved=1, rotary_embedding_dim=16> (x, at, cos, sin)",
        bias=normal(32),
        scale=-abs(normal(32, seed=1)),
        gain=normal(8).astype(floats),
        taps=normal(32, 1, 3).astype(floats),
        cos=normal(50, 8).astype(floats),
        sin=normal(50, 8, seed=1).astype(floats),
    )
    for output in graph.graph.output:
        output.type.tensor_type.elem_type = graph.graph.input[0].type.tensor_type.elem_type

    def feeds(n, t):
        shapes = {"x": (n, t, 32), "z": (n, t, 32), "gate": (n, t, 1), "past": (n, 32, 4)}
        made = {
            name: normal(*shape, seed=len(name) + ord(name[0])).astype(floats)
            for name, shape in shapes.items()
        }
        return made | {"at": np.random.default_rng(0).integers(0, 50, (3, n, t))}

    return graph, [feeds(2, 21), feeds(1, 1)]


@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_gates_convolutions_and_multimodal_positions(tmp_path, dtype):
    graph, feeds = around_linear_attention(dtype)
    assert_compiles(graph, tmp_path, *feeds)


def test_on_a_gpu(tmp_path, cuda_device):
    def test(_):
        graph, feeds = around_linear_attention("float16")
        build(graph, tmp_path, target="cuda").assert_matches(*feeds)
        graph, made = linear_attention("gated_delta", 2, 2, HEADS, HEADS)
        build(graph, tmp_path, target="cuda").assert_matches(made(1, 19), made(2, 1))

    cuda_device(test)


@pytest.mark.parametrize("attention", ["", "local_window_size = 5, sliding_window_cache = 1", None])
def test_a_decoder_with_states_is_checked_and_raced_in_both_phases(tmp_path, attention):
    report = compile_artifact(hybrid_decoder(attention), tmp_path).report
    assert not report.fallback_nodes and not report.repairs and len(report.partitions) == 1
    assert report.summary.verified == "model"
    assert not [(check.label, check.skipped) for check in report.checks if check.skipped]
    assert {"decode", "step 3", "step 3 in place"} <= {check.label for check in report.checks}
    assert [each.phase for each in report.throughput] == ["prefill", "decode"]
