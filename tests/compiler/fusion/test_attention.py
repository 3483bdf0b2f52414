"""Attention is one kernel however it is spelled, and gives ORT's values."""

import numpy as np
import onnx
import pytest

from kiln.compiler.backends import cpu
from kiln.compiler.frontend.load import load_graph
from kiln.compiler.frontend.lower import lower_nodes
from kiln.compiler.fusion.attention.matching import with_attention
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims
from kiln.compiler.ir.program import THREADS, Attention
from kiln.spec.request import CompileRequest
from kiln.target import Target
from tests.support import assert_compiles, build
from tests.support.attention_spellings import SPELLINGS
from tests.support.graphs import cases, normal

PLAIN = ("_s = MatMul (q, k)", "_p = Softmax (_s)", "MatMul (_p, v)")


def lowered(model, tmp_path):
    onnx.save(model, tmp_path / "model.onnx")
    request = CompileRequest.parse(None)
    graph = load_graph(tmp_path / "model.onnx", request.shape_hints, request.options)
    return lower_nodes(graph, graph.nodes, graph.outputs), graph.usual


def found(model, tmp_path):
    program, _ = lowered(model, tmp_path)
    ops, _ = with_attention(program.ops, program.origins, program.outputs.values(), lambda op: True)
    return [op for op in ops if isinstance(op, Attention)]


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_is_one_kernel(tmp_path, name):
    spelling = SPELLINGS[name]
    # Fixed sizes compile sooner. The first spelling's kernel serves every size.
    hints, feeds = spelling.hints, spelling.every_feed()
    if name != "exported":
        hints, feeds = {input: list(array.shape) for input, array in feeds[0].items()}, feeds[:1]
    artifact = assert_compiles(spelling.model, tmp_path, *feeds, hints=hints)
    assert artifact.families.count("attention") == 1
    assert not any("reduce" in family for family in artifact.families)
    if name == "exported":
        assert artifact.families == ["matmul", "matmul", "matmul", "attention", "matmul"]
        named = {node for call in artifact.kernels for node in call.nodes}
        assert named == {node.name for node in artifact.nodes}


def test_sizes_that_are_all_open_and_no_keys(tmp_path):
    def feeds(m, n, d, w):
        return {"q": normal(m, d), "k": normal(d, n, seed=1), "v": normal(n, w, seed=2)}

    sizes = [(150, 100, 5, 35), (2, 200, 37, 70), (33, 0, 4, 4), (17, 9, 0, 1)]
    graph = cases("float[m, d] q, float[d, n] k, float[n, w] v", *PLAIN)
    assert "attention" in assert_compiles(graph, tmp_path, *(feeds(*each) for each in sizes)).families


def test_weights_that_would_be_subnormal_are_zero(tmp_path):
    graph = cases("float[20, 1] q, float[1, 3] k, float[3, 3] v", *PLAIN)
    feeds = {
        "q": np.ones((20, 1), np.float32),
        "k": np.float32([[0, -80, -92]]),
        "v": np.eye(3, dtype=np.float32),
    }
    artifact = assert_compiles(graph, tmp_path, feeds)
    assert "attention" in artifact.families
    np.testing.assert_allclose(artifact.run(feeds)[0][0], [1, np.exp(-80), 0], rtol=1e-5)


def test_the_pass_can_be_switched_off(tmp_path):
    graph = cases("float[20, 1] q, float[1, 3] k, float[3, 3] v", *PLAIN)
    assert "attention" not in build(graph, tmp_path, disable_passes=["attention"]).families


@pytest.mark.parametrize("name", ["exported", "additive mask and epilogue", "ONNX, causal"])
def test_memory_is_linear_in_the_length(tmp_path, name):
    program, usual = lowered(SPELLINGS[name].model, tmp_path)
    schedule = cpu.schedule_program(program, Tuning(Target.named("x86-64-v3"), 2, usual))
    sizes = {symbol: 1 if symbol.name == "b" else 1 << 20 for symbol in usual}
    assert max(dims.evaluate(x.size, sizes) for call in schedule.calls for x in call.buffers) <= 64 << 20
    sizes[THREADS] = 2
    assert max(dims.evaluate(call.kernel.scratch_bytes, sizes) for call in schedule.calls) < 1 << 20


@pytest.mark.parametrize(
    "lines",
    [
        ("p = Softmax (_s)", "MatMul (p, v)"),
        ("_p = Softmax (_s)", "MatMul (_p, v)", "ReduceSum (_s)"),
        ("_p = Softmax <axis = 0> (_s)", "MatMul (_p, v)"),
        ("_p = Softmax (_s)", "_w = Mul (_p, x)", "MatMul (_w, v)"),
        ("_t = Transpose (_s)", "_m = Add (_s, _t)", "_p = Softmax (_m)", "MatMul (_p, v)"),
        ("_e = Exp (_s)", "_t = ReduceSum (_s, [1])", "_p = Div (_e, _t)", "MatMul (_p, v)"),
        ("_p = Softmax (_s)", "_n = IsNaN (x)", "_w = Where (_n, 0.0, _p)", "MatMul (_w, v)"),
    ],
    ids=[
        "weights read",
        "scores read",
        "over queries",
        "dropout",
        "two products",
        "other total",
        "other NaN",
    ],
)
def test_what_only_resembles_attention_is_left(tmp_path, lines):
    inputs = ", ".join(f"float[9, 9] {name}" for name in "qkvx")
    assert found(cases(inputs, *PLAIN), tmp_path)
    assert not found(cases(inputs, PLAIN[0], *lines), tmp_path)
