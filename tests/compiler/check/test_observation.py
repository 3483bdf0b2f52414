"""A node that inference knows nothing of does not strand its readers."""

import numpy as np
import onnx

from kiln.compiler.check import observe_types
from kiln.compiler.frontend.analysis.loading import load_model
from kiln.spec.request import CompileRequest
from tests.support import compile_artifact, model
from tests.support.graphs import normal


def test_readers_of_results_without_a_rank_are_compiled(tmp_path):
    text = """g (float[n, 3, 3] x) => (float[n, 3, 3] y) {
        inverse = com.microsoft.Inverse(x)
        product = MatMul(inverse, w)
        parts = SplitToSequence(product)
        part = SequenceAt(parts, first)
        again = com.microsoft.Inverse(part)
        y = Add(again, product)
    }"""
    artifact = compile_artifact(model(text, initializers={"w": normal(3, 3), "first": np.int64(0)}), tmp_path)
    left = {node.op_type for node in artifact.report.fallback_nodes}
    assert left == {"Inverse", "SequenceAt", "SplitToSequence"}
    artifact.assert_matches({"x": normal(4, 3, 3)}, {"x": normal(1, 3, 3)})


def test_a_rank_that_calls_can_change_is_not_taken_from_runs(tmp_path):
    text = """g (float[64] x) => (float[] y) {
        found = NonZero(x)
        positions = Squeeze(found)
        numbers = Cast<to=1>(positions)
        inverse = com.microsoft.Gelu(numbers)
        y = Relu(inverse)
    }"""
    onnx.save(model(text), tmp_path / "model.onnx")
    graph, _ = load_model(tmp_path / "model.onnx", CompileRequest.parse(), (), observe_types)
    assert graph.outputs[0].shape is None
