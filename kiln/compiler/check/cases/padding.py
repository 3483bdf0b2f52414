"""Masks of padded batches: full ones, one that is as padded as real text, and awkward ones."""

from __future__ import annotations

import math

import numpy as np

from kiln.compiler.frontend.graph.model import PaddingMask

PADDED, LEFT_PADDING, HOLES = PADDING_LABELS = ("padded", "left padding", "holes")
# Of a batch of sentences that is padded to its longest, or to a fixed length.
REALISTIC_PADDING = 0.6


def live_tokens(shape: tuple[int, ...], label: str, random: np.random.Generator) -> np.ndarray:
    """Under any other label, all are. With `HOLES`, a second row has none and a third has all."""
    rows, length = math.prod(shape[:-1]), shape[-1]
    if label not in PADDING_LABELS:
        return np.ones(shape, bool)
    if label == HOLES:
        holes: np.ndarray = random.random((rows, length)) < 0.5
        holes[:1, :1], holes[1:2], holes[2:3] = True, False, True
        return holes.reshape(shape)
    mean = 1 - REALISTIC_PADDING
    shares = random.permutation((np.arange(rows) + 0.5) / max(rows, 1)) * 1.5 * mean + mean / 4
    live: np.ndarray = np.arange(length) < np.ceil(shares * length)[:, None]
    return (live[:, ::-1] if label == LEFT_PADDING else live).reshape(shape)


def with_padding(values: np.ndarray, mask: PaddingMask, live: np.ndarray) -> np.ndarray:
    """`values` are kept where they are ids."""
    return np.where(live, values if mask.live is None else mask.live, mask.pad).astype(values.dtype)
