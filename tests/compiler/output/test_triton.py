"""Triton merges different clients' requests, so the config batches only rows that never meet."""

import re

import numpy as np
import onnx
import pytest

from kiln.compiler.frontend.load import load_graph
from kiln.compiler.output.triton import _max_batch_size
from kiln.spec.request import CompileRequest
from tests.support import compile_artifact, model
from tests.support.graphs import normal

CONSTANTS = {
    "w": normal(8, 8), "filters": normal(4, 4, 3), "table": normal(64, 4, 8), "gates": normal(1, 24, 8),
    "zero": np.int64(0), "one": np.int64(1), "four": np.int64(4), "first": [0], "second": [1], "back": [-1],
    "far": [-100], "flat": [-1], "tokens": [-1, 8], "rows": [-1, 4, 8], "steps": [4, -1, 8], "others": [1, 2],
}  # fmt: skip
ROW_NUMBERS = "s = Shape(x)  n = Gather(s, zero)  r = Range(zero, n, one)"
INDEPENDENT = {
    "attention": "q = MatMul(x, w)  k = Transpose<perm=[0,2,1]>(x)  s = MatMul(q, k)  p = Softmax(s)"
    "  y = MatMul(p, x)",
    "merged with the tokens": "f = Reshape(x, tokens)  g = Gemm(f, w)  y = Reshape(g, rows)",
    "merged behind the tokens": "t = Transpose<perm=[1,0,2]>(x)  f = Reshape(t, tokens)  g = Gemm(f, w)"
    "  u = Reshape(g, steps)  y = Transpose<perm=[1,0,2]>(u)",
    "convolution": "y = Conv<pads=[1,1]>(x, filters)",
    "recurrence": "t = Transpose<perm=[1,0,2]>(x)  h = GRU<hidden_size=8>(t, gates, gates)"
    "  u = Squeeze(h, second)  y = Transpose<perm=[1,0,2]>(u)",
    "running sum": "y = CumSum(x, one)",
    "indexed by its own number": f"{ROW_NUMBERS}  k = Mul(r, four)  f = Reshape(x, tokens)  g = Gather(f, k)"
    "  u = Unsqueeze(g, second)  y = Add(x, u)",
}
COUPLED = {
    "mean": "m = ReduceMean(x, first)  y = Sub(x, m)",
    "dynamic range": "q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)",
    "reversed": "y = Slice(x, back, far, first, back)",
    "first row": "f = Gather(x, zero)  y = Add(x, f)",
    "running sum": "y = CumSum(x, zero)",
    "as time": "h = GRU<hidden_size=8>(x, gates, gates)  y = Squeeze(h, second)",
    "rows by rows": "f = Reshape(x, tokens)  t = Transpose(f)  s = MatMul(t, f)  y = MatMul(x, s)",
    "shuffled": "t = Transpose<perm=[1,0,2]>(x)  y = Reshape(t, rows)",
    "a histogram": "a = Abs(x)  c = Cast<to=7>(a)  k = Min(c, one)  f = Reshape(k, tokens)"
    '  v = Reshape(x, tokens)  h = ScatterElements<reduction="add">(w, f, v)  y = MatMul(x, h)',
    "its size": f"{ROW_NUMBERS}  c = Cast<to=1>(n)  y = Div(x, c)",
    "its number": f"{ROW_NUMBERS}  p = Gather(table, r)  y = Add(x, p)",
    "an op without a rule": "r = RandomNormalLike(x)  y = Add(x, r)",
}


@pytest.mark.parametrize(
    ("nodes", "batch"),
    [
        *(pytest.param(nodes, 64, id=name) for name, nodes in INDEPENDENT.items()),
        *(pytest.param(nodes, 0, id=f"coupled: {name}") for name, nodes in COUPLED.items()),
    ],
)
def test_only_independent_rows_are_batched(nodes, batch, tmp_path):
    text = f"g (float[k, 4, 8] x) => (float[k, 4, 8] y) {{ {nodes} }}"
    onnx.save(model(text, initializers=CONSTANTS), tmp_path / "m.onnx")
    request = CompileRequest.parse("k=1..64")
    assert _max_batch_size(load_graph(tmp_path / "m.onnx", request.shape_hints, request.options)) == batch


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("(float[n] y) <int64[1] k = {1}> { y = ReduceSum<keepdims=0>(x, k) }", (8, True, True)),
        ("(float y) { y = ReduceSum<keepdims=0>(x) }", (0, False, False)),
    ],
)
def test_a_scalar_is_reshaped_only_beside_a_batch(body, expected, tmp_path):
    artifact = compile_artifact(model(f"g (float[n, 4] x) => {body}"), tmp_path, hints="n=1..8")
    config = (artifact.dir / "config.pbtxt").read_text()
    batch = int(re.search(r"max_batch_size: (\d+)", config)[1])
    assert (batch, "dynamic_batching" in config, "reshape" in config) == expected
    assert 'name: "y" data_type: TYPE_FP32 dims: [1]' in config


@pytest.mark.parametrize(
    ("leading", "hints", "batch", "dims"),
    [
        ("batch", "batch=1..2", 2, "[4]"),
        ("batch", "batch=1", 0, "[1, 4]"),
        ("batch", "batch=2..8", 0, "[-1, 4]"),
        ("batch", None, 0, "[-1, 4]"),
        ("time", "time=1..8", 8, "[4]"),
    ],
)
def test_requests_are_merged_only_within_a_hinted_batch(tmp_path, leading, hints, batch, dims):
    graph = model(f"g (float[{leading}, 4] x) => (float[{leading}, 4] y) {{ y = Relu(x) }}")
    lines = (
        (compile_artifact(graph, tmp_path, hints=hints, verify=False).dir / "config.pbtxt")
        .read_text()
        .splitlines()
    )
    assert f"max_batch_size: {batch}" in lines
    assert ("dynamic_batching {}" in lines) == bool(batch)
    assert f'input {{ name: "x" data_type: TYPE_FP32 dims: {dims} }}' in lines
