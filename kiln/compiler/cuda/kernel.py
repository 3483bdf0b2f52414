"""A device kernel: fused stages, and how they are dealt to blocks and warps."""

from __future__ import annotations

from dataclasses import dataclass

from kiln.compiler import dims
from kiln.compiler.dims import Dim, Shape
from kiln.compiler.fusion.fused import Fused
from kiln.compiler.fusion.stages import Contraction, Reduction, reduces_along_memory
from kiln.compiler.fusion.tuning import Tuning

WARP = 32
THREADS = 256


@dataclass(frozen=True)
class DeviceKernel(Fused):
    """Called with the address of the fault flags, those of `parameters`, and the values of `symbols`."""

    rows: Shape | None  # a warp takes each index of these; None: a thread takes each result

    @property
    def threads(self) -> int:
        return THREADS

    @property
    def tasks(self) -> Dim:
        """The number of blocks."""
        stage = self.stages[0]
        if isinstance(stage.core, Contraction):
            tiled = (stage.core.row_axis, len(stage.shape) - 1)
            return dims.product(
                dims.ceil_div(n, WARP) if a in tiled else n for a, n in enumerate(stage.shape)
            )
        if self.rows is None:
            return dims.ceil_div(dims.product(stage.shape), THREADS)
        return dims.ceil_div(dims.product(self.rows), THREADS // WARP)


def device_kernel(fused: Fused, rows: Shape, tuning: Tuning) -> DeviceKernel:
    first = fused.stages[0]
    if len(fused.stages) == 1 and isinstance(first.core, Reduction):
        length, results = tuning.expect(dims.product(first.extents)), tuning.expect(dims.product(first.shape))
        # A thread for each result reads memory in order only if the results lie side by side.
        too_few = results < 108 * WARP
        if length >= WARP and (too_few or reduces_along_memory(first.core, first.axes[-1])):
            rows = first.shape
    return DeviceKernel(fused.stages, fused.parameters, fused.symbols, rows or None)
