import numpy as np
import pytest

from kiln.compiler.frontend.ort import sessions
from kiln.target import Target
from tests.support import assert_compiles, assert_pipeline_compiles, compile_artifact
from tests.support.compiling import build
from tests.support.graphs import cases, integers, normal
from tests.support.quantized_networks import (
    dynamic_layer,
    few_large_weights,
    integer_convolutions,
    integer_matmuls,
    scales,
    signed,
    sums_at_their_limits,
    unsigned,
    winograd_convolution,
)
from tests.support.targets import resolved, runnable_names

pytestmark = pytest.mark.kernels

SCALARS = {"s": np.float32(0.02), "z": np.uint8(121), "t": np.float32(0.37), "u": np.uint8(9)}


def weight_bytes(artifact):
    return sum(path.stat().st_size for path in artifact.dir.glob("model.onnx*"))


@pytest.mark.parametrize("target", [each for each in runnable_names() if "bf16" not in each])
@pytest.mark.parametrize(
    "network",
    [integer_matmuls, integer_convolutions, sums_at_their_limits, few_large_weights, winograd_convolution],
)
def test_integer_sums_are_exact_on_every_instruction_set(tmp_path, network, target):
    graph, feeds, hints = network()
    assert_compiles(graph, tmp_path, *feeds, hints=hints, target=target)


@pytest.mark.parametrize(
    ("network", "present", "absent"),
    [(few_large_weights, "pmadd.ub.sw", '"int16")'), (winograd_convolution, " >> ", "pmadd.ub.sw")],
)
def test_without_vnni_they_take_their_own_schedules(tmp_path, network, present, absent):
    built = build(network()[0], tmp_path, target="x86-64-v3", debug=True)
    code = "".join(path.read_text() for path in built.dir.glob("debug/*.tir"))
    assert present in code
    assert absent not in code


def test_cpu_takes_dot_products_only_for_a_model_that_uses_them(tmp_path):
    graph, feeds, hints = dynamic_layer()
    assert (
        assert_pipeline_compiles(graph, tmp_path, *feeds, hints=hints).report.target
        == resolved("cpu", "int8").name
    )
    assert not Target.named(
        assert_pipeline_compiles(cases("float[4] x", "Relu (x)"), tmp_path).report.target
    ).has_byte_dot


def test_qlinear_products(tmp_path):
    graph = cases(
        "uint8[m, 40] x, uint8[1, 8, 7, 7] image",
        "QLinearMatMul (x, s, z, w, columns, none, t, u)",
        "QLinearConv <pads = [1, 1, 1, 1]> (image, s, z, filters, columns, none, t, u, bias)",
        "com.microsoft.QGemm <transB = 1, alpha = 0.5> (x, s, z, flipped, columns, none, bias)",
        "_bytes = com.microsoft.QGemm <transB = 1> (x, s, z, flipped, columns, none, bias, t, u)",
        "DequantizeLinear (_bytes, t, u)",
        "com.microsoft.DynamicQuantizeMatMul (floats, w, columns, none, columns)",
        "com.microsoft.MatMulIntegerToFloat (x, w, s, columns, z, none, columns)",
        w=signed(40, 24),
        flipped=signed(24, 40),
        filters=signed(24, 8, 3, 3),
        columns=scales(24),
        none=np.zeros(24, np.int8),
        bias=integers(-9000, 9000, 24, dtype=np.int32),
        floats=normal(3, 40),
        **SCALARS,
    )
    graph.graph.input.extend(cases("float[3, 40] floats", "Relu (floats)").graph.input)
    feeds = ({"x": unsigned(m, 40), "image": unsigned(1, 8, 7, 7)} for m in (9, 1))
    assert_compiles(graph, tmp_path, *feeds, hints="m=1..9")


def test_qlinear_element_wise_ops(tmp_path):
    graph = cases(
        "uint8[2, 16, 5, 8] x, uint8[16, 1, 8] y",
        "com.microsoft.QLinearAdd (x, s, z, y, t, u, r, z)",
        "com.microsoft.QLinearMul (x, s, z, y, t, u, r, z)",
        "com.microsoft.QLinearSigmoid (x, s, z, fine, u)",
        "com.microsoft.QLinearLeakyRelu <alpha = 0.13> (x, s, z, fine, z)",
        "com.microsoft.QLinearGlobalAveragePool <channels_last = 0> (x, s, z, fine, z)",
        r=np.float32(0.7131),
        fine=np.float32(0.004337),
        **SCALARS,
    )
    for output in graph.graph.output:
        output.type.tensor_type.elem_type = graph.graph.input[0].type.tensor_type.elem_type
    assert_compiles(graph, tmp_path, {"x": unsigned(2, 16, 5, 8), "y": unsigned(16, 1, 8)})


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_qlinear_concat_softmax_and_pooling_are_within_a_step(tmp_path, dtype):
    """A mean of four bytes often lies on a tie, which the last bits decide."""
    low = np.iinfo(dtype).min
    graph = cases(
        f"{dtype.__name__}[b, 9, 6, 10] x",
        "com.microsoft.QLinearConcat <axis = -1> (t, z, x, s, z, x, t, z)",
        "com.microsoft.QLinearSoftmax <opset = 13> (x, s, z, share, low)",
        "com.microsoft.QLinearSoftmax <opset = 11, axis = 2> (x, t, z, share, low)",
        "com.microsoft.QLinearAveragePool <kernel_shape = [2, 2], strides = [2, 2]> (x, s, z, s, z)",
        "com.microsoft.QLinearAveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (x, s, z, t, z)",
        s=np.float32(0.05),
        t=np.float32(0.137),
        share=np.float32(1 / 255),
        z=dtype(low + 101),
        low=dtype(low),
    )
    for output in graph.graph.output:
        output.type.tensor_type.elem_type = graph.graph.input[0].type.tensor_type.elem_type
    artifact = compile_artifact(graph, tmp_path, hints="b=1..4..8", require_full=True)
    feeds = {"x": integers(low, low + 256, 5, 9, 6, 10, dtype=dtype)}
    expected = sessions.open_session(artifact.original).run(None, feeds)
    for ours, theirs in zip(artifact.run(feeds), expected, strict=True):
        steps = abs(ours.astype(int) - theirs)
        assert steps.max() <= 1
        assert steps.mean() < 0.05


def test_signed_activations_compile_where_onnxruntime_has_no_exact_kernel(tmp_path, monkeypatch):
    """This is what quantize_static writes by default in its QOperator format."""
    monkeypatch.setattr(sessions, "saturates_bytes", lambda: True)
    graph = cases(
        "int8[3, 40] x",
        "QLinearMatMul (x, s, none, w, s, none, t, none)",
        w=signed(40, 24),
        none=np.int8(0),
        **SCALARS,
    )
    assert_compiles(graph, tmp_path)


def test_a_batch_of_products_with_a_scale_for_each_column_may_be_transposed(tmp_path):
    graph = cases(
        "uint8[2, 5, 40] x",
        "_x = DequantizeLinear (x, s, z)",
        "_w = DequantizeLinear <axis = 1> (w, columns)",
        "_y = MatMul (_x, _w)",
        "Transpose <perm = [0, 2, 1]> (_y)",
        w=signed(40, 24, limit=64),
        columns=scales(24),
        **SCALARS,
    )
    assert_compiles(graph, tmp_path)


def qdq_network(*between):
    return cases(
        "float[b, 16, 6, 6] x",
        *between or ["_x = Identity (x)"],
        "_q = QuantizeLinear (_x, s, z)",
        "_image = DequantizeLinear (_q, s, z)",
        "_filters = DequantizeLinear <axis = 0> (filters, each, none)",
        "_bias = DequantizeLinear <axis = 0> (bias, both)",
        "_conv = Conv <pads = [1, 1, 1, 1]> (_image, _filters, _bias)",
        "_flat = Flatten (_conv)",
        "_r = QuantizeLinear (_flat, t, z)",
        "_rows = DequantizeLinear (_r, t, z)",
        "_w = DequantizeLinear <axis = 0> (w, each, none)",
        "_columns = Transpose (_w)",
        "MatMul (_rows, _columns)",
        filters=signed(64, 16, 3, 3, limit=64),
        w=signed(64, 64 * 36, limit=64),
        each=scales(64),
        both=scales(64) * SCALARS["s"],
        none=np.zeros(64, np.int8),
        bias=integers(-900, 900, 64, dtype=np.int32),
        **SCALARS,
    )


# As bytes the weights take 157 kB, and as int16 on plain NEON twice that.
INTEGER_WEIGHTS = 2.1 * (64 * 16 * 9 + 64 * 64 * 36)


def test_qdq_graphs_multiply_their_integers(tmp_path):
    artifact = assert_pipeline_compiles(qdq_network(), tmp_path, {"x": normal(2, 16, 6, 6)}, hints="b=1..2")
    assert weight_bytes(artifact) < INTEGER_WEIGHTS
    calls = artifact.report.partitions[0].calls
    assert sum(call.bytes for call in calls) < 1.5 * INTEGER_WEIGHTS, "a float copy of the weights is made"


def test_weights_are_dequantised_in_the_partition_that_reads_them(tmp_path):
    graph = qdq_network("_early = Neg (x)", "_x = Tanh (_early)")
    artifact = compile_artifact(graph, tmp_path, hints="b=2", blocklist_ops="Tanh")
    first, second = artifact.report.partitions
    assert [node.op_type for node in first.nodes] == ["Neg"]
    assert len(second.inputs) == 1
    artifact.assert_matches({"x": normal(2, 16, 6, 6)})


def test_a_float_operand_keeps_the_product_in_floats(tmp_path):
    graph = cases(
        "float[5, 40] x",
        "_w = DequantizeLinear <axis = 0> (w, rows)",
        "_q = QuantizeLinear (x, s, z)",
        "_x = DequantizeLinear (_q, s, z)",
        "Gemm (_x, _w)",
        "Gemm (x, _w)",
        w=signed(40, 24),
        rows=scales(40),
        **SCALARS,
    )
    assert_compiles(graph, tmp_path)
