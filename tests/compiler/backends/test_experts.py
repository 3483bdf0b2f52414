"""Mixtures of experts: their routing, and products whose rows each choose a matrix."""

import numpy as np
import onnx
import pytest

from kiln.artifact import MODEL_FILE
from kiln.compiler.frontend.ort.sessions import open_session
from tests.support import assert_compiles, build, compile_artifact, model
from tests.support.decoders import grouped_attention, step
from tests.support.experts import EXPERTS, expert_weights, mixture, one_mixture
from tests.support.graphs import normal
from tests.support.targets import runnable_names

pytestmark = pytest.mark.kernels

NORMALIZED = {"normalize_routing_weights": 1}
GPT_OSS = {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.9, **NORMALIZED}


def tokens(count, hidden=64, experts=EXPERTS, dtype=np.float32):
    return {"x": normal(count, hidden).astype(dtype), "scores": normal(count, experts).astype(dtype)}


@pytest.mark.parametrize(
    ("count", "settings"),
    [
        (90, {"attributes": GPT_OSS, "zeros": True}),
        (3, {"attributes": {"accuracy_level": 4, "k": 3}, "tokens": 3, "bias": False, "dtype": "float16"}),
        (40, {"bits": 8, "block": 64, "zeros": True, "attributes": {"activation_type": "gelu"}}),
        (1, {"block": 0, "zeros": True, "hidden": 22, "inner": 50, "tokens": 1}),
        (2, {"bits": 2, "block": 16, "tokens": 2, "attributes": {"activation_type": "silu", "k": EXPERTS}}),
        (50, {"bits": 0, "hidden": 21, "inner": 70}),
        (1, {"bits": 0, "dtype": "float16", "tokens": 1, "hidden": 1, "attributes": {"k": 1}}),
        (2, {"bits": 0, "dtype": "float16", "tokens": 2, "attributes": {"activation_type": "relu"}}),
    ],
)
def test_values_are_those_of_onnx_runtime(tmp_path, count, settings):
    feeds = tokens(count, settings.get("hidden", 64), dtype=settings.get("dtype", np.float32))
    assert_compiles(one_mixture(**settings), tmp_path, feeds)


@pytest.mark.parametrize("bits", [0, 4])
def test_ties_go_to_the_later_expert_and_a_share_that_is_nan_adds_nothing(tmp_path, bits):
    scores = [[0] * 6, [1, 2, 2, 2, 0, 2], [0, -0.0, 0, -0.0, -1, -1], [np.nan] * 6, [np.inf, 1, 2, 0, 0, 0]]
    scores += [[-np.inf] * 6, [-np.inf] * 5 + [1]]
    graph = one_mixture(bits, attributes={"activation_type": "identity"})
    build(graph, tmp_path).assert_matches(tokens(7) | {"scores": np.array(scores, np.float32)})


def test_a_huge_activation_leaves_no_trace_where_its_weight_is_zero(tmp_path):
    feeds = tokens(1)
    feeds["x"][0, 3] = -2e9
    build(one_mixture(tokens=1, attributes=GPT_OSS), tmp_path).assert_matches(feeds)


@pytest.mark.parametrize("normalizes", [0, 1])
def test_shares_may_come_apart_from_the_scores(tmp_path, normalizes):
    shares = normal(9, EXPERTS)[::-1].copy()
    shares[0], shares[1] = 0, [1, -1] * 3
    feeds = tokens(9) | {"shares": shares}
    feeds["scores"][1] = 0
    graph = one_mixture(shares=True, attributes={"normalize_routing_weights": normalizes})
    build(graph, tmp_path).assert_matches(feeds)


@pytest.mark.parametrize("target", [name for name in runnable_names() if name == "x86-64-v3"] or ["cpu"])
def test_one_expert_may_get_more_rows_than_fit_in_cache_and_others_none(tmp_path, target):
    graph = one_mixture(hidden=2048, inner=32, attributes={"activation_type": "relu"})
    feeds = tokens(400, 2048)
    feeds["scores"] += np.array([-9, 9, 0, -9, 0, 0], np.float32)
    built = build(graph, tmp_path, target=target, hints={"tokens": {"min": 1, "opt": 200, "max": 400}})
    built.assert_matches(feeds, tokens(1, 2048), tokens(7, 2048))


def test_a_decoder_has_both_phases_over_one_packing_of_many_experts(tmp_path):
    experts, graph = 200, grouped_attention()
    weights = expert_weights(hidden=128, inner=64, experts=experts, bias=False)
    layer = model(
        f"""g () => (float[batch, new, 128] mixed) <int64[2] rows = {{-1, {experts}}}> {{
        logits = MatMul (x, router)
        scores = Reshape (logits, rows)
        mixed = {mixture(weights, x="y", block_size=32, k=3)} }}""",
        initializers={**weights, "router": normal(16, experts)},
    )
    graph.graph.MergeFrom(layer.graph)
    built = build(graph, tmp_path)
    assert built.families.count("scan") == 1, "a prompt's rows are sorted, and those of a step are not"
    assert sum("matmul" in family for family in built.families) >= 2 * 4
    stored = sum(file.stat().st_size for file in built.dir.glob(f"{MODEL_FILE}*"))
    assert stored < 1.1 * graph.ByteSize()
    feeds = step(9, [9], 9), step(1, [5], 5), step(1, [3, 3], 3)
    built.assert_matches(*({name: np.nan_to_num(x) for name, x in each.items()} for each in feeds))


def test_float_experts_are_stored_in_a_lower_precision(tmp_path):
    graph, feeds = one_mixture(0, hidden=256, inner=128, tokens=4), tokens(4, 256)
    built = build(graph, tmp_path, precision="bf16")
    assert sum(file.stat().st_size for file in built.dir.glob(f"{MODEL_FILE}*")) < 0.6 * graph.ByteSize()
    (ours,), (theirs,) = built.run(feeds), open_session(built.original).run(None, feeds)
    assert 0 < abs(ours - theirs).max() < 0.01 * abs(theirs).max()


def test_a_router_in_the_graph_serves_a_batch_of_sequences(tmp_path):
    weights = expert_weights(0, hidden=16, inner=8)
    graph = model(
        f"""g (float[batch, length, 16] x) => (float[batch, length, 16] y) <int64[2] rows = {{-1, 6}}> {{
        logits = MatMul (x, router)
        scores = Reshape (logits, rows)
        mixed = {mixture(weights, **NORMALIZED)}
        y = Add (x, mixed) }}""",
        initializers={**weights, "router": normal(16, EXPERTS)},
    )
    assert_compiles(graph, tmp_path, {"x": normal(2, 5, 16)})


@pytest.mark.parametrize("normalizes", [0, 1])
def test_prepacked_weights_are_read_as_onnx_runtime_reads_them(tmp_path, normalizes):
    attributes = {"weights_prepacked": 1, "normalize_routing_weights": normalizes, "accuracy_level": 4}
    feeds = tokens(5, 128)
    feeds["scores"][0] = 0
    graph = one_mixture(hidden=128, inner=192, tokens=5, transposed=True, attributes=attributes)
    build(graph, tmp_path).assert_matches(feeds)


def test_on_a_gpu_transposed_weights_are_prepacked_although_the_node_does_not_say_so(tmp_path, cuda_device):
    def test(_):
        sizes = {"hidden": 64, "inner": 64, "transposed": True, "dtype": "float16", "tokens": 2}
        artifact = compile_artifact(one_mixture(attributes=NORMALIZED, **sizes), tmp_path, target="cuda")
        assert not artifact.report.fallback_nodes and artifact.report.summary.verified != "no"
        onnx.save(one_mixture(attributes={"weights_prepacked": 1, **NORMALIZED}, **sizes), artifact.original)
        artifact.assert_matches(tokens(2, dtype=np.float16))

    cuda_device(test)


@pytest.mark.parametrize(
    "settings", [{"dtype": "float16", "attributes": GPT_OSS}, {"bits": 8, "zeros": True}, {"bits": 0}]
)
def test_on_a_gpu(tmp_path, cuda_device, settings):
    def test(_):
        feeds = [tokens(count, 32, dtype=settings.get("dtype", np.float32)) for count in (1, 5)]
        build(one_mixture(hidden=32, inner=32, **settings), tmp_path, target="cuda").assert_matches(*feeds)

    cuda_device(test)
