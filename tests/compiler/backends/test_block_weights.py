"""Products with weights that are quantised by block, and gathers from such tables."""

import ml_dtypes
import numpy as np
import pytest

from tests.support import build, model
from tests.support.graphs import normal
from tests.support.targets import resolved, runnable_names

pytestmark = pytest.mark.kernels

DOT_PRODUCTS = resolved("cpu", "int8").name
OLDER_TARGETS = [
    t for t in ("x86-64-v2", "x86-64-v3", "aarch64") if t in runnable_names() and t != DOT_PRODUCTS
]
MANY_ROWS = {"rows": {"min": 0, "opt": 64, "max": 100}}


def codes(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def activations(rows, depth, dtype=np.float32):
    """None lies near a tie when a block of them is rounded to int8, so ORT's codes are exactly Kiln's."""
    x = np.random.default_rng(rows).integers(-126, 127, (rows, depth)) + 0.25
    x[:, ::16] = 127
    return (x * 2.0 ** -np.random.default_rng(1).integers(4, 8, (rows, 1))).astype(dtype)


def n_bits(bits, block, zeros, level, depth=200, columns=52, dtype="float"):
    blocks, floats = -(-depth // block), {"float": np.float32, "float16": np.float16}[dtype]
    weights = {
        "w": codes(columns, blocks, block * bits // 8),
        "scales": (normal(columns, blocks) / 2**bits).astype(floats),
        "bias": normal(columns).astype(floats),
    }
    if zeros:
        packed = codes(columns, -(-blocks * bits // 8), seed=1)
        weights["zeros"] = packed if zeros == "packed" else (5 + normal(columns, blocks)).astype(floats)
    attributes = f"K = {depth}, N = {columns}, bits = {bits}, block_size = {block}, accuracy_level = {level}"
    graph = model(
        f"""g ({dtype}[rows, {depth}] x) => ({dtype}[rows, {columns}] y) {{
        y = com.microsoft.MatMulNBits<{attributes}>(x, w, scales, {"zeros" if zeros else ""}, , bias) }}""",
        initializers=weights,
    )
    return graph, [{"x": activations(rows, depth, floats)} for rows in (1, 3, 37)]


@pytest.mark.parametrize(
    ("bits", "block", "zeros", "level", "dtype", "hints"),
    [
        (4, 32, None, 4, "float", None),
        (4, 16, "packed", 4, "float", MANY_ROWS),
        (4, 128, "packed", 4, "float16", None),
        (8, 64, "packed", 4, "float", None),
        (4, 256, "float", 0, "float", MANY_ROWS),
        (8, 32, None, 1, "float16", None),
        (2, 32, "packed", 0, "float", None),
    ],
)
def test_matmul_n_bits(tmp_path, bits, block, zeros, level, dtype, hints):
    graph, feeds = n_bits(bits, block, zeros, level, dtype=dtype)
    build(graph, tmp_path, hints=hints).assert_matches(*feeds)


@pytest.mark.parametrize("target", OLDER_TARGETS)
@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (8, "packed")])
def test_without_dot_products(tmp_path, target, bits, zeros):
    graph, feeds = n_bits(bits, 32, zeros, 4)
    build(graph, tmp_path, target=target, hints=MANY_ROWS if bits == 4 else None).assert_matches(*feeds)


def test_a_long_depth_is_summed_in_blocks(tmp_path):
    graph, feeds = n_bits(4, 64, "packed", 4, depth=8192, columns=48)
    build(graph, tmp_path, hints={"rows": 37}).assert_matches(feeds[-1])


@pytest.mark.parametrize("hints", [None, MANY_ROWS])
def test_on_a_gpu(tmp_path, cuda_device, hints):
    def test(_):
        graph, feeds = n_bits(4, 32, "packed", 4)
        built = build(graph, tmp_path, hints=hints, target="cuda")
        assert ("matmul" in built.families) == (hints is MANY_ROWS)  # or else a GEMV
        built.assert_matches(*feeds)

    cuda_device(test)


@pytest.mark.parametrize(
    ("bits", "block", "zeros", "depth", "hints"),
    [
        (4, 32, None, 9000, None),
        (4, 16, "float", 200, None),
        (8, 64, "packed", 200, None),
        (4, 128, "packed", 200, MANY_ROWS),
    ],
)
def test_in_float16_on_a_gpus_tensor_cores(tmp_path, cuda_device, bits, block, zeros, depth, hints):
    def test(counter):
        graph, feeds = n_bits(bits, block, zeros, 0, depth, columns=20, dtype="float16")
        built = build(graph, tmp_path, hints=hints, target="cuda")
        built.assert_matches(*feeds)
        assert stored_bytes(built) < 4096 + 1.2 * 20 * depth * bits / 8
        assert not counter or counter("mma_instructions") > 0

    cuda_device(test)


@pytest.mark.parametrize(("dtype", "has_zeros"), [("int4", False), ("uint4", True), ("int8", True)])
def test_blocked_dequantize_before_a_matmul(tmp_path, dtype, has_zeros):
    def integers(*shape):
        limits = ml_dtypes.iinfo(dtype)
        return np.random.default_rng(0).integers(limits.min, limits.max + 1, shape).astype(dtype)

    weights = {"w": integers(1000, 52), "scales": normal(32, 52)} | (
        {"zeros": integers(32, 52)} if has_zeros else {}
    )
    graph = model(
        f"""g (float[rows, 1000] x) => (float[rows, 52] y) {{
        d = DequantizeLinear<axis = 0, block_size = 32>({", ".join(weights)}) y = MatMul(x, d) }}""",
        opset=21,
        initializers=weights,
    )
    built = build(graph, tmp_path)
    built.assert_matches({"x": activations(5, 1000)})
    assert stored_bytes(built) < 1000 * 52 * 2


def stored_bytes(built):
    return sum(path.stat().st_size for path in built.dir.glob("model.onnx*"))


@pytest.mark.parametrize(("bits", "level"), [(4, 4), (4, 0), (8, 4)])
def test_a_tied_quantised_embedding_is_stored_once(tmp_path, bits, level):
    table = codes(960, 8, 4 * bits)
    graph = model(
        f"""g (int64[n] ids, float[1, 256] x) => (float[n, 256] rows, float[1, 960] logits)
        <int64[2] flat = {{960, -1}}> {{ table = Reshape(w, flat)
        rows = com.microsoft.GatherBlockQuantized<bits = {bits}, block_size = 32>(table, ids, scales)
        logits = com.microsoft.MatMulNBits<K = 256, N = 960, bits = {bits}, block_size = 32,
            accuracy_level = {level}>(x, w, scales) }}""",
        initializers={"w": table, "scales": normal(960, 8)},
    )
    built = build(graph, tmp_path)
    built.assert_matches({"ids": np.array([0, 959, -1, 77, 960, -961]), "x": activations(1, 256)})
    assert stored_bytes(built) < 1.1 * (table.nbytes + 4 * 960 * 8)


@pytest.mark.parametrize(("checkpoint", "width"), [("float32", 4), ("bfloat16", 2)])
def test_a_tied_embedding_is_stored_once_and_as_narrow_as_is_exact(tmp_path, checkpoint, width):
    table = normal(960, 128).astype(checkpoint).astype(np.float32)
    graph = model(
        """g (int64[n] ids) => (float[n, 128] rows, float[n, 960] logits) {
        rows = Gather(table, ids) w = Transpose(table) logits = MatMul(rows, w) }""",
        initializers={"table": table},
    )
    built, ids = build(graph, tmp_path), np.array([0, 959, -1, 77])
    built.assert_matches({"ids": ids})
    np.testing.assert_array_equal(built.run({"ids": ids})[0], table[ids])
    assert stored_bytes(built) < 1.1 * width * table.size


@pytest.mark.parametrize(("dtype", "axes"), [("int4", (0, 1)), ("uint4", (1, 0)), ("uint8", (0, 1))])
def test_gather_block_quantized_with_zero_points(tmp_path, dtype, axes):
    blocks = (48, 3) if axes[1] else (3, 48)
    weights = {"w": codes(48, 24), "scales": normal(*blocks), "zeros": codes(48, 2)}
    if dtype != "uint8":
        weights |= {"w": codes(48, 48).astype(dtype), "zeros": codes(*blocks, seed=1).astype(dtype)}
    graph = model(
        f"""g (int32[2, n] ids) => (float[?, ?, ?] y) {{ y = com.microsoft.GatherBlockQuantized
        <block_size = 16, gather_axis = {axes[0]}, quantize_axis = {axes[1]}>(w, ids, scales, zeros) }}""",
        opset=21,
        initializers=weights,
    )
    build(graph, tmp_path).assert_matches({"ids": np.array([[0, 47, -3], [17, 17, 32]], np.int32)})
