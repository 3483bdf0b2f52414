"""precision "int8", with samples and without."""

import numpy as np
import onnx
import pytest

from kiln.base.errors import VerificationError
from kiln.compiler.commands.explain import explain_model
from kiln.compiler.commands.verify import verify_artifact
from kiln.compiler.frontend.ort import sessions
from kiln.spec.request import CompileRequest
from tests.support import compile_artifact, fixed_timer, model
from tests.support.precision_models import codes, error_of, layers, names, normal, save_samples, size_of

pytestmark = pytest.mark.slow


def encoder(opset=20):
    network = model(
        """g (int64[n] ids) => (float[n, 128] y) {
            [table] e = Gather(rows, ids)
            [query] q = MatMul(e, wq)
            turned = Transpose(wk)
            [key] k = MatMul(e, turned)
            kt = Transpose(k)
            [scores] s = MatMul(q, kt)
            [soft] a = Softmax<axis=1>(s)
            [mix] m = MatMul(a, e)
            r = Add(m, e)
            [out] y = Gemm<transB=1>(r, wo, b)
        }""",
        opset=opset,
        initializers={
            "rows": normal(200, 128),
            "b": normal(128),
            **{name: normal(128, 128, seed=n, scale=0.03) for n, name in enumerate(["wq", "wk", "wo"])},
        },
    )
    network.producer_name = "tests"
    onnx.helper.set_model_props(network, {"labels": "none"})
    return network


@pytest.mark.parametrize(
    ("calibration", "opset", "hints"),
    [("dynamic", 20, "n=1..16"), ("static", 9, "n=1..16"), ("static", 20, "n=12")],
)
def test_weights_become_bytes(tmp_path, calibration, opset, hints):
    feeds = [{"ids": np.arange(start, start + 12)} for start in (0, 50, 100)]
    samples = save_samples(tmp_path, *feeds) if calibration == "static" else ()
    artifact = compile_artifact(encoder(opset), tmp_path, hints=hints, samples=samples, precision="int8")
    report, section = artifact.report, artifact.report.precision
    assert (section.calibration, section.fp32_nodes, report.fallback_nodes) == (calibration, (), ())
    assert [(node.name, node.position) for node in section.nodes] == [
        *[("table", 0), ("query", 1), ("key", 3), ("out", 9)]
    ]
    assert {node.name: node.position for node in report.partitions[0].nodes}["soft"] == 6
    assert 1e-3 < report.summary.max_error == section.max_error < 0.05
    assert section.min_cosine == 0.99 < report.summary.cosine == section.cosine < 1
    assert 0.8 < report.summary.top1_agreement == section.top1_agreement <= 1
    assert 1e-3 < error_of(artifact, feeds[1]) < 0.05
    assert size_of(artifact) < 0.35 * artifact.original.stat().st_size
    written = onnx.load(artifact.dir / "model.onnx")
    assert (written.producer_name, written.metadata_props[0].key) == ("tests", "labels")
    assert written.opset_import[0].version == opset
    verification = verify_artifact(artifact.dir, baseline=artifact.original, threads=1)
    assert (verification.values, verification.warnings) == ("match", ())


def residual_block():
    shapes = {"stem": (16, 3, 3, 3), "w1": (16, 16, 3, 3), "w2": (16, 16, 1, 1), "b": (16,)}
    return model(
        """g (float[n, 3, 10, 10] x) => (float[n, 16, 10, 10] y) {
            [first] s = Conv<pads=[1, 1, 1, 1]>(x, stem)
            r = Relu(s)
            [c1] p = Conv<pads=[1, 1, 1, 1]>(r, w1, b)
            h = Relu(p)
            [c2] q = Conv(h, w2, b)
            y = Add(q, r)
        }""",
        initializers={name: normal(*shape, scale=0.2) for name, shape in shapes.items()},
    )


def test_convolutions_need_samples(tmp_path):
    feeds = {"x": normal(2, 3, 10, 10)}
    options = {"hints": "n=1..2", "precision": "int8"}
    artifact = compile_artifact(residual_block(), tmp_path, samples=save_samples(tmp_path, feeds), **options)
    assert (names(artifact.report.precision.nodes), artifact.report.fallback_nodes) == (["c1", "c2"], ())
    assert error_of(artifact, feeds) == pytest.approx(artifact.report.summary.max_error, rel=0.01)
    assert 1e-3 < artifact.report.summary.max_error < 0.05
    assert "needs_calibration" in codes(compile_artifact(residual_block(), tmp_path, **options).report)


def test_on_a_gpu_the_first_convolution_is_quantised_too(tmp_path):
    onnx.save(residual_block(), tmp_path / "block.onnx")
    request = CompileRequest.parse("n=2", "cuda-sm_80", {"precision": "int8"})
    samples = save_samples(tmp_path, {"x": normal(2, 3, 10, 10)})
    report = explain_model(tmp_path / "block.onnx", request, samples)
    assert names(report.precision.nodes) == ["first", "c1", "c2"]


def with_outliers(count):
    """Huge features reach m1, which ignores them. In one scale with them, the others round to nothing."""
    spike, deaf = np.zeros(64, np.float32), normal(64, 64, scale=0.1)
    spike[:count], deaf[:count] = 3000, 0
    return model(
        """g (float[4, 64] x) => (float[4, 64] y) {
            [m0] a = MatMul(x, w0)
            b = Add(a, spike)
            [m1] c = MatMul(b, deaf)
            [m2] y = MatMul(c, w0)
        }""",
        initializers={"w0": normal(64, 64, seed=1, scale=0.1), "spike": spike, "deaf": deaf},
    )


@pytest.mark.parametrize("is_static", [False, True])
def test_a_node_that_passes_the_tolerance_goes_back_to_fp32(tmp_path, is_static):
    feeds = {"x": normal(4, 64)}
    options = {"precision": "int8", "samples": save_samples(tmp_path, feeds) if is_static else ()}
    artifact = compile_artifact(with_outliers(9), tmp_path, **options)
    section = artifact.report.precision
    assert names(section.nodes) == ["m0", "m2"]
    assert [(node.name, node.position, node.code) for node in section.fp32_nodes] == [("m1", 2, "tolerance")]
    assert error_of(artifact, feeds) < 0.05
    with pytest.raises(VerificationError, match="Remove some from precision_allow"):
        compile_artifact(with_outliers(9), tmp_path, precision_allow="m1", **options)


def test_a_few_huge_channels_stay_in_float32_inside_the_product_s_kernel(tmp_path):
    artifact = compile_artifact(with_outliers(8), tmp_path, precision="int8", debug=True)
    assert names(artifact.report.precision.nodes) == ["m0", "m1", "m2"]
    assert error_of(artifact, {"x": normal(4, 64, seed=5)}) < 0.05
    assert not [
        call
        for call in artifact.report.partitions[0].calls
        if "m1/MatMul" in call.nodes and "m1" not in call.nodes
    ]


def test_gemm_s_attributes_and_a_table_along_another_axis(tmp_path):
    network = model(
        """g (float[64, 5] x, int64[5] ids) => (float[5, 48] y) {
            [gemm] p = Gemm<transA=1, alpha=0.5, beta=-2.0>(x, w, b)
            [table] columns = Gather<axis=1>(rows, ids)
            turned = Transpose(columns)
            y = Add(p, turned)
        }""",
        initializers={"w": normal(64, 48, scale=0.3), "b": normal(48), "rows": normal(48, 30)},
    )
    artifact = compile_artifact(network, tmp_path, precision="int8", require_full=True)
    assert names(artifact.report.precision.nodes) == ["gemm", "table"]
    assert 1e-3 < error_of(artifact, {"x": normal(64, 5), "ids": np.array([29, 0, -3, 7, 7])}) < 0.02


def test_it_is_judged_on_a_sample_that_calibration_did_not_see(tmp_path):
    """Either sample's range would clip all of the other."""
    network = model(
        "g (float[1, 16, 6, 6] x) => (float[1, 16, 6, 6] y) { [c] y = Conv(x, w) }",
        initializers={"w": normal(16, 16, 1, 1)},
    )
    image = abs(normal(1, 16, 6, 6))
    for other, returned in [(image, []), (-image, ["tolerance"])]:
        samples = save_samples(tmp_path, {"x": image}, {"x": other})
        section = compile_artifact(network, tmp_path, samples=samples, precision="int8").report.precision
        assert [node.code for node in section.fp32_nodes] == returned


def test_what_cannot_be_compared_is_not_quantised(tmp_path):
    network = model(
        "g (float[4, 64] x) => (float[4, 64] y) { [m] p = MatMul(x, w) y = Mul(p, void) }",
        initializers={"w": normal(64, 64), "void": np.float32("nan")},
    )
    section = compile_artifact(network, tmp_path, precision="int8", verify=False).report.precision
    assert (section.nodes, [node.code for node in section.fp32_nodes]) == ((), ["needs_samples"])


@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_min_cosine_is_held_and_the_allowance_goes_to_the_larger_product(tmp_path, precision):
    network = model(
        """g (float[32, 64] x) => (float[32, 1024] y) {
            [small] h = MatMul(x, narrow)
            [large] y = MatMul(h, wide)
        }""",
        initializers={"narrow": normal(64, 64), "wide": normal(64, 1024)},
    )
    both = compile_artifact(network, tmp_path, precision=precision).report.summary.cosine
    least = 1 - 0.8 * (1 - both)
    section = compile_artifact(network, tmp_path, precision=precision, min_cosine=least).report.precision
    assert (names(section.nodes), section.min_cosine) == (["large"], least)
    assert section.cosine >= least
    assert "min_cosine" in section.fp32_nodes[0].reason


def test_options_name_the_uploaded_nodes(tmp_path):
    artifact = compile_artifact(
        layers(count=4),
        tmp_path,
        hints="n=1..4",
        precision="int8",
        precision_deny=[2],
        precision_allow=["1"],
        blocklist_nodes=[4],
        on_shape_miss="fallback",
    )
    report = artifact.report
    assert names(report.precision.nodes) == ["m0", "m3"]
    returned = [(node.name, node.code) for node in report.precision.fp32_nodes]
    assert returned == [("Tanh_1", "unsupported"), ("m2", "on_onnxruntime")]
    assert [(node.name, node.position) for node in report.fallback_nodes] == [("m2", 4)]
    assert error_of(artifact, {"h0": normal(9, 64)}) < 0.1


def test_int8_that_is_slower_than_the_original_is_dropped(tmp_path):
    artifact = compile_artifact(
        layers(count=1), tmp_path, hints="n=2", precision="int8", keep="faster", timer=fixed_timer(0.5)
    )
    assert [node.code for node in artifact.report.precision.fp32_nodes] == ["not_faster"]
    assert error_of(artifact, {"h0": normal(2, 64)}) == 0


def test_a_quantised_model_is_compiled_as_it_is_and_never_saturates(tmp_path):
    """These bytes overflow the 16-bit sums of ONNX Runtime's fast path on x86 without VNNI."""
    network = model(
        "g (uint8[2, 64] x) => (int32[2, 32] y) { p = MatMulInteger(x, w) y = Abs(p) }",
        initializers={"w": np.full((64, 32), 127, np.int8)},
    )
    feeds = {"x": np.full((2, 64), 255, np.uint8)}
    samples = save_samples(tmp_path, feeds)
    artifact = compile_artifact(network, tmp_path, samples=samples, precision="int8", blocklist_ops="Abs")
    assert "nothing_narrowed" in codes(artifact.report)
    assert [node.op_type for node in artifact.report.fallback_nodes] == ["Abs"]
    assert (artifact.run(feeds)[0] == 255 * 127 * 64).all()
    artifact.assert_matches(feeds)


@pytest.mark.parametrize(
    "body",
    [
        "p = MatMulInteger(x, w, u, z) q = MatMulInteger(x, v, u, z) r = Add(p, q) y = Cast<to=1>(r)",
        "p = MatMulInteger(x, w) q = MatMulInteger(x, w, u) r = Add(p, q) y = Cast<to=1>(r)",
        """a = DequantizeLinear(x, s, u) b = DequantizeLinear(w, s, z)
           t = Abs(x) c = DequantizeLinear(t, s, u)
           p = MatMul(a, b) q = MatMul(c, b) y = Add(p, q)""",
        """a = DequantizeLinear(x, s, u) b = DequantizeLinear<axis=1>(w, columns)
           p = MatMul(a, b) y = Add(p, p)""",
    ],
)
def test_exact_sessions_take_shared_weights_and_missing_zero_points(tmp_path, monkeypatch, body):
    monkeypatch.setattr(sessions, "saturates_bytes", lambda: True)
    weights = np.full((64, 32), 127, np.int8)
    constants = {"w": weights, "v": weights, "u": np.uint8(0), "z": np.int8(0), "s": np.float32(1)}
    constants["columns"] = np.ones(32, np.float32)
    network = model(f"g (uint8[2, 64] x) => (float[2, 32] y) {{ {body} }}", initializers=constants)
    onnx.save(network, tmp_path / "m.onnx", save_as_external_data=True)
    session = sessions.open_session(tmp_path / "m.onnx", exact=True)
    assert (session.run(None, {"x": np.full((2, 64), 255, np.uint8)})[0] == 2 * 255 * 127 * 64).all()
