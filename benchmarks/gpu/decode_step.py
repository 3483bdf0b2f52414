"""Times a decoder's step over the same tokens in a small and in a large buffer for its cache."""

from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.gpu.bundle import VECTORS_FILE, load_vectors
from benchmarks.gpu.rivals import Resident
from benchmarks.measure import calls_for_a_sample, relative_error, time_pairs

TOKENS = 128  # in the cache after the step
ROOMS = (256, 8192)  # the tokens that its buffers could hold
PAST, PRESENT = "past_", "present_"
MOST_ERROR = 1e-2  # in float16


def time_step(
    session: onnxruntime.InferenceSession, folder: Path, pairs: int, device: str = "cuda"
) -> tuple[float, dict[str, str]]:
    """The larger error of the two, and the table's row. The cache is bound in place."""
    feeds, expected = load_vectors(folder / VECTORS_FILE)
    caches = {PRESENT + name.removeprefix(PAST): name for name in feeds if name.startswith(PAST)}

    def step(room: int) -> Resident:
        padding = [(0, 0), (0, 0), (0, room - TOKENS), (0, 0)]
        padded = {name: np.pad(feeds[name], padding) for name in caches.values()}
        return Resident(session, feeds | padded, caches, device)

    small, large = map(step, ROOMS)
    error = max(relative_error(each.outputs()[:1], list(expected.values())) for each in (small, large))
    speed = time_pairs(large, small, pairs, calls=calls_for_a_sample(small))
    return error, {
        "decode step": f"{TOKENS} tokens",
        "error": f"{error:.0e}",
        f"ms with room for {ROOMS[0]}": f"{speed.artifact_ms:.3f}",
        f"for {ROOMS[1]}": f"{speed.original_ms:.3f}",
        "ratio": f"{speed.ratio:.2f}x",
        "target": "1.00x",
    }
