"""How far one output is from the reference, and whether that is allowed."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

# (rtol, atol). ONNX Runtime computes several float64 ops in float32, so float64 cannot be much tighter.
_TOLERANCES = {"float16": (1e-2, 1e-3), "float32": (1e-3, 1e-5), "float64": (1e-5, 1e-8)}
# The rtol behind nodes in a lower precision: a few times what each costs a transformer or a ResNet.
# tf32 has fp16's mantissa.
_NARROW_RTOL = {"tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2, "int8": 0.2}
_NOISE_MARGIN = 4  # A few trials sample the noise; they do not find its worst.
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
    excess: float = 0.0  # the error, as a multiple of what is allowed

    @property
    def passes(self) -> bool:
        return not (self.inexact or self.unequal or self.misfit)

    def is_within(self, noise: "Difference") -> bool:
        """Whether the original differs about this much from itself."""
        return self.passes or (
            self.misfit is None
            and self.unequal <= _NOISE_MARGIN * noise.unequal
            and self.inexact <= _NOISE_MARGIN * noise.inexact
            and (not self.inexact or self.error <= _NOISE_MARGIN * noise.error)
        )

    @property
    def is_overwhelming(self) -> bool:
        """Whether noise of this size, with the margin, would let any output at all pass."""
        far_off = self.unequal + (self.inexact if self.error * _NOISE_MARGIN > 1 else 0)
        return self.misfit is not None or far_off * _NOISE_MARGIN > self.size

    def __str__(self) -> str:
        if self.misfit or self.unequal:
            return self.misfit or f"{self.unequal} values that must match exactly differ"
        return f"the error is {self.error:.2g} of the largest magnitude"


def worst(differences: Sequence[Difference]) -> Difference:
    return Difference(
        max((each.error for each in differences), default=0.0),
        max((each.inexact for each in differences), default=0),
        max((each.unequal for each in differences), default=0),
        next((each.misfit for each in differences if each.misfit), None),
        max((each.size for each in differences), default=0),
        max((each.excess for each in differences), default=0.0),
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


def _compare_arrays(actual: np.ndarray, expected: np.ndarray, tolerance: Tolerance) -> Difference:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        ours, theirs = (f"{array.dtype}{list(array.shape)}" for array in (actual, expected))
        return Difference(misfit=f"it is {ours} in place of {theirs}", excess=math.inf)
    if expected.dtype.kind != "f":
        differing, allowed = int(np.count_nonzero(actual != expected)), int(tolerance.flips * expected.size)
        unequal = differing if differing > allowed else 0
        return Difference(unequal=unequal, size=expected.size, excess=differing / (allowed + 0.5))
    rtol, atol = tolerance.of(expected.dtype)
    extreme = float(np.finfo(expected.dtype).max) / 4  # Where additive masks land, scaled or not.
    peak = max(
        (float(np.max(abs(b), initial=0, where=abs(b) < extreme)) for b in _chunks(expected)), default=0
    )
    largest, inexact, unequal = 0.0, 0, 0
    for a, b in zip(_chunks(actual), _chunks(expected), strict=True):
        ordinary = (abs(b) < extreme) & np.isfinite(a)
        with np.errstate(all="ignore"):
            errors = np.where(ordinary, abs(a - b), 0)
            same = np.isclose(a[~ordinary], b[~ordinary], rtol, 0, equal_nan=True)
        largest = max(largest, float(errors.max()))
        inexact += int(np.count_nonzero(errors > atol + rtol * peak))
        unequal += int(np.count_nonzero(~same))
    # An all-zero reference has no magnitude to take a share of.
    error = largest / peak if peak else math.inf if inexact else largest
    excess = math.inf if unequal else largest / max(atol + rtol * peak, sys.float_info.min)
    return Difference(error, inexact, unequal, size=expected.size, excess=excess)


def _chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    flat = array.reshape(-1)
    wide = np.promote_types(array.dtype, np.float32)
    return (flat[start : start + _CHUNK].astype(wide, copy=False) for start in range(0, flat.size, _CHUNK))
