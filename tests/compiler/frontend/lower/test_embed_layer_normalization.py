import numpy as np
import pytest

from tests.support import assert_compiles, model
from tests.support.graphs import integers, normal


def test_every_optional_input_and_output_at_free_sizes(tmp_path):
    text = """g (int32[b, s] ids, int32[b, s] kinds, int32[b, s] mask, int32[1, s] at, int32[b, s] each)
        => (float[b, s, 8] y, int32[b] n, float[b, s, 8] total, float[b, s, 8] z, int32[b] none,
            float[b, s, 8] u) {
        y, n, total = com.microsoft.EmbedLayerNormalization <epsilon=0.1, mask_index_type=1>
            (ids, kinds, words, places, segments, gamma, beta, mask, at)
        z, none = com.microsoft.EmbedLayerNormalization (ids, "", words, places, "", gamma, beta)
        u = com.microsoft.EmbedLayerNormalization <mask_index_type=0>
            (kinds, "", words, places, "", beta, beta, "", each)
    }"""
    tables = {"words": normal(9, 8), "places": normal(7, 8), "segments": normal(2, 8)}
    tables |= {"gamma": normal(8), "beta": normal(8, seed=1)}

    def feeds(batch, length):
        limits = {"ids": 9, "kinds": 2, "mask": 3, "each": 7}  # Only a mask's ones count, and not its twos.
        drawn = {name: integers(0, high, batch, length, dtype=np.int32) for name, high in limits.items()}
        return drawn | {"at": integers(0, 7, 1, length, dtype=np.int32)}

    artifact = assert_compiles(
        model(text, initializers=tables), tmp_path, feeds(2, 5), feeds(1, 1), feeds(3, 7)
    )
    for outside in (-1, 9):
        with pytest.raises(Exception, match="out of bounds"):
            artifact.run(feeds(2, 5) | {"ids": np.full((2, 5), outside, np.int32)})
    with pytest.raises(Exception, match="longer than the table"):
        artifact.run(feeds(1, 8))
