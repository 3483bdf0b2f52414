"""The sum of a split-K product's parts shares its launch with the normalisation after it."""

import numpy as np
import pytest

from kiln.compiler.frontend.ort.sessions import open_session
from kiln.compiler.fusion.tuning import Variant
from tests.support import build
from tests.support.graphs import cases, normal

pytestmark = pytest.mark.kernels

WIDTH, DEPTH = 520, 1024
AS_AN_OP = ["_y = LayerNormalization (_sum, gain, shift)"]
SPELLED_OUT = [
    "_mean = ReduceMean (_sum, [-1])",
    "_centred = Sub (_sum, _mean)",
    "_square = Pow (_centred, 2.0)",
    "_variance = ReduceMean (_square, [-1])",
    "_safe = Add (_variance, 0.00001)",
    "_deviation = Sqrt (_safe)",
    "_unit = Div (_centred, _deviation)",
    "_scaled = Mul (_unit, gain)",
    "_y = Add (_scaled, shift)",
]


def sixteenths(*shape, seed=0):
    """Exact in float16."""
    return np.round(16 * normal(*shape, seed=seed)) / 16


@pytest.mark.parametrize(
    ("normalisation", "precision", "hints", "shapes"),
    [
        (AS_AN_OP, "fp32", "b=1,s=5", [(1, 5)]),
        (AS_AN_OP, "fp16", "b=1..1..2,s=1..5..9", [(1, 5), (2, 3)]),
        (SPELLED_OUT, "fp32", "b=1..1..2,s=1..5..9", [(1, 5), (2, 3)]),
        (SPELLED_OUT, "fp16", "b=1,s=5", [(1, 5)]),
    ],
)
def test_the_sum_joins_the_normalisation(tmp_path, cuda_device, normalisation, precision, hints, shapes):
    graph = cases(
        f"float[b, s, {DEPTH}] x, float[b, s, {WIDTH}] residual",
        "_down = MatMul (x, w)",
        "_biased = Add (_down, bias)",
        "_sum = Add (_biased, residual)",
        *normalisation,
        "MatMul (_y, pick)",  # for which the normalised rows are stored narrow
        w=sixteenths(DEPTH, WIDTH) / 32,
        bias=normal(WIDTH),
        gain=normal(WIDTH, seed=1),
        shift=normal(WIDTH, seed=2),
        pick=np.eye(WIDTH, dtype=np.float32),
    )

    def test(_):
        # With as many splits as these, a row is too long for one warp.
        options = {"hints": hints, "precision": precision, "variant": Variant(run_scale=0.01)}
        built = build(graph, tmp_path, target="cuda", **options)
        product = built.families.index("matmul")
        assert built.families[product + 1 : product + 3] == ["reduce+map", "matmul"]
        assert {node.name for node in built.nodes[:-1]} <= set(built.kernels[product + 1].nodes)
        ours, theirs = built.session(), open_session(built.original)
        for shape in shapes:
            feeds = {"x": sixteenths(*shape, DEPTH), "residual": normal(*shape, WIDTH)}
            rounding = 2**-11 if precision == "fp16" else 0
            np.testing.assert_allclose(ours.run(None, feeds)[0], theirs.run(None, feeds)[0], rounding, 1e-5)

    cuda_device(test)
