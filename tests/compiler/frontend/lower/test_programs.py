"""Verdicts, and the edges of programs. Nothing here builds."""

import numpy as np
import onnx
import pytest

from kiln.compiler.frontend.load import load_graph
from kiln.compiler.frontend.lower import lower_nodes, refusal
from kiln.compiler.ir.program import MatMul
from kiln.spec.request import CompileRequest
from tests.support.graphs import cases, normal


def load(model, tmp_path):
    onnx.save(model, tmp_path / "model.onnx")
    request = CompileRequest.parse(None, None, None)
    return load_graph(tmp_path / "model.onnx", request.shape_hints, request.options)


def lower_all(graph):
    return lower_nodes(graph, graph.nodes, graph.outputs)


@pytest.mark.parametrize(
    ("inputs", "line", "reason"),
    [
        ("float[5, 3] x", "Bernoulli (x)", "no rule"),
        ("float[5, 9, 9] x", "Det (x)", "up to 8 rows"),
        ("string[2] x", "Identity (x)", "string"),
        ("float[6] x, int64[2] shape", "Reshape (x, shape)", "size"),
        ("float[6] x", "v, i = TopK <sorted = 0> (x, [2])", "sorted=0"),
        ("float[6] x, bool training", "Dropout (x, 0.5, training)", "not a constant"),
    ],
)
def test_a_declined_node_has_a_reason(tmp_path, inputs, line, reason):
    graph = load(cases(inputs, line), tmp_path)
    assert reason in refusal(graph, graph.nodes[-1])


def test_a_transposed_weight_reaches_the_matmul_without_a_copy(tmp_path):
    graph = load(cases("float[M, 6] x", "Gemm <transB = 1> (x, w)", w=normal(5, 6)), tmp_path)
    (op,) = lower_all(graph).ops
    assert isinstance(op, MatMul)
    assert np.shares_memory(op.right.data, graph.nodes[-1].inputs[1].constant)


def test_a_tensor_whose_size_alone_is_used_is_an_input(tmp_path):
    lines = ["_size = Shape (x)", "Expand (y, _size)"]
    graph = load(cases("float[N] x, float[1] y, float[M] unused", *lines), tmp_path)
    assert set(lower_nodes(graph, graph.nodes[-1:], graph.outputs).inputs) == {"x", "y"}


def test_requirements_are_merged_and_proved_ones_dropped(tmp_path):
    lines = ["MatMul (x, w)", "MatMul (x, w)", "Add (x, x)", "Reshape (x, [-1])"]
    graph = load(cases("float[M, K] x", *lines, w=normal(6, 5)), tmp_path)
    (requirement,) = lower_all(graph).requirements
    assert "contracted sizes" in requirement.message
