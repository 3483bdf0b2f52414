import numpy as np

from kiln.compiler.check.original.variants import Original
from tests.support.graph_loading import load


def test_a_slice_runs_where_inputs_with_the_same_dimension_names_broadcast(tmp_path):
    """The original may run there only by luck. If a slice then failed, the artifact would be blamed."""
    graph = load(
        """g (float[b, s] small, float[b, s] large) => (float[b, s] y) {
            bent = Tanh(small)  flipped = Neg(bent)  doubled = Add(flipped, flipped)
            sum = Add(large, doubled)  y = Abs(sum)
        }""",
        tmp_path,
    )
    feeds = {"small": np.zeros((1, 1), np.float32), "large": np.ones((3, 5), np.float32)}
    found = Original(graph, tmp_path / "original", 1).runner_of(["y"]).run(feeds)
    np.testing.assert_array_equal(found["y"], feeds["large"])
