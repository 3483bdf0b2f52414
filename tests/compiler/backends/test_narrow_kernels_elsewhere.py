"""Integer and half-precision kernels for processors that this host lacks, under emulation."""

import numpy as np
import pytest

from kiln.compiler.frontend.ort.sessions import open_session
from tests.support import assert_compiles, assert_equal_values, compile_artifact
from tests.support.graphs import cases, normal
from tests.support.qemu import run_emulated
from tests.support.quantized_networks import integer_convolutions, integer_matmuls, signed, unsigned

pytestmark = pytest.mark.kernels


def assert_emulated_values(artifact, feeds, processor):
    for given in feeds:
        results = run_emulated(artifact, given, processor)
        assert isinstance(results, dict), results
        expected = open_session(artifact.original, exact=True).run(list(results), given)
        for data, array in zip(results.values(), expected, strict=True):
            assert_equal_values(np.frombuffer(data, array.dtype, array.size).reshape(array.shape), array)


def exact_in_halves():
    """Operands that both narrow types hold exactly, so that the results are float32's."""
    weights = {"w": normal(37, 50), "filters": normal(9, 5, 3, 3), "table": normal(11, 20)}
    graph = cases(
        "float[7, 37] x, float[1, 5, 6, 6] image, int64[3] ids",
        "MatMul (x, w)",
        "Conv <pads = [1, 1, 1, 1]> (image, filters)",
        "Gather (table, ids)",
        **{name: np.round(array * 16) / 16 for name, array in weights.items()},
    )
    x, image = (np.round(normal(*shape) * 16) / 16 for shape in ((7, 37), (1, 5, 6, 6)))
    return graph, [{"x": x, "image": image, "ids": np.array([10, 0, 4])}]


@pytest.mark.parametrize(
    ("target", "processor"),
    [("aarch64", "cortex-a53"), ("aarch64-dotprod", "neoverse-n1"), ("aarch64-i8mm", "max")],
)
@pytest.mark.parametrize("network", [integer_matmuls, integer_convolutions])
def test_integer_sums_on_arm(tmp_path, network, target, processor):
    graph, feeds, hints = network()
    artifact = compile_artifact(graph, tmp_path, hints=hints, target=target, verify=False, require_full=True)
    assert_emulated_values(artifact, feeds, processor)


def test_arm_multiplies_bfloat16_and_matrices_of_bytes(tmp_path):
    x, w = (np.round(normal(*shape) * 16) / 16 for shape in ((7, 38), (38, 50)))
    graph = cases(
        "float[7, 38] x, uint8[7, 40] codes",
        "MatMul (x, w)",
        "MatMulInteger (codes, v)",
        w=w,
        v=signed(40, 20),
    )
    artifact = compile_artifact(
        graph, tmp_path, target="aarch64-bf16", precision="bf16", verify=False, debug=True
    )
    code = "".join(path.read_text() for path in artifact.dir.glob("debug/*.tir"))
    assert '"bfloat_dot"' in code
    assert "smmla" in code
    assert_emulated_values(artifact, [{"x": x, "codes": unsigned(7, 40)}], "max")


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(("target", "processor"), [("aarch64", "cortex-a53"), ("x86-64-v3", "Haswell")])
def test_half_weights(tmp_path, target, processor, precision):
    graph, feeds = exact_in_halves()
    artifact = compile_artifact(graph, tmp_path, target=target, precision=precision, verify=False)
    assert len(artifact.report.precision.nodes) == 3
    assert_emulated_values(artifact, feeds, processor)


@pytest.mark.parametrize(
    ("target", "processor"),
    [("aarch64-dotprod", "cortex-a53"), ("aarch64-i8mm", "neoverse-n1"), ("x86-64-v4-vnni", "Haswell")],
)
def test_missing_dot_products_are_an_error(tmp_path, target, processor):
    artifact = compile_artifact(cases("float[40] x", "Relu (x)"), tmp_path, target=target, verify=False)
    assert f"needs an {target}" in run_emulated(artifact, {"x": normal(40)}, processor)


@pytest.mark.usefixtures("needs_nvcc")
@pytest.mark.parametrize(
    ("network", "precision"),
    [(integer_convolutions, "fp32"), (exact_in_halves, "fp16"), (exact_in_halves, "bf16")],
)
def test_nvcc_builds_them(tmp_path, network, precision):
    artifact = compile_artifact(
        network()[0], tmp_path, target="cuda-sm_90", precision=precision, verify=False
    )
    assert artifact.report.summary.compiled_share == 1


@pytest.mark.parametrize("network", [integer_matmuls, integer_convolutions])
def test_integers_on_a_gpu(tmp_path, cuda_device, network):
    graph, feeds, hints = network()

    def test(_):
        assert_compiles(graph, tmp_path, *feeds, hints=hints, target="cuda")

    cuda_device(test)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_halves_on_a_gpu(tmp_path, cuda_device, precision):
    graph, feeds = exact_in_halves()

    def test(_):
        artifact = compile_artifact(graph, tmp_path, target="cuda", precision=precision, require_full=True)
        assert len(artifact.report.precision.nodes) == 3
        artifact.assert_matches(feeds[0])

    cuda_device(test, architecture=80)
