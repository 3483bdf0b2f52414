"""Real compiles of every kind of graph: what is compiled, what stays, and that the values are ORT's."""

import shutil

import numpy as np
import onnx
import pytest

from kiln.compiler.frontend.ort.sessions import open_session
from kiln.compiler.frontend.partition import model_file
from kiln.compiler.measure.stopwatch import Stopwatch
from kiln.compiler.pipeline import compile_model
from kiln.spec.request import CompileRequest
from tests.support import (
    Artifact,
    assert_equal_values,
    assert_pipeline_compiles,
    compile_artifact,
    fixed_timer,
    model,
)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_leaves(artifact, op_types, *feeds):
    """Just these op types stay on ONNX Runtime, none through repair, and the values match."""
    report = artifact.report
    assert {node.op_type for node in report.fallback_nodes} == set(op_types.split()), report.fallback_nodes
    assert report.partitions and report.summary.verified == "model"
    assert "repaired" not in {warning.code for warning in report.warnings}
    for each in feeds:
        artifact.assert_matches(each)


def test_what_follows_a_size_from_data_is_compiled(tmp_path):
    text = """g (float[n] x, float[1, k, 4] boxes, float[1, 1, k] scores, int64 count)
            => (float[a] picked, float[b, 4] best, float[c, n] table)
        <int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64[1] most = {5}, int64[1] axis = {1},
         float[1] overlap = {0.5}, float[1] least = {0.2}> {
        r = Relu (x)  where = NonZero (r)  row = Gather (where, zero)  g = Gather (x, row)  picked = Exp (g)
        s = Tanh (scores)  kept = NonMaxSuppression (boxes, s, most, overlap, least)
        which = Gather <axis = 1> (kept, two)  all = Gather (boxes, zero)  best = Gather (all, which)
        steps = Range (zero, count, one)  f = Cast <to = 1> (steps)  u = Unsqueeze (f, axis)
        table = Mul (u, x) }"""
    feeds = [
        {
            "x": normal(n) + shift,
            "boxes": normal(1, k, 4),
            "scores": normal(1, 1, k) + shift,
            "count": np.array(c),
        }
        for n, k, shift, c in ((37, 9, 0, 21), (3, 2, -9, 0), (1, 1, 9, 1))
    ]
    assert_leaves(compile_artifact(model(text), tmp_path), "NonZero NonMaxSuppression Range", *feeds)


def test_unnamed_dimensions_broadcast_at_the_call(tmp_path):
    text = "g (float[?, ?] x, float[?, ?] z) => (float[?, ?] y) { a = Add (x, z)  y = Softmax (a) }"
    shapes = [((4, 5), (4, 5)), ((1, 5), (4, 1)), ((4, 19), (1, 1)), ((1, 1), (0, 3))]
    artifact = assert_pipeline_compiles(
        model(text), tmp_path, *({"x": normal(*a), "z": normal(*b)} for a, b in shapes)
    )
    with pytest.raises(Exception, match="broadcast"):
        artifact.run({"x": normal(2, 5), "z": normal(3, 5)})


def test_an_old_opset_with_weights_listed_as_inputs(tmp_path):
    text = """g (float[n, 2, 3] x, float[6, 4] w, float[4] b) => (float[n, 3, 1] y) {
        s = Softmax (x)  f = Flatten (s)  g = Gemm (f, w, b)  m = Mul (g, b)
        c = Clip <min = -0.5, max = 0.5> (m)
        t = Slice <starts = [1], ends = [4], axes = [1]> (c)  y = Unsqueeze <axes = [2]> (t) }"""
    proto = model(text, opset=7, initializers={"w": normal(6, 4), "b": normal(4)})
    proto.ir_version = 3
    artifact = compile_artifact(proto, tmp_path, blocklist_ops=["Mul"], max_batch_size=8)
    assert_leaves(artifact, "Mul", {"x": normal(5, 2, 3)})
    assert onnx.load(artifact.dir / "model.onnx").ir_version == 3
    assert [value.name for value in artifact.session().get_inputs()] == ["x"]


def test_local_functions_and_contrib_ops(tmp_path):
    proto = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18, "local": 1, "com.microsoft": 1]>
        g (float[n, 3, 3] x) => (float[n, 3, 3] y) {
            a = local.Leak <slope = 0.3> (x)  i = com.microsoft.Trilu (a)  y = local.Twice (i) }
        <domain: "local", opset_import: ["": 18]>
        Leak <slope> (p) => (q) { q = LeakyRelu <alpha: float = @slope> (p) }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Twice (p) => (q) { h = local.Leak <slope = 0.5> (p)  q = Add (h, p) }""")
    artifact = compile_artifact(proto, tmp_path)
    assert_leaves(artifact, "Trilu", {"x": normal(4, 3, 3)})


def test_a_classifier_pipeline_with_strings_sequences_and_maps(tmp_path):
    text = """g (float[n, 2] x, string[n, 1] colour, seq(float[]) extra)
            => (string[n] label, seq(map(string, float)) scores, seq(float[]) more, float[?] joined) {
        code = ai.onnx.ml.LabelEncoder <keys_strings = ["red"], values_floats = [2.0]> (colour)
        scaled = ai.onnx.ml.Scaler <offset = [1.0, 2.0], scale = [0.5, 2.0]> (x)
        features = Add (scaled, code)
        label, raw = ai.onnx.ml.LinearClassifier <classlabels_strings = ["no", "yes"],
            coefficients = [1.0, -1.0, -1.0, 1.0], intercepts = [0.0, 0.1]> (features)
        p = Softmax (raw)
        scores = ai.onnx.ml.ZipMap <classlabels_strings = ["no", "yes"]> (p)
        top = ReduceMax <axes = [1], keepdims = 0> (p)
        more = SequenceInsert (extra, top)  joined = ConcatFromSequence <axis = 0> (more) }"""
    proto = model(text.replace("seq(float[])", "seq(float[?])"), opset=17)
    proto.opset_import[1].version = 2
    artifact = compile_artifact(proto, tmp_path)
    assert_leaves(artifact, "LabelEncoder LinearClassifier ZipMap SequenceInsert ConcatFromSequence")
    feeds = {"x": normal(3, 2), "colour": np.array([["red"], ["é"], [""]], object), "extra": [normal(4)]}
    label, scores, more, joined = artifact.run(feeds)
    expected = open_session(artifact.original).run(None, feeds)
    assert list(label) == list(expected[0]) and scores == [
        pytest.approx(row, abs=1e-5) for row in expected[1]
    ]
    for ours, theirs in zip([*more, joined], [*expected[2], expected[3]], strict=True):
        assert_equal_values(ours, theirs)


CONTROL_FLOW = """g (float[n, 3] x, bool flag) => (float[n, 3] y, float[n, 3] z)
    <int64 trips = {3}, bool go = {1}, float[3] start = {0, 0, 0}> {
    a = Tanh (x)  k = Neg (w)
    b = If (flag) <then_branch = t () => (float[n, 3] p) { p = Add (a, k) },
                   else_branch = e () => (float[n, 3] q) { q = Identity (a) }>
    c = Sigmoid (b)
    d = Loop (trips, go, c) <body = l (int64 i, bool on, float[n, 3] carried)
            => (bool still, float[n, 3] next) {
        still = Identity (on)
        next = If (flag) <then_branch = t2 () => (float[n, 3] p2) { p2 = Mul (carried, a) },
                          else_branch = e2 () => (float[n, 3] q2) { q2 = Sub (carried, w) }> }>
    mean = ReduceMean <axes = [0], keepdims = 0> (d)
    last, rows = Scan <num_scan_inputs = 1, body = s (float[3] sum, float[3] row)
            => (float[3] more, float[3] out) {
        more = Add (sum, row)  out = Mul (more, mean) }> (start, d)
    y = Add (rows, last)  r = RandomUniformLike <seed = 1.0> (a)  z = Mul (r, c) }"""


def test_bodies_capture_compiled_values(tmp_path):
    proto = model(CONTROL_FLOW, opset=17, initializers={"w": normal(3)})
    artifact = compile_artifact(proto, tmp_path, hints="n=1..4", on_shape_miss="fallback")
    feeds = [{"x": normal(n, 3), "flag": np.array(flag)} for n, flag in ((3, True), (2, False), (7, True))]
    assert_leaves(artifact, "If Loop RandomUniformLike", *feeds)


def test_a_rank_that_a_loop_changes_is_not_trusted(tmp_path):
    text = """g (float[3] x, int64 trips) => (float[] y) <bool go = {1}> {
        a = Tanh (x)
        d = Loop (trips, go, a) <body = l (int64 i, bool on, float[] carried) => (bool still, float[] next) {
            still = Identity (on)  next = Unsqueeze <axes = [0]> (carried) }>
        y = Neg (d) }"""
    feeds = [{"x": normal(3), "trips": np.array(trips)} for trips in (0, 2)]
    assert_leaves(compile_artifact(model(text, opset=12), tmp_path), "Loop Unsqueeze Neg", *feeds)


@pytest.mark.parametrize("on_shape_miss", ["error", "fallback"])
def test_external_data_travels_with_the_artifact(tmp_path, monkeypatch, on_shape_miss):
    monkeypatch.setattr(model_file, "LARGE_MODEL_BYTES", 2000)
    text = """g (float[n, 20] x, bool flag) => (float[n, 20] y) {
        a = MatMul (x, w)  k = Transpose (w)
        b = If (flag) <then_branch = t () => (float[n, 20] p) { p = MatMul (a, inner) },
                       else_branch = e () => (float[n, 20] q) { c = Constant <value = float {0}> ()
                                                       q = Gemm (a, k, c) }>
        y = Relu (b) }"""
    proto = model(text, initializers={"w": normal(20, 20)})
    then_branch, else_branch = (attribute.g for attribute in proto.graph.node[2].attribute)
    then_branch.initializer.append(onnx.numpy_helper.from_array(normal(20, 20) + 1, "inner"))
    else_branch.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(normal(20), "c"))
    onnx.save(proto, tmp_path / "whole.onnx")
    upload = tmp_path / "upload" / "model.onnx"
    upload.parent.mkdir()
    onnx.save(
        proto,
        upload,
        save_as_external_data=True,
        all_tensors_to_one_file=False,
        size_threshold=0,
        convert_attribute=True,
    )
    request = CompileRequest.parse("n=1..4", None, {"keep": "all", "on_shape_miss": on_shape_miss})
    report = compile_model(
        upload, request, tmp_path / "out", stopwatch=Stopwatch(fixed_timer(2), tmp_path / "lock")
    )
    shutil.rmtree(upload.parent)
    rows = 3 if on_shape_miss == "error" else 5
    feeds = [{"x": normal(n, 20), "flag": np.array(flag)} for n in (1, rows) for flag in (True, False)]
    assert_leaves(Artifact(tmp_path / "out", tmp_path / "whole.onnx", report), "If", *feeds)


def test_every_kind_of_value_at_an_edge(tmp_path):
    text = """g (float[n, 3] x, float unused, float[0, 3] none, float[m] gain)
            => (float[n, 3] x, float[3] w, float[3] k, float[n, 3] a, float[n, 3] a, float[n, 3] same,
                float[n, 3] copy, float[0, 3] e, float y, int64[2] size, float[n, 1] first) {
        k = Neg (w)  a = Mul (x, gain)  same = Identity (a)  copy = Identity (x)  e = Relu (none)
        first, ignored = Split <axis = 1> (a, parts)  size = Shape (a)
        m1 = Max (a, w, k)  joined = Concat <axis = 0> (m1, e)  b = Add (joined, w)
        y = ReduceSum <keepdims = 0> (b) }"""
    weights = {"w": normal(3), "gain": np.float32([2]), "spare": normal(2), "parts": np.array([1, 2])}
    artifact = compile_artifact(model(text, initializers=weights), tmp_path, blocklist_ops=["Max"])
    feeds = {"x": normal(4, 3), "unused": np.zeros((), np.float32), "none": normal(0, 3)}
    assert_leaves(artifact, "Max", feeds, feeds | {"gain": normal(3)}, feeds | {"x": normal(0, 3)})


def test_outputs_may_be_inner_tensors(tmp_path):
    text = """g (float[n, 3] x, float[n, 3] z) => (float[n, 3] y) {
        a = Relu (x)  b = Tanh (a)  s = Shape (b)  c = Mul (b, w)  y = Add (c, z) }"""
    artifact = compile_artifact(
        model(text, initializers={"w": normal(3)}), tmp_path, outputs=["b", "a", "s", "w", "x"]
    )
    assert_leaves(artifact, "")
    x = normal(5, 3)
    expected = [np.tanh(x.clip(0)), x.clip(0), np.array([5, 3]), normal(3), x]
    for ours, theirs in zip(artifact.run({"x": x, "z": x}), expected, strict=True):
        assert_equal_values(ours, theirs)
