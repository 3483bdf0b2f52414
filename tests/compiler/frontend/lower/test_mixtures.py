"""Which mixtures of experts are declined, and what the others count for."""

import pytest

from kiln.compiler.frontend.lower import refusal
from kiln.compiler.frontend.partition.work import arithmetic, has_known_work
from tests.support.experts import one_mixture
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


@pytest.mark.parametrize("bits", [0, 4, 8])
def test_only_the_chosen_experts_count_as_work(tmp_path, bits):
    graph = load(one_mixture(bits, tokens=5, hidden=64, inner=96, attributes={"k": 2}), tmp_path)
    assert has_known_work(graph.nodes[0])
    assert arithmetic(graph.nodes[0], graph.usual) == 5 * 2 * 3 * 64 * 96
