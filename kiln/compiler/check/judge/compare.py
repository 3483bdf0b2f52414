"""How far one output is from the reference, and whether that is allowed.

This is the only copy of the rule. It ships beside an artifact's check.py, so it may import only numpy.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Literal, TypeAlias

import numpy as np

Verdict: TypeAlias = Literal["pass", "unproved", "fail"]

# (rtol, atol). ONNX Runtime computes several float64 ops in float32, so float64 cannot be much tighter.
_TOLERANCES = {"float16": (1e-2, 1e-3), "float32": (1e-3, 1e-5), "float64": (1e-5, 1e-8)}
# The rtol behind nodes in a lower precision: a few times what each costs a transformer or a ResNet.
# tf32 has fp16's mantissa.
_NARROW_RTOL = {"tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2, "int8": 0.2, "int4": 0.5}

# A few trials sample the noise; they do not find its worst, and still less where that falls.
NOISE_MARGIN, _LOCAL_NOISE_MARGIN = 4, 16
_FEWEST_FOR_TYPICAL = 1024

# A channel shows the size of its terms only if it has this many values, and none was clipped to zero.
# Any other value may be what cancellation left of terms as large as the peak, and may err by a share of that.
_FEWEST_IN_CHANNEL, _CANCELLATION = 16, 1e-4
# An rtol this wide is for a narrow type, whose rounding spreads from the large channels into the small.
_COARSE_RTOL, _COARSE_SPREAD, _COARSE_FLOOR = 1e-2, 16, 1 / 256
# Masks such as -1e4 and -1e9 are large, close to each other, and far above the other values.
_SMALLEST_MASK, _MASK_SPREAD, _MASK_GAP = 8192, 8, 256

_CHUNK = 1 << 20


@dataclass(frozen=True)
class Tolerance:
    """What the caller set; None takes the default of the output's type and the precision."""

    rtol: float | None = None
    atol: float | None = None
    precision: str = "fp32"

    def of(self, dtype: np.dtype) -> tuple[float, float]:
        rtol, atol = _TOLERANCES[dtype.name]
        rtol = max(rtol, _NARROW_RTOL.get(self.precision, 0))
        return rtol if self.rtol is None else self.rtol, atol if self.atol is None else self.atol

    @property
    def flips(self) -> float:
        """The share of labels that may differ, as a lower precision flips near ties."""
        default = _NARROW_RTOL.get(self.precision, 0)
        return default if self.rtol is None else min(default, self.rtol)


@dataclass(frozen=True)
class Difference:
    error: float = 0.0  # the largest over finite floats, as a share of the reference's largest magnitude
    inexact: int = 0  # finite floats beyond the tolerance
    unequal: int = 0  # other values that differ: integers, strings, NaN and infinities
    misfit: str | None = None  # set where the two cannot be compared element by element
    size: int = 0
    excess: float = 0.0  # the worst error, as a multiple of what is allowed in its place
    typical: float = field(default=0.0, compare=False)  # as `error`, but the root of the mean square
    # In the place of `excess`: the absolute error and what is allowed. For labels, these are counts.
    gap: float = field(default=0.0, compare=False)
    limit: float = field(default=0.0, compare=False)

    @property
    def passes(self) -> bool:
        return not (self.inexact or self.unequal or self.misfit)

    def is_within(self, noise: "Difference") -> bool:
        """Whether the original differs about this much from itself."""
        is_as_small = (
            self.error <= NOISE_MARGIN * noise.error and self.excess <= _LOCAL_NOISE_MARGIN * noise.excess
        )
        # Where noise moves most values, its largest error is far out in the tail, and its typical one is
        # firm.
        if noise.typical and 2 * noise.inexact > noise.size >= _FEWEST_FOR_TYPICAL:
            is_as_small = is_as_small and self.typical <= NOISE_MARGIN * noise.typical
        return self.passes or (
            self.misfit is None
            and self.unequal <= NOISE_MARGIN * noise.unequal
            and self.inexact <= NOISE_MARGIN * noise.inexact
            and (not self.inexact or is_as_small)
        )

    def __str__(self) -> str:
        if self.misfit or self.unequal:
            return self.misfit or f"{self.unequal} values that must match exactly differ"
        return (
            f"the error is {self.error:.2g} of the largest magnitude, "
            f"and up to {self.excess:.2g} times what is allowed"
        )


def judge(difference: Difference, noise: Difference | None) -> Verdict:
    """`noise` is how far the original is from itself, or None where that would excuse any output."""
    if difference.is_within(noise or Difference()):
        return "pass"
    return "fail" if noise is not None else "unproved"


@dataclass(frozen=True)
class Allowance:
    """How one output of one test vector may differ on another host. It is stored as JSON."""

    shape: Sequence[int]  # of the whole output, of which the vector may hold a sample
    tolerance: Tolerance = field(default_factory=Tolerance)
    peak: float = 0.0  # of the whole output, without masks
    noise: Difference = field(default_factory=Difference)
    is_comparable: bool = True  # False where rounding decides the output, so that a miss shows no fault

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Allowance":
        # An infinity is stored as text, as JSON has no number for it.
        noise = {**fields["noise"], **{name: float(fields["noise"][name]) for name in ("error", "excess")}}
        tolerance = Tolerance(**fields["tolerance"])
        return cls(fields["shape"], tolerance, fields["peak"], Difference(**noise), fields["is_comparable"])

    def judge(self, actual: Any, expected: np.ndarray) -> tuple[Verdict, Difference]:
        if not isinstance(actual, np.ndarray) or actual.dtype != expected.dtype:
            return "fail", Difference(misfit=f"it is not a tensor of {expected.dtype}")
        if actual.shape == tuple(self.shape):
            actual = sample(actual, expected.shape)
            difference = _compare_arrays(actual, expected, self.tolerance, self.peak)
        else:
            difference = Difference(
                misfit=f"its shape is {list(actual.shape)} in place of {list(self.shape)}"
            )
        verdict = judge(difference, self.noise)
        if verdict == "fail" and not self.is_comparable and not _is_broken(actual, expected):
            verdict = "unproved"
        return verdict, difference


def _is_broken(actual: np.ndarray, expected: np.ndarray) -> bool:
    """No rounding makes a tensor of floats all zeros, or puts NaN where there was none."""
    if expected.dtype.kind != "f" or not actual.size:
        return False
    is_blank = not actual.any() and np.count_nonzero(expected) >= _FEWEST_IN_CHANNEL
    has_new_nan = np.isfinite(expected).all() and not np.isfinite(actual).all()
    return bool(is_blank or has_new_nan or (np.isnan(actual).all() and not np.isnan(expected).all()))


def sample(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """A grid of this shape, spread evenly from end to end of each axis, so that channels stay channels."""
    if array.shape == tuple(shape):
        return array
    grid = [np.arange(k) * (n - 1) // max(k - 1, 1) for n, k in zip(array.shape, shape, strict=True)]
    return array[np.ix_(*grid)]


def worst(differences: Sequence[Difference]) -> Difference:
    nearest = max(differences, key=lambda each: each.excess, default=Difference())
    return Difference(
        max((each.error for each in differences), default=0.0),
        max((each.inexact for each in differences), default=0),
        max((each.unequal for each in differences), default=0),
        next((each.misfit for each in differences if each.misfit), None),
        max((each.size for each in differences), default=0),
        nearest.excess,
        max((each.typical for each in differences), default=0.0),
        nearest.gap,
        nearest.limit,
    )


def worst_of_runs(runs: Sequence[Mapping[str, Difference]]) -> dict[str, Difference]:
    """For each output."""
    return {name: worst([run[name] for run in runs]) for name in runs[0]}


def compare(actual: Any, expected: Any, tolerance: Tolerance) -> Difference:
    ours, theirs = list(arrays_in(actual)), list(arrays_in(expected))
    if len(ours) != len(theirs):
        return Difference(misfit=f"it holds {len(ours)} tensors in place of {len(theirs)}", excess=math.inf)
    return worst([_compare_arrays(a, b, tolerance) for a, b in zip(ours, theirs, strict=True)])


def arrays_in(output: Any) -> Iterator[np.ndarray]:
    """The tensors of an output, which may also be a sequence, a map or an empty optional."""
    if isinstance(output, dict):
        values = np.array(list(output.values()))
        yield np.array(list(output))
        yield values.astype(np.float32) if values.dtype.kind == "f" else values
    elif isinstance(output, list | tuple):
        for item in output:
            yield from arrays_in(item)
    elif output is not None:
        yield np.asarray(output)


def _compare_arrays(
    actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance, least_peak: float = 0.0
) -> Difference:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        ours, theirs = (f"{array.dtype}{list(array.shape)}" for array in (actual, expected))
        return Difference(misfit=f"it is {ours} in place of {theirs}", excess=math.inf)
    if expected.dtype.kind != "f" or not expected.size:
        differing, flips = int(np.count_nonzero(actual != expected)), int(tolerance.flips * expected.size)
        unequal = differing if differing > flips else 0
        excess = differing / (flips + 0.5)
        return Difference(unequal=unequal, size=expected.size, excess=excess, gap=differing, limit=flips)
    actual, expected = (np.atleast_1d(array.squeeze()) for array in (actual, expected))
    scales, (rtol, atol) = Scales(expected, least_peak), tolerance.of(expected.dtype)
    largest, squares, inexact, unequal = 0.0, 0.0, 0, 0
    nearest = (0.0, 0.0, 0.0)  # the excess, with its gap and limit
    for index in _blocks(expected.shape):
        a, b = _widened(actual[index]), _widened(expected[index])
        with np.errstate(all="ignore"):
            errors, magnitudes = abs(a - b), abs(b)
            if not (magnitudes.max() < scales.extreme and np.isfinite(errors.max())):
                special = ~((magnitudes < scales.extreme) & np.isfinite(a))
                unequal += int(np.count_nonzero(~np.isclose(a[special], b[special], rtol, 0, equal_nan=True)))
                errors[special] = magnitudes[special] = 0
            largest = max(largest, float(errors.max()))
            squares += float(np.square(errors / scales.largest).sum()) if scales.largest else 0.0
            limits = scales.allowed(index, magnitudes, rtol) + max(atol, float(np.finfo(b.dtype).tiny))
            shares = errors / limits
        place = shares.argmax()
        nearest = max(
            nearest, (float(shares.flat[place]), float(errors.flat[place]), float(limits.flat[place]))
        )
        inexact += int(np.count_nonzero(shares > 1))
    excess, gap, limit = (math.inf, math.inf, 0.0) if unequal else nearest
    # An all-zero reference has no magnitude to take a share of.
    error = largest / scales.largest if scales.largest else math.inf if inexact else largest
    typical = min(math.sqrt(squares / expected.size), 1.0)
    return Difference(
        error, inexact, unequal, size=expected.size, excess=excess, typical=typical, gap=gap, limit=limit
    )


class Scales:
    """The magnitudes that the errors in a tensor of floats are held to.

    A channel is all the values with one index on one axis, so each value lies in one for each axis.
    The error of a sum follows the size of its terms, which its channels show better than its own value.
    """

    def __init__(self, expected: np.ndarray, least_peak: float = 0.0) -> None:
        expected = np.atleast_1d(expected)
        self.extreme = float(np.finfo(expected.dtype).max) / 4  # Where the lowest float lands, scaled or not.
        self.largest = self.peak = _peak(expected, self.extreme)
        masks = self.extreme
        while self.peak >= _SMALLEST_MASK:
            if (rest := _peak(expected, self.peak / _MASK_SPREAD)) * _MASK_GAP > self.peak:
                break
            masks, self.peak = self.peak / _MASK_SPREAD, rest
        self.largest, self.peak = max(self.largest, least_peak), max(self.peak, least_peak)

        axes = [axis for axis, n in enumerate(expected.shape) if expected.size >= _FEWEST_IN_CHANNEL * n]
        self._has_short_channels = len(axes) < expected.ndim
        wide = np.promote_types(expected.dtype, np.float32)
        self._highs = {axis: np.zeros(expected.shape[axis], wide) for axis in axes}
        self._lows = {axis: np.full(expected.shape[axis], np.inf, wide) for axis in axes}
        for index in _blocks(expected.shape) if axes else ():
            magnitudes = abs(_widened(expected[index]))
            if not magnitudes.max() < masks:
                magnitudes[~(magnitudes < masks)] = 0  # As after clipping, the rest shows less.
            for axis in axes:
                others = tuple(each for each in range(expected.ndim) if each != axis)
                highs, lows = self._highs[axis][index[axis]], self._lows[axis][index[axis]]
                np.maximum(highs, magnitudes.max(others), out=highs)
                np.minimum(lows, magnitudes.min(others), out=lows)

    def allowed(self, index: tuple[slice, ...], magnitudes: np.ndarray, rtol: float) -> Any:
        """The error that each value of a block may have, without atol."""
        is_coarse = rtol >= _COARSE_RTOL
        in_doubt = self.peak * (rtol if is_coarse else min(rtol, _CANCELLATION))
        bounds = [magnitudes.dtype.type(in_doubt if self._has_short_channels else rtol * self.peak)]
        for axis, every in self._highs.items():
            highs, lows = every[index[axis]], self._lows[axis][index[axis]]
            scale = np.maximum(_COARSE_SPREAD * highs, _COARSE_FLOOR * self.peak) if is_coarse else highs
            bound = np.where(lows > 0, rtol * scale, np.maximum(rtol * scale, in_doubt))
            bounds.append(bound.reshape(-1, *[1] * (len(index) - axis - 1)))
        return np.maximum(reduce(np.minimum, bounds), rtol * magnitudes)


def _peak(array: np.ndarray, below: float) -> float:
    peak = 0.0
    for index in _blocks(array.shape):
        magnitudes = abs(_widened(array[index]))
        if not (largest := magnitudes.max(initial=0)) < below:
            largest = magnitudes.max(initial=0, where=magnitudes < below)
        peak = max(peak, float(largest))
    return peak


def _blocks(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """Indices that cover an array in pieces of its own rank, so that no copy is large."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= _CHUNK)
    step = _CHUNK // max(math.prod(shape[axis + 1 :]), 1)
    inner = [slice(None)] * (len(shape) - axis - 1)
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            yield *(slice(n, n + 1) for n in outer), slice(start, start + step), *inner


def _widened(block: np.ndarray) -> np.ndarray:
    return block.astype(np.promote_types(block.dtype, np.float32), copy=False)
