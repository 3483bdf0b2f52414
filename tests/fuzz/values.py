"""Arrays of ordinary, hard and extreme values."""

import numpy as np

from kiln.compiler.check.cases.inputs import with_zero_region


def ordinary(rng, shape, dtype):
    if dtype.kind == "b":
        return rng.random(shape) < 0.6
    if dtype.kind == "f":
        return rng.standard_normal(shape) * (0.3, 1, 4)[rng.integers(3)]
    if dtype.itemsize == 1:
        drawn = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape)
    else:
        drawn = rng.integers(-20 if dtype.kind == "i" else 0, 21, shape)
    return np.where(drawn == 0, 1, drawn)  # ORT refuses to divide by 0.


def hard(rng, shape, dtype):
    """Ties, constant rows, zeros and fully masked rows."""
    rows = (*shape[:-1], 1) if shape else ()
    match rng.integers(6):
        case 0 | 1 if dtype.kind != "b":
            steps = rng.integers(0 if dtype.kind == "u" else -5, 6, shape)
            return steps / 2 if dtype.kind == "f" else steps
        case 2:
            return np.broadcast_to(ordinary(rng, rows, dtype), shape)
        case 3:
            return np.broadcast_to(ordinary(rng, (), dtype) * rng.integers(2), shape)
        case 4:
            return ordinary(rng, shape, dtype) * (rng.random(shape) < 0.3)
    hidden = (-1e4, -1e9, -np.inf)[rng.integers(3)] if dtype.kind == "f" else 0
    is_hidden = (rng.random(rows) < 0.4) | (rng.random(shape) < 0.2)
    return np.where(is_hidden, hidden, ordinary(rng, shape, dtype))


def extreme(rng, shape, dtype):
    """Ordinary values, with one or two kinds of extreme strewn among them."""
    array = np.array(ordinary(rng, shape, dtype)).astype(dtype)
    if dtype.kind == "b":
        return array
    if dtype.kind == "f":
        info = np.finfo(dtype)
        sizes = [np.nan, np.inf, info.max, info.smallest_subnormal, info.tiny, 0.0, 100.0, 2.0**31]
        extremes = np.array([*sizes, *(-size for size in sizes)]).astype(dtype)
    else:
        info = np.iinfo(dtype)
        extremes = np.array([info.min, info.min + 1, info.max, info.max - 1, info.max // 2 + 1], dtype)
    for _ in range(rng.integers(1, 3)):
        array[rng.random(shape) < (0.03, 0.3)[rng.integers(2)]] = extremes[rng.integers(len(extremes))]
    return array


def partly_zero(rng, shape, dtype):
    return with_zero_region(np.array(ordinary(rng, shape, dtype)))


STYLES = (ordinary, hard, extreme)


def draw(style, rng, shape, dtype):
    with np.errstate(all="ignore"):
        return np.array(style(rng, shape, np.dtype(dtype))).astype(dtype, order="C")
