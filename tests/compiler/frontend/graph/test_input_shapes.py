import numpy as np
import onnx
import pytest

from kiln.base.errors import InvalidHintsError
from kiln.compiler.ir.dims import LARGEST_SIZE
from tests.support.graph_loading import feeds_at, load, parse, run_everything, spelled

TOKENS = "g (int64[batch, seq] ids, int64[batch, seq] mask) => (int64[batch, seq] y) { y = Add(ids, mask) }"
IMAGE = "g (float[?, ?, ?, ?] x) => (y) { y = Conv(x, w) }"


def ranges(graph):
    return {symbol.name: (symbol.low, size, symbol.high) for symbol, size in graph.usual.items()}


@pytest.mark.parametrize(
    "hints", ["ids:2x16", "batch=2,seq=16", "mask:[2,?] seq=16", '{"batch":[2],"seq":16}']
)
def test_a_hint_binds_its_dimension_everywhere(hints, tmp_path):
    graph = load(TOKENS, tmp_path, hints)
    assert [value.shape for value in (*graph.inputs, *graph.outputs)] == [(2, 16)] * 3
    assert [list(value.shape) for value in graph.source.graph.outputs] == [[2, 16]]
    assert not graph.symbols
    assert not graph.warnings


def test_hints_win_over_the_bounds(tmp_path):
    hints = {"seq": {"min": 0, "opt": 7, "max": 512}}
    graph = load(TOKENS, tmp_path, hints, max_batch_size=8, max_seq_size=64)
    assert ranges(graph) == {"batch": (0, 1, 8), "seq": (0, 7, 512)}
    assert ranges(load(TOKENS, tmp_path, "batch=2..4", max_seq_size=64)) == {
        "batch": (2, 2, 4),
        "seq": (0, 64, 64),
    }


def test_a_free_dimension_is_named_in_a_warning(tmp_path):
    graph = load(TOKENS, tmp_path, "batch=1")
    assert ranges(graph) == {"seq": (0, 128, LARGEST_SIZE)}
    (warning,) = graph.warnings
    assert "'seq' = 128" in warning.message


@pytest.mark.parametrize(
    ("hints", "cause"),
    [
        ("idz:1x8", "Did you mean 'ids'"),
        ("Batch=1", "Did you mean 'batch'"),
        ("ids:1x8x3", "has rank 2"),
        ("ids:1x8,mask:2x8", "hinted as both 1 and 2"),
        ("seq:1x8", "is a dimension"),
        (f"seq={2**62}", "too large"),
    ],
)
def test_a_wrong_hint_names_the_cause_and_the_real_inputs(hints, cause, tmp_path):
    with pytest.raises(InvalidHintsError, match=cause) as error:
        load(TOKENS, tmp_path, hints)
    assert "'ids' [batch, seq], 'mask' [batch, seq]" in error.value.message


def test_a_hint_cannot_change_a_fixed_size(tmp_path):
    with pytest.raises(InvalidHintsError, match="fixes axis 1 of 'x' at 3"):
        load("g (float[n, 3] x) => (y) { y = Relu(x) }", tmp_path, "x:1x4")


def test_a_hint_that_the_weights_contradict_names_the_node(tmp_path):
    with pytest.raises(InvalidHintsError, match=r"Conv node .* 4 and 5 must be equal"):
        load(parse(IMAGE, w=np.ones((2, 5, 3, 3), np.float32)), tmp_path, "x:1x4x8x8")


@pytest.mark.parametrize("declared", [{"dim_param": "?"}, {"dim_param": "None"}, {"dim_value": -1}, {}])
def test_placeholders_are_separate_sizes(declared, tmp_path):
    model = parse("g (float[a, b] x) => (y) { y = Relu(x) }")
    for dim in model.graph.input[0].type.tensor_type.shape.dim:
        dim.CopyFrom(onnx.TensorShapeProto.Dimension(**declared))
    assert spelled(load(model, tmp_path).outputs[0]) == ["x_dim0", "x_dim1"]
    assert load(model, tmp_path, "x:2x3").outputs[0].shape == (2, 3)


def test_a_hint_gives_an_input_its_rank(tmp_path):
    text = "g (float[] x) => (y) { y = Relu(x) }"
    unhinted = load(text, tmp_path)
    assert unhinted.outputs[0].shape is None
    assert [warning.code for warning in unhinted.warnings] == ["unknown_rank"]
    assert spelled(load(text, tmp_path, "x:[?,3]").outputs[0]) == ["x_dim0", "3"]


@pytest.mark.parametrize(
    ("text", "weights", "expected"),
    [
        (IMAGE, (2, 5, 3, 3), (1, 5, 224, 224)),
        (
            "g (float[?, ?, ?, ?] x) => (y) { t = Transpose<perm=[0,3,1,2]>(x) y = Conv(t, w) }",
            (2, 3, 3, 3),
            (1, 224, 224, 3),
        ),
        ("g (float[?, 1, ?, ?] x) => (y) { f = Flatten(x) y = MatMul(f, w) }", (784, 2), (1, 1, 28, 28)),
        (
            """g (float[?, ?] x) => (y) <int64[1] zero = {0}> {
                 n = Shape<start=1>(x) positions = Slice(w, zero, n) y = Add(x, positions) }""",
            (77,),
            (1, 77),
        ),
    ],
)
def test_the_usual_size_is_one_that_the_model_takes(text, weights, expected, tmp_path):
    graph = load(parse(text, w=np.ones(weights, np.float32)), tmp_path)
    assert run_everything(graph, feeds_at(graph))["x"].shape == expected


def test_shapes_traced_at_export_do_not_survive(tmp_path):
    text = "g (float[n, 3] x) => (float[1, 3] y) <float[1, 3] r> { r = Relu(x) y = Neg(r) }"
    graph = load(text, tmp_path, "n=4")
    assert graph.nodes[0].source.outputs[0].shape is None
    assert list(graph.source.graph.outputs[0].shape) == [4, 3]
    assert load(text, tmp_path).source.graph.outputs[0].shape.is_dynamic(0)
