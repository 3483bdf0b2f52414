"""What the host does around the kernels: it vouches for the weights, logs sizes, and keeps a deadline."""

import gc
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from kiln.base.errors import InvalidHintsError
from kiln.spec.hints import Extent
from kiln.spec.request import CompileRequest
from tests.support import compile_artifact, model
from tests.support.graphs import normal

LAYOUTS = {
    "one partition": {},
    "weights on ORT": {"blocklist_ops": ["MatMul"]},
    "fallback": {"on_shape_miss": "fallback", "hints": "batch=1..8,length=1..64"},
}


def layer(seed=0, width=600):
    text = f"""g (float[batch, length, {width}] x) => (float[batch, length, {width}] y) {{
        a = Relu(x) b = MatMul(a, w) y = Tanh(b) }}"""
    return model(text, initializers={"w": normal(width, width, seed=seed) / 30})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_another_artifacts_weights_are_an_error(tmp_path, layout):
    ours, other = (compile_artifact(layer(seed), tmp_path, **LAYOUTS[layout]) for seed in (1, 2))
    feeds = {"x": normal(9, 2, 600)}  # outside the hints of the fallback
    ours.assert_matches(feeds)
    shutil.copyfile(other.dir / "model.onnx.data", ours.dir / "model.onnx.data")
    with pytest.raises(Exception, match="weights are another artifact's"):
        ours.run(feeds)


def logged_hints(path, **options):
    return CompileRequest.parse(path.read_text(), None, options).shape_hints


@pytest.mark.parametrize("layout", ["one partition", "weights on ORT", "fallback"])
def test_the_log_has_every_call_and_every_miss(tmp_path, monkeypatch, layout):
    monkeypatch.setenv("KILN_SHAPE_LOG", str(log := tmp_path / "sizes.log"))
    artifact = compile_artifact(
        layer(width=8), tmp_path, **{"hints": "batch=1..8,length=1..64"} | LAYOUTS[layout]
    )
    assert not log.exists()
    session = artifact.session()
    for length in [3, *[37] * 500, *range(1, 60)]:
        session.run(None, {"x": normal(2, length, 8)})
    for _ in range(500):
        session.run(None, {"x": normal(2, 37, 8)})
    try:
        session.run(None, {"x": normal(20, 300, 8)})
    except Exception as error:
        assert "outside the range" in str(error)
    assert logged_hints(log)["length"].max == 300  # at once, since the process may be killed
    del session
    gc.collect()
    assert logged_hints(log) == {"batch": Extent(2, 2, 20), "length": Extent(1, 37, 300)}
    assert "2:1060\t20:1\n" in log.read_text()


def test_processes_and_artifacts_share_a_log_of_bounded_size(tmp_path, monkeypatch):
    graph = model("g (float[?] x) => (float[?] y) { y = Relu(x) }")
    first, second = (compile_artifact(graph, tmp_path, name=name).dir for name in ("first", "second"))
    monkeypatch.setenv("KILN_SHAPE_LOG", "sizes.log")
    program = """if True:
        import sys, numpy, kiln
        session = kiln.load(sys.argv[1])
        for size in range(int(sys.argv[2]), int(sys.argv[3])):
            session.run(None, {"x": numpy.zeros(size, "f")})"""
    calls = [(first, 10, 3000), (first, 3000, 6001), (second, 7, 8)]
    processes = [
        subprocess.Popen([sys.executable, "-c", program, *map(str, each)], cwd=tmp_path) for each in calls
    ]
    assert [process.wait() for process in processes] == [0, 0, 0]
    log = tmp_path / "sizes.log"
    assert log.stat().st_size < 2000
    found = logged_hints(log, name="first")["x_dim0"]
    assert (found.min, found.max) == (10, 6000) and abs(found.opt - 3005) < 3005 / 8
    assert logged_hints(log, name="second") == {"x_dim0": Extent.fixed(7)}
    with pytest.raises(InvalidHintsError, match=r"\['first', 'second'\]"):
        logged_hints(log)
    again = compile_artifact(graph, tmp_path, hints=log.read_text(), name="second")
    assert again.report.inputs[0].shape == (7,)


def test_an_input_that_a_hint_gave_its_rank_keeps_it(tmp_path, monkeypatch):
    graph = model("g (float[] x) => (float[] y) { y = Relu(x) }")
    artifact = compile_artifact(graph, tmp_path, hints="x:?x?")
    monkeypatch.setenv("KILN_SHAPE_LOG", str(log := tmp_path / "sizes.log"))
    artifact.run({"x": normal(3, 5)})
    assert compile_artifact(graph, tmp_path, hints=log.read_text()).report.inputs[0].shape == (3, 5)


@pytest.mark.parametrize("place", ["notes.txt", "missing/sizes.log", "."])
def test_a_log_that_cannot_be_used_fails_no_call_and_loses_no_file(tmp_path, monkeypatch, capfd, place):
    artifact = compile_artifact(layer(width=8), tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    monkeypatch.setenv("KILN_SHAPE_LOG", str(tmp_path / place))
    artifact.assert_matches({"x": normal(1, 2, 8)}, {"x": normal(1, 3, 8)})
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert capfd.readouterr().err.count("KILN_SHAPE_LOG") == 1


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("layout", ["one partition", "fallback"])
@pytest.mark.slow
def test_a_run_past_its_limit_fails_and_the_session_goes_on(tmp_path, layout, threads):
    text = """g (float[N, 8] a, float[8, M] b) => (float[N] y) <int64[1] k = {1}> {
        p = MatMul(a, b) s = Sin(p) t = Tan(s) y = ReduceSum<keepdims = 0>(t, k) }"""
    options = LAYOUTS[layout] | {"hints": "N=1..8..100000,M=1..8..100000"}
    artifact = compile_artifact(model(text), tmp_path, run_timeout_ms=300, **options)
    session, small = artifact.session(threads), {"a": normal(3, 8), "b": normal(8, 4)}
    before = session.run(None, small)
    with pytest.raises(Exception, match="stopped at its limit of 300 ms"):
        session.run(None, {"a": normal(20_000, 8), "b": normal(8, 10_000)})
    np.testing.assert_array_equal(session.run(None, small), before)


def test_the_limit_is_for_the_whole_run_and_not_for_each_partition(tmp_path):
    text = """g (float[4] x, float limit) => (float[4] y) <bool go = {1}, float one = {1}, float zero = {0}> {
        count, y = Loop("", go, zero, x) <body = b (int64 i, bool c, float n, float[4] v)
            => (bool more, float m, float[4] w) {
            m = Add(n, one) more = Less(m, limit) s = Sin(v) w = Tanh(s) }> }"""
    artifact = compile_artifact(model(text), tmp_path, run_timeout_ms=200)
    assert artifact.report.partitions and artifact.report.fallback_nodes
    onnx.checker.check_model(artifact.dir / "model.onnx")
    with pytest.raises(Exception, match="stopped at its limit"):
        artifact.run({"x": normal(4), "limit": np.array(np.inf, np.float32)})
    artifact.assert_matches({"x": normal(4), "limit": np.array(3, np.float32)})
