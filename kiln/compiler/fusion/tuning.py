"""What schedules know about the calls that they are tuned for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Symbol
from kiln.target import Target


@dataclass(frozen=True)
class Variant:
    """A departure from the cost models' choices for one matmul or convolution, found by measuring."""

    algorithm: int = 0  # which of the convolution algorithms, by expected speed
    tile: int = 0  # which of the tiles, likewise
    run_scale: float = 1.0  # on the length of the runs that a long sum is cut into, as by split-K
    block_scale: float = 1.0  # on the rows in a cache block, or the depth of a GPU's pipeline
    task_scale: float = 1.0  # on the number of tasks


@dataclass(frozen=True)
class Tuning:
    """Steers choices between schedules. No result may depend on it, only speed."""

    target: Target
    threads: int
    usual: Mapping[Symbol, int]
    disabled_passes: frozenset[str] = frozenset()
    variants: Mapping[str, Variant] = field(default_factory=dict)  # by site: an op's kind and sizes
    site: str = ""
    is_decoding: bool = False  # every call has one new token
    packed_for: Mapping[Symbol, int] | None = (
        None  # the usual sizes of another phase, whose weights this shares
    )

    @property
    def packing(self) -> Tuning:
        """For the choices that decide how weights are packed."""
        return replace(self, usual={**self.usual, **self.packed_for}) if self.packed_for else self

    @property
    def variant(self) -> Variant:
        return self.variants.get(self.site, Variant())

    def at(self, site: str) -> Tuning:
        return replace(self, site=site)

    def expect(self, dim: Dim) -> int:
        """The usual value of a size, and at least 1."""
        return max(dims.evaluate(dim, self.usual), 1)
