import math

import numpy as np
import pytest

from tests.support import assert_compiles, model

EXACT = {
    "Exp": (np.exp, 3e-7),
    "Log": (np.log, 3e-7),
    "Sin": (np.sin, 6e-7),
    "Cos": (np.cos, 6e-7),
    "Elu": (lambda x: np.where(x < 0, np.expm1(x), x), 6e-7),
    "Softplus": (lambda x: np.logaddexp(x, 0), 6e-7),
    "Erf": (np.vectorize(math.erf), 6e-7),
    "Tanh": (np.tanh, 6e-7),
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 6e-7),
}


@pytest.mark.parametrize("op", EXACT)
def test_vector_functions_keep_their_stated_error(tmp_path, op):
    artifact = assert_compiles(model(f"g (float[n] x) => (float[n] y) {{ y = {op} (x) }}"), tmp_path)
    scales = np.geomspace(1e-44, 3e38, 20_000)
    ends = [0, math.inf, -math.inf, math.nan]
    x = np.concatenate([np.linspace(-110, 110, 50_001), np.linspace(-5, 5, 50_001), scales, -scales, ends])
    x = x.astype(np.float32)
    function, bound = EXACT[op]
    with np.errstate(all="ignore"):
        expected = function(x.astype(np.float64)).astype(np.float32)
    smallest_normal = np.finfo(np.float32).tiny
    np.testing.assert_allclose(artifact.run({"x": x})[0], expected, rtol=bound, atol=smallest_normal)
