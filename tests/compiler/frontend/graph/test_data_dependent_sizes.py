"""Sizes that look as if they depended on data, and would each cut a partition in two."""

import onnx
import pytest

from kiln.compiler.frontend.load import load_graph
from kiln.spec.options import Options
from tests.support import model
from tests.support.graphs import cases


def load(built, tmp_path):
    onnx.save(built, tmp_path / "model.onnx")
    return load_graph(tmp_path / "model.onnx", {}, Options())


def test_every_use_of_a_mask_finds_as_many_elements(tmp_path):
    lines = ["_shape = Shape (x)", "_same = Expand (x, _shape)", "_other = Not (x)"]
    graph = load(
        cases("bool[n, 3] x", *lines, "NonZero (x)", "NonZero (_same)", "NonZero (_other)"), tmp_path
    )
    first, same, other = (value.shape for value in graph.outputs)
    assert first == same != other


@pytest.mark.parametrize(("factor", "is_exact"), [(300, True), (41, False)])
def test_resizing_by_a_whole_factor_and_back(factor, is_exact, tmp_path):
    """In float32, 41 times 1 / 41 is below 1."""
    lines = [f'_long = Resize (x, "", [1.0, {factor}.0])', f'Resize (_long, "", [1.0, {1 / factor}])']
    graph = load(cases("float[2, n] x", *lines), tmp_path)
    assert (graph.outputs[0].shape == graph.inputs[0].shape) == is_exact


def test_a_reshape_to_a_product_with_a_negative_term(tmp_path):
    lines = [
        "_n = Shape <end=1> (x)",
        "_less = Sub (_n, [1])",
        "_size = Mul (_n, _less)",
        "Reshape (y, _size)",
    ]
    graph = load(cases("float[n] x, float[n, m] y", *lines), tmp_path)
    assert all(source.value.producer is None for source in graph.symbols.values())


def test_a_tree_ensemble_has_a_shape(tmp_path):
    text = """g (float[n, 2] x) => (float[] y) {
        y = ai.onnx.ml.TreeEnsembleRegressor<n_targets=1, nodes_modes=["LEAF"], nodes_nodeids=[0],
            nodes_treeids=[0], nodes_featureids=[0], nodes_values=[0.0], nodes_truenodeids=[0],
            nodes_falsenodeids=[0], target_ids=[0], target_nodeids=[0], target_treeids=[0],
            target_weights=[1.0]>(x)
    }"""
    graph = load(model(text), tmp_path)
    assert graph.outputs[0].shape == (graph.inputs[0].shape[0], 1)
