"""A slice of a product's rows is all of it that is computed."""

import numpy as np
import pytest

from tests.support import assert_compiles, model
from tests.support.graphs import normal

SLICES = {
    "the last, by a gather": ("y = Gather<axis=1>(t, last)", 1),
    "the last, by a slice": ("y = Slice(t, back, far, rows)", 1),
    "every third, backwards": ("y = Slice(t, back, before, rows, thirds)", 4),
    "one sequence": ("y = Gather<axis=0>(t, last)", 6),
    "two rows": ("a = Gather<axis=1>(t, last)  b = Gather<axis=1>(t, first)  y = Sub(a, b)", 12),
}


@pytest.mark.parametrize("name", SLICES)
def test_products_run_on_the_rows_that_are_read(tmp_path, name):
    nodes, rows = SLICES[name]
    constants = {"w": normal(24, 24), "gain": normal(24), "first": 0, "last": -1, "back": [-1], "rows": [1]}
    constants |= {"far": [2**40], "before": [-(2**40)], "thirds": [-3]}
    text = f"""g (float[b, n, 24] x) => (float y) {{
        p = MatMul(x, w)  s = LayerNormalization(p, gain)  q = MatMul(s, w)  t = Add(q, x)  {nodes} }}"""
    graph = model(text, initializers=constants)
    graph.graph.output[0].type.tensor_type.ClearField("shape")
    built = assert_compiles(
        graph, tmp_path, *({"x": normal(*shape, 24)} for shape in [(2, 12), (1, 1), (3, 7)])
    )
    flops = sum(kernel.flops for kernel in built.kernels)
    np.testing.assert_allclose(flops, 2 * rows * 2 * 2 * 24 * 24, rtol=0.1)
