"""Random ops repeat their draws in every run of the models that are compared."""

import numpy as np
import pytest

from kiln.compiler.check.original import draws
from kiln.compiler.frontend.ort.sessions import open_session
from tests.support import model


@pytest.mark.parametrize(
    ("op", "mean", "deviation"),
    [
        ("RandomNormalLike <mean = 3.0, scale = 2.0> (x)", 3, 2),
        ("RandomUniformLike <dtype = 1, low = 1.0, high = 5.0> (x)", 3, 4 / 12**0.5),
        ("RandomNormal <shape = [50, 40]> ()", 0, 1),
    ],
)
def test_one_session_repeats_draws_of_the_ops_distribution(op, mean, deviation):
    proto = model(f"g (float[n, m] x) => (float[a, b] y) {{ y = {op} }}")
    draws.make_repeatable(proto)
    session, x = open_session(proto.SerializeToString()), np.zeros((50, 40), np.float32)
    first, _, second = (session.run(None, {"x": feed})[0] for feed in (x, x[:, :0], x))
    assert not draws.needs_new_sessions(proto) and np.array_equal(first, second)
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.15)


def test_an_op_without_a_table_is_seeded():
    proto = model("g (float[9] x) => (float[9] y) { y = Bernoulli (x) }")
    draws.make_repeatable(proto)
    assert draws.needs_new_sessions(proto) and proto.graph.node[0].attribute[0].name == "seed"
