"""An output that only reshapes a tensor is that tensor's buffer."""

import pytest

from tests.support import assert_compiles, model
from tests.support.graphs import normal


def weights_and_more(outputs, last):
    return model(
        f"""g (float[6, n, 40] x) => ({outputs})
            <int64[4] heads = {{2, 3, -1, 40}}, int64[3] flat = {{6, -1, 40}}> {{
            p = Softmax (x)  weights = Reshape (p, heads)  {last} }}""",
        initializers={"v": normal(40, 16)},
    )


def test_returned_weights_are_written_by_their_softmax(tmp_path):
    """A kernel that only maps would be the copy into the output."""
    last = "back = Reshape (weights, flat)  y = MatMul (back, v)"
    graph = weights_and_more("float[2, 3, n, 40] weights, float[6, n, 16] y", last)
    assert "map" not in assert_compiles(graph, tmp_path, hints="n=1..300..400").families


@pytest.mark.parametrize("last", ["y = Neg (weights)", "y = Identity (weights)"])
def test_a_tensor_and_its_reshape_may_both_be_outputs(tmp_path, last):
    outputs = "float[2, 3, n, 40] weights, float[6, n, 40] p, float[2, 3, n, 40] y"
    assert_compiles(weights_and_more(outputs, last), tmp_path)
