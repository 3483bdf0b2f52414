"""Values that a random draw never meets, on which a small liberty changes the answer."""

import numpy as np
import pytest
from onnxruntime.capi import _pybind_state

from kiln.compiler.frontend.lower.float16 import FLOAT16_KERNELS
from kiln.compiler.frontend.lower.registry import all_rules
from kiln.compiler.frontend.ort.sessions import open_session
from tests.support import build, compile_artifact, model
from tests.support.graphs import normal
from tests.support.targets import resolved

pytestmark = pytest.mark.slow

on_x86 = pytest.mark.skipif(
    not resolved("cpu").name.startswith("x86"), reason="ORT has other float16 kernels on Arm"
)


def floats(*values):
    return np.array(values, np.float32)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def check(request, tmp_path):
    """Builds a graph, and holds each value to ORT's on its own scale."""

    def compare(graph, feeds, rtol, hints):
        built = build(graph, tmp_path, target=request.param, hints=hints)
        ours, theirs = built.session(), open_session(built.original)
        for each in feeds:
            for actual, expected in zip(ours.run(None, each), theirs.run(None, each), strict=True):
                if expected.dtype.kind == "f":
                    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=0, strict=True)
                else:
                    np.testing.assert_array_equal(actual, expected, strict=True)

    def run(graph, *feeds, rtol=0, hints=None):
        if request.param == "cpu":
            return compare(graph, feeds, rtol, hints)
        return request.getfixturevalue("cuda_device")(lambda _: compare(graph, feeds, rtol, hints))

    return run


def test_a_product_is_rounded_before_it_is_added(check):
    graph = model("""g (float[N] a, float[N] b, double[N] c, double[N] d)
        => (float[N] y, float[N] z, double[N] w) {
        p = Mul(a, a) q = Mul(b, b) gap = Sub(p, q) y = Sqrt(gap)
        r = Pow(a, two) n = Neg(q) z = Add(r, n)
        s = Mul(c, c) t = Mul(d, d) w = Sub(s, t) }""", initializers={"two": np.float32(2)})  # fmt: skip
    a = normal(37)
    check(graph, {"a": a, "b": a, "c": a.astype(float) / 3, "d": a.astype(float) / 3})


# Each takes p, which is past the range of float16, to c.
BETWEEN_WIDE_OPS = [
    "c = Transpose(p)",
    "c = Reshape(p, s)",
    "c = Concat<axis = 0>(p, x)",
    "c = Where(m, p, x)",
    "t = Where(m, p, x) c = Reshape(t, s)",
    "t = Transpose(p) c = Reshape(t, s)",
    "t = Max(p, x) c = Reshape(t, s)",
    "c = Max(p, x)",
    "t = Cast<to = 1>(x) u = Mul(t, t) c = Cast<to = 10>(u)",
    "t = Cast<to = 7>(x) u = Mul(t, t) c = Cast<to = 10>(u)",
    "t = Cast<to = 1>(x) u = Mul(t, t) v = Cast<to = 10>(u) c = Reshape(v, s)",
    "t = Cast<to=1>(x) u = Mul(t, t) v = Cast<to=10>(u) w = Cast<to=1>(v) k = Abs(w) c = Cast<to=10>(k)",
    "t = Cast<to = 1>(p) u = Abs(t) c = Cast<to = 10>(u)",
]


@on_x86
def test_float16_is_rounded_where_onnxruntime_rounds_it(check):
    lines, inputs, outputs = [], [], []
    for n, between in enumerate(BETWEEN_WIDE_OPS):
        text = (
            f"p = Mul(x, x) {between} y = Div(c, x)".replace("(", "( ").replace(")", " )").replace(",", " ,")
        )
        lines.append(" ".join(f"{word}{n}" if word in "pxctuvwky" else word for word in text.split()))
        inputs.append(f"float16[1, N] x{n}")
        outputs.append(f"float16[?, ?] y{n}")
    graph = model(
        f"g (bool[1, N] m, {', '.join(inputs)}) => ({', '.join(outputs)}) <int64[2] s = {{1, -1}}> "
        f"{{ {' '.join(lines)} }}",
        opset=17,
    )
    x = np.array([[300, 3, -500]], np.float16)
    check(graph, {"m": x > 0} | {f"x{n}": x for n in range(len(lines))}, rtol=1e-3)


@on_x86
def test_a_mask_past_the_range_of_float16_hides_nothing_where_it_hides_all(check):
    graph = model("""g (float16[1, 32] s, bool[1, 32] m) => (float16[1, 32] y)
        <float k = {-1e9}, float z = {0}> {
        b = Where(m, z, k) c = Cast<to = 10>(b) d = Add(s, c) y = Softmax(d) }""", opset=17)  # fmt: skip
    check(graph, {"s": np.zeros((1, 32), np.float16), "m": np.zeros((1, 32), bool)})


@on_x86
def test_the_table_of_float16_kernels_is_that_of_onnxruntime():
    kernels = (
        each for each in _pybind_state.get_all_opkernel_def() if each.provider == "CPUExecutionProvider"
    )
    halves = {k.op_name for k in kernels if any("tensor(float16)" in t for t in k.type_constraints.values())}
    compiled = {rule.op_type for rule in all_rules()} - {"CastLike"}  # ORT turns that into a Cast
    assert compiled & halves == compiled & set(FLOAT16_KERNELS)


def test_ties_in_nearest_resizing(check):
    sizes = {"floor": 19, "ceil": 6}
    nodes = (f'{m} = Resize<nearest_mode = "round_prefer_{m}">(x, , , size_{m})' for m in sizes)
    graph = model(
        f"g (float[1, 1, 1, W] x) => (float[1, 1, 1, 19] floor, float[1, 1, 1, 6] ceil) "
        f"{{ {' '.join(nodes)} }}",
        initializers={f"size_{mode}": np.array([1, 1, 1, size]) for mode, size in sizes.items()},
    )
    check(graph, *({"x": np.arange(n, dtype=np.float32).reshape(1, 1, 1, n)} for n in range(1, 200)))


def test_a_resize_that_keeps_the_shape_copies(check):
    graph = model("""g (float[1, 1, H, W] x) => (float[1, 1, ?, ?] y, float[1, 1, ?, ?] z)
        <float[4] s = {1, 1, 1.125, 1.25}>
        { y = Resize<mode = "linear">(x, , s) z = Resize(x, , s) }""")  # fmt: skip
    feeds = ({"x": 5 + normal(1, 1, height, width)} for height in (1, 3, 10) for width in (3, 4))
    check(graph, *feeds, rtol=1e-5)


def test_attention_ignores_the_keys_past_the_valid_length(check):
    graph = model("""g (float[2, 1, Q, 4] q, float[2, 1, T, 4] k, float[2, 1, T, 4] v, int64[2] n)
        => (float[2, 1, Q, 4] y) { y = Attention(q, k, v, , , , n) }""", opset=24)  # fmt: skip
    keys = normal(2, 1, 9, 4)
    keys[0, :, 1:], keys[1, :, 6:] = np.nan, np.inf
    given = {"k": keys, "v": 5 + normal(2, 1, 9, 4), "n": np.array([1, 6])}
    check(graph, *(given | {"q": normal(2, 1, count, 4)} for count in (1, 20)), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integer_reductions_widen_and_saturate(check, dtype):
    ops = ["ReduceSum", "ReduceMean", "ReduceProd", "ReduceL1", "ReduceSumSquare"]
    outputs = ", ".join(f"{dtype}[R, 1] {op}_" for op in ops)
    nodes = " ".join(f"{op}_ = {op}(x, axes)" for op in ops)
    graph = model(f"g ({dtype}[R, N] x) => ({outputs}) <int64[1] axes = {{1}}> {{ {nodes} }}")
    big = 3 << (np.iinfo(dtype).bits - 3)
    rows = [[big, big, big], [big, big, -big], [-big, -big, -big], [-7, 2, 1], [big, big, 0]]
    check(graph, {"x": np.array(rows, dtype)})


def test_a_constant_row_normalises_to_zeros(check):
    graph = model("""g (float[N, 768] x, float[768] s) => (float[N, 768] y, float[N, 768] z)
        <float two = {2}, float epsilon = {1e-12}> {
        y = LayerNormalization<epsilon = 1e-12>(x, s)
        mean = ReduceMean<axes = [-1]>(x) d = Sub(x, mean) p = Pow(d, two)
        variance = ReduceMean<axes = [-1]>(p)
        e = Add(variance, epsilon) r = Sqrt(e) n = Div(d, r) m = Mul(n, gain) z = Add(m, bias) }""",
        opset=17, initializers={"gain": normal(768), "bias": np.zeros(768, np.float32)})  # fmt: skip
    check(graph, {"x": floats(3.3, -0.1, 1234.567)[:, None].repeat(768, 1), "s": np.ones(768, np.float32)})


def test_prelu_passes_zero_on_whatever_the_slope(check):
    graph = model("g (float[N] x, float[N] s) => (float[N] y) { y = PRelu(x, s) }", opset=16)
    check(graph, {"x": floats(0, -0.0, 1, -1, np.nan), "s": floats(np.inf, np.nan, np.inf, np.inf, 1)})


@pytest.mark.parametrize(("activation", "pairs"), [("Tanh", 1000), ('Gelu<approximate = "tanh">', 60)])
def test_a_long_chain_compiles_whole(tmp_path, activation, pairs):
    nodes = " ".join(f"t{n} = {activation}(x{n}) x{n + 1} = Add(t{n}, c)" for n in range(pairs))
    graph = model(f"g (float[4] x0) => (float[4] x{pairs}) <float c = {{-0.25}}> {{ {nodes} }}")
    build(graph, tmp_path).assert_matches({"x0": normal(4)})


def test_a_comparison_sees_the_exact_zeros_of_convolutions(check):
    weights = np.abs(normal(64, 64, 3, 3))
    graph = model("""g (float[1, 64, 24, 24] mask) => (bool[1, 64, 24, 24] y) <float zero = {0}> {
        once = Conv<pads = [1, 1, 1, 1]>(mask, w) twice = Conv<pads = [1, 1, 1, 1]>(once, w)
        y = Greater(twice, zero) }""", initializers={"w": weights})  # fmt: skip
    mask = np.zeros((1, 64, 24, 24), np.float32)
    mask[..., 5, 6] = mask[..., 18, 13] = 1
    check(graph, {"mask": mask})


def test_dynamic_quantisation_of_minus_infinity(check):
    graph = model("g (float[N] x) => (uint8[N] y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }")
    check(graph, {"x": floats(1, -np.inf, -2)}, {"x": floats(1, np.inf, -2)})


def test_shrink_works_in_single_precision(check):
    graph = model("g (double[N] x) => (double[N] y) { y = Shrink<bias = 0.25, lambd = 1.0>(x) }")
    check(graph, {"x": np.array([1 + 1e-12, -1.4371478947192264, 1e300])})


@pytest.mark.parametrize("opset", [21, 23])
def test_quantisation_divides_in_the_precision_of_its_opset(check, opset):
    wide = "float" if opset >= 23 else "float16"
    graph = model(f"""g (float16[N] x, {wide}[N] w) => (int8[N] y, int8[N] v) <int8 z = {{0}}> {{
        y = QuantizeLinear(x, s, z) v = QuantizeLinear(w, s, z) }}""",
        opset=opset, initializers={"s": np.float16(0.10626)})  # fmt: skip
    x = 5 * normal(2000)
    check(graph, {"x": x.astype(np.float16), "w": x if opset >= 23 else x.astype(np.float16)})


@on_x86
def test_sign_and_clip_follow_the_float16_kernels(check):
    graph = model("""g (float16[N] x) => (float16[N] s, float16[N] c, float16[N] y) {
        s = Sign(x) c = Clip(x) a = Neg(x) b = Clip(a) y = Neg(b) }""")
    check(graph, {"x": np.array([np.nan, np.inf, -np.inf, -2], np.float16)})


def test_what_onnxruntime_does_against_the_standard_is_left_to_it(tmp_path):
    graph = model("""g (float[2, 3, 1] x) => (float[?, ?, ?] y) <int64[2] s = {9, 7}> {
        r = Resize<axes = [-2, -1], keep_aspect_ratio_policy = "not_smaller">(x, , , s)
        c = Celu<alpha = 0.0>(r) y = Min(c, r) }""")
    artifact = compile_artifact(graph, tmp_path)
    assert [node.op_type for node in artifact.report.fallback_nodes] == ["Resize", "Celu"]
    assert not artifact.report.repairs
    artifact.assert_matches({"x": normal(2, 3, 1)})


def test_a_mean_that_is_subtracted_keeps_a_leading_infinity(check):
    graph = model("""g (float[N, 2] x) => (float[N, 1] m, float[N, 2] y) {
        m = ReduceMean<axes = [1]>(x) y = Sub(x, m) }""", opset=17)  # fmt: skip
    check(graph, {"x": floats([-np.inf, 1], [1, np.inf], [1, 3])})


def test_einsum_sums_as_reduce_sum_does(check):
    graph = model("""g (int32[N, M] a, float[N, K] x, float[N] w) => (int32[N] s, float[N] y) {
        s = Einsum<equation = "ab->a">(a) y = Einsum<equation = "ab,a->a">(x, w) }""")
    a = np.array([[2**30] * 3, [1, 2, 3]], np.int32)
    check(graph, *({"a": a, "x": np.ones((2, k), np.float32), "w": floats(np.inf, 2)} for k in (0, 2)))


def test_an_integer_to_the_power_of_one_goes_through_double_precision(check):
    graph = model("g (int64[N] x) => (int64[N] y) <int64 one = {1}> { y = Pow(x, one) }")
    check(graph, {"x": np.array([2**53 + 1, -7])})


def test_the_spectrum_of_a_steady_signal_has_phases(tmp_path):
    window = (0.5 - 0.5 * np.cos(np.arange(20, dtype=np.float32) * np.float32(np.pi / 10))).astype(np.float32)
    text = "g (float[1, N, 1] x) => (float[1, ?, 11, 2] s) <int64 hop = {5}> { s = STFT(x, hop, window) }"
    graph = model(text, initializers={"window": window})
    (spectrum,) = build(graph, tmp_path).run({"x": 0.03 + 1e-8 * normal(1, 5000, 1)})
    assert spectrum.any(axis=-1).all()


@pytest.mark.parametrize("opset", [11, 19])
def test_an_average_over_a_window_that_is_larger_than_the_padded_image(check, opset):
    graph = model("""g (float[1, 1, N] x) => (float[1, 1, ?] y) {
        y = AveragePool<count_include_pad = 1, kernel_shape = [3], pads = [0, 1], strides = [3]>(x) }""",
        opset=opset)  # fmt: skip
    check(graph, {"x": floats([[6]])}, {"x": floats([[3, 6, 9, 12, 15]])})


def test_the_sine_of_a_zero_keeps_its_sign(check):
    graph = model("g (float[N] x) => (float[N] y) { s = Sin(x) y = Reciprocal(s) }")
    check(graph, {"x": floats(-0.0, 0.0)})


@on_x86
def test_a_causal_convolution_reads_float16_rounded(check):
    graph = model("""g (float16[1, 1, N] x, float16[1, 1, 2] w) => (float16[1, 1, N] y) {
        s = Mul(x, x) y, state = CausalConvWithState(s, w) }""", opset=27)  # fmt: skip
    check(graph, {"x": np.array([[[300, 300]]], np.float16), "w": np.array([[[-1, 1]]], np.float16)})
