import numpy as np
import onnx
import pytest

from kiln import artifact as artifacts
from kiln.base.errors import InvalidModelError, InvalidOptionsError, InvalidTargetError, NotFullyCompiledError
from kiln.spec.report import Report
from kiln.target import LEVELS
from tests.support import (
    assert_equal_values,
    assert_pipeline_compiles,
    compile_artifact,
    fixed_timer,
    model,
)
from tests.support.targets import runnable_names

CHAIN = "g (float[n, 3] x) => (float[n, 3] y) { a = Relu (x)  [middle] b = Tanh (a)  y = Neg (b) }"
FOREIGN_TARGET = next(target for target in LEVELS if target not in runnable_names())


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def warnings(artifact):
    return {warning.code for warning in artifact.report.warnings}


def op_types(artifact):
    nodes = onnx.load(artifact.dir / "model.onnx").graph.node
    nodes = [node for node in nodes if not node.name.startswith("kiln_guard_")]
    return ["partition" if node.domain.startswith("ai.kiln.") else node.op_type for node in nodes]


def test_a_declined_op_in_the_middle_stays_on_onnx_runtime(tmp_path):
    text = """g (float[steps, 2, 9, 12] x) => (float[steps, 5] y) {
        a = MatMul (x, before)  b = Tanh (a)
        h = Det (b)
        c = MatMul (h, after)  y = Relu (c) }"""
    weights = {"before": normal(12, 9), "after": normal(2, 5)}
    artifact = compile_artifact(model(text, initializers=weights), tmp_path)
    assert op_types(artifact) == ["partition", "Det", "partition"]
    [node] = artifact.report.fallback_nodes
    assert (node.op_type, node.position, node.code) == ("Det", 2, "unsupported")
    assert (node.inputs, node.outputs) == (("b",), ("h",))
    assert all(call.milliseconds > 0 for part in artifact.report.partitions for call in part.calls)
    assert artifact.report.summary.verified == "model"
    assert 0 < artifact.report.summary.compiled_share < 1
    assert all(part.max_error < 1e-4 and part.timing for part in artifact.report.partitions)
    artifact.assert_matches({"x": normal(9, 2, 9, 12)})


def test_the_artifact_is_sealed_with_its_report_and_test_vectors(tmp_path):
    artifact = assert_pipeline_compiles(model(CHAIN), tmp_path, hints="n=1..40")
    manifest = artifacts.verify_checksums(artifact.dir)
    top_level = {"kernels.so", "manifest.json", "model.onnx", "report.json", "test_vectors", "usual_inputs"}
    top_level |= {"config.pbtxt", "kiln_autoload.py", "kiln_autoload.so"}
    assert {path.name for path in artifact.dir.iterdir()} == top_level
    assert (manifest.shape_ranges["n"].min, manifest.shape_ranges["n"].max) == (1, 40)
    assert Report.model_validate_json((artifact.dir / "report.json").read_text()) == artifact.report
    assert artifact.report.summary.compiled_share == 1
    vectors = artifact.dir / "test_vectors" / "test_data_set_0"
    x, y = (onnx.numpy_helper.to_array(onnx.load_tensor(vectors / f"{n}_0.pb")) for n in ("input", "output"))
    assert_equal_values(artifact.run({"x": x})[0], y)


def test_keep_faster_keeps_only_a_win(tmp_path):
    won = compile_artifact(model(CHAIN), tmp_path, keep="faster", timer=fixed_timer(1.04))
    assert op_types(won) == ["partition"] and won.report.summary.speedup == 1.04
    lost = compile_artifact(model(CHAIN), tmp_path, keep="faster", timer=fixed_timer(1.02))
    assert op_types(lost) == ["Relu", "Tanh", "Neg"] and "not_faster" in warnings(lost)
    assert lost.report.summary.compiled_share == 0
    lost.assert_matches({"x": normal(4, 3)})


def test_require_full_names_the_nodes_in_the_way(tmp_path):
    with pytest.raises(NotFullyCompiledError, match=r"'middle'.*blocklist_ops"):
        compile_artifact(model(CHAIN), tmp_path, require_full=True, blocklist_ops=["Tanh"])


def test_random_ops_get_the_same_draws_but_ship_unseeded(tmp_path):
    text = "g (float[n, 9] x) => (float[n, 9] y) { a = Relu (x)  r = RandomNormalLike (a)  y = Add (a, r) }"
    artifact = compile_artifact(model(text), tmp_path)
    assert op_types(artifact) == ["partition", "RandomNormalLike", "partition"]
    assert artifact.report.summary.verified == "model" and artifact.report.summary.max_error < 1e-6
    assert not onnx.load(artifact.dir / "model.onnx").graph.node[1].attribute


def test_without_usable_inputs_nothing_is_compiled_until_samples_come(tmp_path):
    proto = model("g (float[4] x) => (float[4] y) <float c = {50}> { a = Sub (x, c)  y = Sqrt (a) }")
    artifact = compile_artifact(proto, tmp_path)
    assert op_types(artifact) == ["Sub", "Sqrt"] and "needs_samples" in warnings(artifact)
    assert artifact.report.summary.verified == "no"
    assert_pipeline_compiles(proto, tmp_path, {"x": normal(4) + 99})


def test_a_foreign_target_is_built_only_without_verification(tmp_path):
    with pytest.raises(InvalidTargetError, match="verify"):
        compile_artifact(model(CHAIN), tmp_path, target=FOREIGN_TARGET)
    summary = compile_artifact(model(CHAIN), tmp_path, target=FOREIGN_TARGET, verify=False).report.summary
    assert (summary.verified, summary.speedup, summary.compiled_share) == ("no", None, 1)


def test_a_model_that_onnx_runtime_cannot_load_is_refused(tmp_path):
    with pytest.raises(InvalidModelError, match="Nonesuch"):
        compile_artifact(model("g (float[2] x) => (float[2] y) { y = com.microsoft.Nonesuch (x) }"), tmp_path)


def test_an_unknown_pass_is_refused(tmp_path):
    with pytest.raises(InvalidOptionsError, match="Did you mean 'fold_constants'"):
        compile_artifact(model(CHAIN), tmp_path, disable_passes=["fold_constant"])


def test_passes_can_be_switched_off_and_debug_lists_each_stage(tmp_path):
    text = """g (float[n, 4] x) => (float[n, 4] y) <float two = {2}> {
        [folded] k = Sqrt (two)  a = MatMul (x, w)  b = Mul (a, k)  [last] y = Tanh (b) }"""
    original = model(text, initializers={"w": np.eye(4, dtype=np.float32)})
    usual = compile_artifact(original, tmp_path, debug=True)
    plain = compile_artifact(original, tmp_path, debug=True, disable_passes="fuse, fold_constants")
    assert usual.report.fusions and not plain.report.fusions and not plain.report.fallback_nodes
    assert "(constant) = Sqrt" in (usual.dir / "debug/graph.txt").read_text()
    assert "(constant) = Sqrt" not in (plain.dir / "debug/graph.txt").read_text()
    for listing in ("graph.txt", "partitions.txt", "partition_0.txt"):
        assert "'last'" in (usual.dir / "debug" / listing).read_text()
    assert all((usual.dir / f"debug/{name}.tir").exists() for name in usual.report.partitions[0].kernels)
    plain.assert_matches({"x": np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)})
