"""However an embedding bag is spelled, it is one kernel, and the gathered rows are never stored."""

import numpy as np
import pytest

from tests.support import assert_compiles
from tests.support.graphs import cases, integers, normal

ROWS, WIDTH, BAG = 50, 40, 11
GATHER = "_rows = Gather (table, ids)"
SUM = "ReduceSum <keepdims = 0> (_terms, [1])"
WEIGH = ("_column = Unsqueeze (weights, [2])", "_terms = Mul (_rows, _column)")
MASK = ("_real = Greater (ids, 0)", "_flags = Unsqueeze (_real, [2])")
BY_ROW = ("_row = Unsqueeze (weights, [1])", "_bags = MatMul (_row, _rows)", "Squeeze (_bags, [1])")

FORMS = {
    "sum": ("_terms = Gather (table, ids)", SUM),
    "mean": (GATHER, "ReduceMean <keepdims = 0> (_rows, [1])"),
    "max": (GATHER, "ReduceMax (_rows, [1])"),
    "weighted": (GATHER, *WEIGH, SUM),
    "matmul": (GATHER, *BY_ROW),
    "einsum": (GATHER, 'Einsum <equation = "bn,bnd->bd"> (weights, _rows)'),
    "masked": (GATHER, *MASK, "_terms = Where (_flags, _rows, 0.0)", SUM),
    "masked mean": (
        GATHER,
        *MASK,
        "_mask = Cast <to = 1> (_flags)",
        "_terms = Mul (_rows, _mask)",
        f"_sum = {SUM}",
        "_count = ReduceSum <keepdims = 0> (_mask, [1])",
        "_divisor = Max (_count, 1.0)",
        "Div (_sum, _divisor)",
    ),
    "remapped": ("_kept = Gather (remap, ids)", "_rows = Gather (table, _kept)", *BY_ROW),
    "pruned": (
        "_kept = Gather (pruning, ids)",
        "_present = GreaterOrEqual (_kept, 0)",
        "_safe = Max (_kept, 0)",
        "_all = Gather (table, _safe)",
        "_flags = Unsqueeze (_present, [2])",
        "_rows = Where (_flags, _all, 0.0)",
        *WEIGH,
        SUM,
    ),
    "bytes": ("_bytes = Gather (bytes, ids)", "_terms = DequantizeLinear (_bytes, 0.1, zero)", SUM),
    "bytes dequantised first": (
        "_table = DequantizeLinear <axis = 0> (bytes, scale_of_row)",
        "_terms = Gather (_table, ids)",
        SUM,
    ),
    "bytes with a scale for each row": (
        "_bytes = Gather (bytes, ids)",
        "_floats = Cast <to = 1> (_bytes)",
        "_scales = Gather (scales, ids)",
        "_shifts = Gather (shifts, ids)",
        "_scaled = Mul (_floats, _scales)",
        "_rows = Add (_scaled, _shifts)",
        *BY_ROW,
    ),
}
TABLES = {
    "table": normal(ROWS, WIDTH),
    "remap": integers(0, ROWS, ROWS, dtype=np.int32),
    "pruning": integers(-ROWS, ROWS, ROWS).clip(-1),
    "bytes": integers(0, 256, ROWS, WIDTH, dtype=np.uint8),
    "zero": np.uint8(120),
    "scale_of_row": normal(ROWS),
    "scales": normal(ROWS, 1),
    "shifts": normal(ROWS, 1, seed=1),
}


def feeds(batch, bag):
    return {"ids": integers(0, ROWS, batch, bag), "weights": normal(batch, bag)}


@pytest.mark.parametrize("ranged", [False, True], ids=["fixed", "ranged"])
@pytest.mark.parametrize("form", FORMS)
def test_a_bag_is_one_kernel(tmp_path, form, ranged):
    graph = cases("int64[b, n] ids, float[b, n] weights", *FORMS[form], **TABLES)
    given = [feeds(3, BAG), *([feeds(1, 1), feeds(64, 300)] if ranged else [])]
    artifact = assert_compiles(
        graph, tmp_path, *given, hints="b=1..64,n=1..300" if ranged else f"b=3,n={BAG}"
    )
    (call,) = artifact.kernels
    # A stored gather would be a stage of its own, which only maps.
    assert call.family == "reduce"
    for wrong in (ROWS, -ROWS - 1):
        given[0]["ids"][-1, -1] = wrong
        with pytest.raises(Exception, match="out of bounds"):
            artifact.run(given[0])
