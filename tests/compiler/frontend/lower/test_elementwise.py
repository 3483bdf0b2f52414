import numpy as np
import pytest

from tests.support import assert_compiles
from tests.support.graphs import SPECIAL, cases, every_pair, integers, normal


def on(arguments, ops):
    return [f"{op} ({arguments})" for op in ops.split()]


def test_functions_match_on_ordinary_and_special_values(tmp_path):
    functions = "Abs Neg Sign Reciprocal Sqrt Floor Ceil Round Exp Log Erf Tanh Sigmoid IsNaN IsInf"
    trigonometry = "Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh"
    graph = cases(
        "float[N] x",
        *on("x", f"{functions} {trigonometry}"),
        "IsInf <detect_negative = 0> (x)",
        "IsInf <detect_positive = 0> (x)",
        *[f"Pow (x, {exponent})" for exponent in ("2.0", "3.0", "0.5", "-1.0", "0.0", "2", "5")],
    )
    assert_compiles(graph, tmp_path, {"x": normal(37)}, {"x": np.float32(SPECIAL)}, {"x": normal(0)})


def test_activations_match_on_ordinary_and_special_values(tmp_path):
    plain = "Relu LeakyRelu ThresholdedRelu Elu Selu Celu HardSigmoid HardSwish Softsign Softplus Mish Gelu"
    graph = cases(
        "float[N] x, float low",
        *on("x", plain),
        "LeakyRelu <alpha = 2.0> (x)",
        "Elu <alpha = 0.5> (x)",
        "Celu <alpha = 2.0> (x)",
        "Selu <alpha = 2.0, gamma = 3.0> (x)",
        "HardSigmoid <alpha = 0.5, beta = 0.1> (x)",
        'Gelu <approximate = "tanh"> (x)',
        "Shrink <bias = 0.25, lambd = 1.0> (x)",
        "PRelu (x, [0.25])",
        "Clip (x, low, 1.0)",
        "Clip (x, low)",
        "Clip (x, , 1.0)",
    )
    ordinary = {"x": 3 * normal(37), "low": np.array(-0.5, np.float32)}
    crossed_bounds = {"x": np.float32(SPECIAL), "low": np.array(2, np.float32)}
    assert_compiles(graph, tmp_path, ordinary, crossed_bounds)


def test_float_operators_match_on_every_pair_of_special_values(tmp_path):
    graph = cases(
        "float[N] x, float[N] y",
        *on("x, y", "Add Sub Mul Div Pow Min Max Equal Less LessOrEqual Greater GreaterOrEqual"),
        "Mod <fmod = 1> (x, y)",
        "_less = Less (x, y)",
        "Where (_less, x, y)",
    )
    ordinary = {"x": normal(21), "y": normal(21, seed=1)}
    assert_compiles(graph, tmp_path, every_pair(SPECIAL, np.float32), ordinary)


def test_int64_arithmetic_is_exact(tmp_path):
    graph = cases(
        "int64[N] x, int64[N] y",
        *on("x, y", "Add Sub Mul Div Mod Min Max Equal Less GreaterOrEqual BitwiseAnd BitwiseOr BitwiseXor"),
        *on("x", "Abs Neg Sign BitwiseNot"),
        "Pow (x, 2)",
        "Clip (x, -5, 9007199254740993)",
    )
    assert_compiles(graph, tmp_path, every_pair([1, -1, 2, -3, 7, 2**53 + 1, -(2**60) - 3], np.int64))


def test_logic_and_bit_shifts(tmp_path):
    graph = cases(
        "bool[N] p, bool[N] q, uint8[N] x, uint8[N] y",
        *on("p, q", "And Or Xor Equal"),
        "Not (p)",
        'BitShift <direction = "LEFT"> (x, y)',
        'BitShift <direction = "RIGHT"> (x, y)',
        *on("x", "Abs Sign"),
        *on("x, y", "Add Max"),
    )
    bits = {"x": integers(0, 256, 40, dtype=np.uint8), "y": integers(0, 8, 40, dtype=np.uint8)}
    assert_compiles(graph, tmp_path, {"p": normal(40) > 0, "q": normal(40, seed=1) > 0, **bits})


def test_casts(tmp_path):
    graph = cases(
        "float[N] x, int64[N] n, bool[N] p",
        *[f"Cast <to = {to}> (x)" for to in (1, 3, 6, 7, 9, 10, 11)],
        *[f"Cast <to = {to}> (n)" for to in (1, 2, 6, 9, 11)],
        "Cast <to = 1> (p)",
        "CastLike (x, n)",
    )
    feeds = {"x": 20 * normal(33), "n": integers(-(2**40), 2**40, 33), "p": normal(33) > 0}
    assert_compiles(graph, tmp_path, feeds)


def test_free_sizes_broadcast_whichever_side_is_one(tmp_path):
    graph = cases(
        "float[A, B] x, float[C, D] y, float[D] z",
        "Sub (x, y)",
        *on("x, y, z, 2.0", "Sum Mean Min Max"),
        "Sum (z)",
    )
    sizes = [(3, 5, 3, 5), (1, 5, 3, 1), (3, 1, 1, 5), (1, 1, 1, 1), (0, 5, 1, 5)]
    feeds = [{"x": normal(a, b), "y": normal(c, d, seed=1), "z": normal(d)} for a, b, c, d in sizes]
    assert_compiles(graph, tmp_path, *feeds)


@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("double", np.float64)])
def test_other_floats(tmp_path, name, dtype):
    graph = cases(
        f"{name}[N, 6] x",
        *on("x", "Relu Sqrt Tanh Softmax Transpose ReduceMax"),
        *on("x, x", "Add Mul Less"),
        "MatMul (x, w)",
        w=normal(6, 3, dtype=dtype),
    )
    assert_compiles(graph, tmp_path, {"x": normal(5, 6, dtype=dtype)})
