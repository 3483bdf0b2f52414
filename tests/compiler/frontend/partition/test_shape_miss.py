"""What an artifact does outside its hints, and the options that bound and choose sizes."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from kiln.base.errors import InvalidOptionsError
from kiln.compiler.frontend.ort.sessions import open_session
from tests.support import compile_artifact, model

CHAIN = "g (float[n, 3] x) => (float[n, 3] y) { a = Relu (x)  b = Tanh (a)  y = Neg (b) }"


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def kernels_ran(artifact, feeds, tmp_path):
    """Whether ONNX Runtime's own trace of the call shows a partition."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    options.register_custom_ops_library(str(artifact.dir / "kernels.so"))
    session = onnxruntime.InferenceSession(artifact.dir / "model.onnx", options)
    session.run(None, feeds)
    return "kiln_partition_0" in Path(session.end_profiling()).read_text()


def assert_falls_back(artifact, tmp_path, inside, outside):
    assert artifact.report.partitions and artifact.report.summary.verified == "model"
    assert all(part.max_error is not None for part in artifact.report.partitions)
    assert "repaired" not in {warning.code for warning in artifact.report.warnings}
    for expected, cases in ((True, inside), (False, outside)):
        for feeds in cases:
            artifact.assert_matches(feeds)
            assert kernels_ran(artifact, feeds, tmp_path) == expected


def test_with_nothing_compiled_the_model_is_one_file_that_needs_no_library(tmp_path):
    text = "g (float[n, 600] x) => (float[n, 600] y) { a = Relu (x)  y = MatMul (a, w) }"
    network = model(text, initializers={"w": normal(600, 600)})
    artifact = compile_artifact(
        network, tmp_path, hints="n=1..4", blocklist_nodes=["0-1"], run_timeout_ms=999
    )
    assert not artifact.report.partitions and not (artifact.dir / "model.onnx.data").exists()
    feeds, files = {"x": normal(4, 600)}, (artifact.dir / "model.onnx", artifact.original)
    ours, theirs = (open_session(each.read_bytes()).run(None, feeds) for each in files)
    np.testing.assert_array_equal(ours, theirs)
    artifact.assert_matches(feeds)


def test_a_range_is_checked_before_the_nodes_on_onnxruntime(tmp_path):
    text = "g (float[n, 3] x, float[4, 3] z) => (float[4, 3] y) { a = Relu (z)  y = Add (a, x) }"
    artifact = compile_artifact(model(text), tmp_path, hints="n=1..4", blocklist_ops=["Add"])
    artifact.assert_matches({"x": normal(4, 3), "z": normal(4, 3)})
    # The Add would fail too.
    with pytest.raises(Exception, match=r"'n'.*5.*1.*4"):
        artifact.run({"x": normal(5, 3), "z": normal(4, 3)})


def test_a_range_holds_on_inputs_that_no_partition_reads(tmp_path):
    text = """g (float[n, 3] x, string[n, words] s, float[n] unused) => (float[n, 3] y, string[n, words] t) {
        y = Relu (x)  t = Identity (s) }"""
    artifact = compile_artifact(model(text), tmp_path, hints="n=2..4", max_seq_size=6)
    feeds = {"x": normal(2, 3), "s": np.full((2, 6), "a", object), "unused": normal(3)}
    artifact.assert_matches(feeds)
    with pytest.raises(Exception, match=r"'words'.*7"):
        artifact.run(feeds | {"s": np.full((2, 7), "a", object)})
    with pytest.raises(Exception, match=r"'n in unused'.*1"):
        artifact.run(feeds | {"unused": normal(1)})


def test_fallback_runs_the_original_outside_ranges_and_fixed_sizes(tmp_path):
    text = """g (float[n, m] x, float[n, 1] z, float gain)
            => (float[n, m] y, int64[1] width, float[n, 1] z, float w, float[n, m] y) {
        width = Shape <start = 1> (x)  count = Cast <to = 1> (width)  a = Div (x, count)
        b = Max (a, count, w)  c = Add (b, z)  y = Mul (c, gain) }"""
    proto = model(text, initializers={"w": np.float32(-1), "gain": np.float32(2)})
    options = {"on_shape_miss": "fallback", "blocklist_ops": ["Max"]}
    artifact = compile_artifact(proto, tmp_path, hints="n=2..4,m=5", **options)
    written = onnx.load(artifact.dir / "model.onnx").graph
    assert (written.input, written.output) == (proto.graph.input, proto.graph.output)

    def feeds(n, m, rows=None):
        return {"x": 40 * normal(n, m), "z": normal(rows or n, 1)}

    inside = [feeds(2, 5), feeds(4, 5) | {"gain": np.array(7, np.float32)}]
    assert_falls_back(artifact, tmp_path, inside, [feeds(1, 5), feeds(5, 5), feeds(3, 6), feeds(3, 5, 1)])


def test_fallback_takes_other_ranks_in_an_old_model(tmp_path):
    proto = model(
        "g (float[] x, float[1] w) => (float[] y) { y = Mul (x, w) }", opset=7, initializers={"w": normal(1)}
    )
    proto.ir_version = 3
    artifact = compile_artifact(proto, tmp_path, hints={"x": ["?", 3]}, on_shape_miss="fallback")
    outside = [{"x": normal(*shape)} for shape in ((), (3,), (2, 4), (2, 3, 1))]
    assert_falls_back(artifact, tmp_path, [{"x": normal(9, 3)}], outside)


def test_fallback_needs_no_operator_that_opset_6_lacks(tmp_path):
    artifact = compile_artifact(model(CHAIN, opset=6), tmp_path, hints="n=2..4", on_shape_miss="fallback")
    assert_falls_back(artifact, tmp_path, [{"x": normal(4, 3)}], [{"x": normal(5, 3)}])


def test_fallback_returns_maps(tmp_path):
    text = """g (float[n, 2] x) => (seq(map(int64, float)) scores) {
        p = Softmax (x)  scores = ai.onnx.ml.ZipMap <classlabels_int64s = [3, 8]> (p) }"""
    artifact = compile_artifact(model(text), tmp_path, max_batch_size=2, on_shape_miss="fallback")
    for rows in (2, 3):
        feeds = {"x": np.zeros((rows, 2), np.float32)}
        assert artifact.run(feeds) == [[{3: 0.5, 8: 0.5}] * rows]
        assert kernels_ran(artifact, feeds, tmp_path) == (rows == 2)


def test_bounds_apply_where_no_hint_does_and_profiles_choose_the_checks(tmp_path):
    text = "g (float[b, s, d] x, float[k] z) => (float[b, s, d] y, float[k] t) { y = Relu (x)  t = Neg (z) }"
    profiles = [{"b": 1, "s": 8, "d": 20, "k": 9}, {"b": 2, "s": 1}]
    hints = {"x": ["?", "?", 20], "k": "1..9"}
    artifact = compile_artifact(
        model(text), tmp_path, hints=hints, max_batch_size=2, max_seq_size=8, profiles=profiles
    )
    assert [check.input_shapes["x"] for check in artifact.report.checks[:2]] == [(1, 8, 20), (2, 1, 20)]
    artifact.assert_matches({"x": normal(2, 7, 20), "z": normal(9)})
    for shape, name in (((3, 8, 20), "'b'"), ((2, 9, 20), "'s'"), ((2, 8, 19), "Expected: 20")):
        with pytest.raises(Exception, match=name):
            artifact.run({"x": normal(*shape), "z": normal(9)})


def test_a_profile_cannot_contradict_a_fixed_size(tmp_path):
    with pytest.raises(InvalidOptionsError, match="fix it at 2"):
        compile_artifact(model(CHAIN), tmp_path, hints="x:2x3", profiles=[{"n": 4}])
