"""`precision: "int4"` quantises matrices with ONNX Runtime's tools, and compiles the result."""

import numpy as np
import pytest

from kiln.compiler.search.precision.choice import choose
from kiln.spec.options import Options
from tests.support import compile_artifact, model
from tests.support.graph_loading import load
from tests.support.precision_models import error_of, names, normal, size_of


def two_layers(dtype):
    """A MatMul, and a Gemm with transposed weights and a bias."""
    element = {np.float32: "float", np.float16: "float16"}[dtype]
    weights = {"w": normal(96, 128, scale=0.1), "v": normal(64, 128, scale=0.1), "bias": normal(64)}
    return model(
        f"""g ({element}[4, 96] x) => ({element}[4, 64] y) {{
        [first] h = MatMul (x, w) a = Relu (h) [second] y = Gemm <transB = 1> (a, v, bias) }}""",
        initializers={name: array.astype(dtype) for name, array in weights.items()},
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_matrices_shrink_to_four_bits_and_are_compiled(tmp_path, dtype):
    artifact = compile_artifact(two_layers(dtype), tmp_path, precision="int4")
    report = artifact.report
    assert names(report.precision.nodes) == ["first", "second"] and not report.fallback_nodes
    assert [node.op_type for node in report.partitions[0].nodes].count("MatMulNBits") == 2
    assert size_of(artifact) < 96 * 128 + 64 * 128  # under a byte for each weight
    assert 0.01 < error_of(artifact, {"x": normal(4, 96).astype(dtype)}) < 0.2
    assert 0.01 < report.summary.max_error < 0.2


def test_nodes_past_the_tolerance_go_back(tmp_path):
    options = {"precision": "int4", "rtol": 1e-3, "blocklist_ops": ["Relu"], "precision_deny": ["first"]}
    precision = compile_artifact(two_layers(np.float32), tmp_path, **options).report.precision
    assert not precision.nodes
    assert [(node.name, node.code) for node in precision.fp32_nodes] == [("second", "tolerance")]


@pytest.mark.parametrize(("precision", "floor"), [("int4", 0.98), ("int8", 0.99), ("fp16", 0.99)])
def test_no_limit_moves_another(tmp_path, precision, floor):
    graph = load(two_layers(np.float32), tmp_path)

    def limits(**options):
        selection = choose(graph, Options(precision=precision, **options), {})
        return (
            selection.tolerance.of(np.dtype(np.float32)),
            selection.tolerance.flips,
            selection.budget.min_cosine,
        )

    tolerance, flips, cosine = limits()
    assert cosine == floor
    for least in (0.5, 0.999):
        assert limits(min_cosine=least) == (tolerance, flips, least)
    for rtol in (1e-3, 0.9):
        assert limits(rtol=rtol)[2] == floor


@pytest.mark.slow
def test_a_deep_network_keeps_its_direction(tmp_path):
    layers = " ".join(f"m{n} = MatMul(a{n}, w{n}) a{n + 1} = Relu(m{n})" for n in range(8))
    weights = {f"w{n}": np.random.default_rng(n).standard_t(3, (128, 128)) / 14 for n in range(9)}
    network = model(
        f"g (float[32, 128] a0) => (float[32, 128] y) {{ {layers} y = MatMul(a8, w8) }}",
        initializers={name: array.astype(np.float32) for name, array in weights.items()},
    )
    section = compile_artifact(network, tmp_path, precision="int4").report.precision
    assert section.nodes and section.fp32_nodes
    assert section.cosine >= section.min_cosine == 0.98
