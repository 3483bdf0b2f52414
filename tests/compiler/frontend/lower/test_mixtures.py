"""Which mixtures of experts are declined, and what the others count for."""

import onnx
import pytest

from kiln.compiler.frontend.load.expert_layout import with_stated_layouts
from kiln.compiler.frontend.lower import refusal
from kiln.compiler.frontend.partition.work import arithmetic, has_known_work
from kiln.target import CPU, Target
from tests.support import model
from tests.support.experts import expert_weights, mixture, one_mixture
from tests.support.graph_loading import load


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"attributes": {"use_sparse_mixer": 1}}, "use_sparse_mixer=1"),
        ({"transposed": True}, "qmoe_weights_prepacked=0"),
        ({"bits": 8, "attributes": {"weights_prepacked": 1}}, "only with 4 bits"),
        ({"bits": 0, "attributes": {"activation_type": "relu", "swiglu_fusion": 1}}, "the only gate"),
        ({"bits": 0, "attributes": {"k": 7}}, "a k from 1 to the number of experts"),
    ],
)
def test_what_onnx_runtime_cannot_vouch_for_is_declined(tmp_path, settings, reason):
    graph = load(one_mixture(**settings), tmp_path)
    assert reason in refusal(graph, graph.nodes[0])


def test_a_loop_over_a_mixture_is_not_compiled_whole(tmp_path):
    text = f"""g (float[3, 1, 64] xs, float[1, 6] scores) => (float[3, 1, 64] ys) {{
        ys = Scan <num_scan_inputs = 1, body = step (float[1, 64] x) => (float[1, 64] y) {{
            y = {mixture(weights := expert_weights(0))} }}> (xs) }}"""
    graph = load(model(text, initializers=weights), tmp_path)
    assert "a mixture of experts" in refusal(graph, next(node for node in graph.nodes if node.bodies))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_layout_is_stated_only_for_a_gpu_and_transposed_weights(tmp_path, transposed):
    path, graph = tmp_path / "model.onnx", one_mixture(inner=64, transposed=transposed)
    weights = [each.raw_data for each in graph.graph.initializer]
    onnx.save(graph, path, save_as_external_data=True, location="model.data")
    with with_stated_layouts(path, CPU) as same:
        assert same == path
    with with_stated_layouts(path, Target.named("cuda-sm_80").device) as stated:
        copy = onnx.load(stated).graph
    assert [each.i for each in copy.node[0].attribute if each.name == "weights_prepacked"] == [1] * transposed
    assert [each.raw_data for each in copy.initializer] == weights


@pytest.mark.parametrize("bits", [0, 4, 8])
def test_only_the_chosen_experts_count_as_work(tmp_path, bits):
    graph = load(one_mixture(bits, tokens=5, hidden=64, inner=96, attributes={"k": 2}), tmp_path)
    assert has_known_work(graph.nodes[0])
    assert arithmetic(graph.nodes[0], graph.usual) == 5 * 2 * 3 * 64 * 96
