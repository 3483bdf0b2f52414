"""How many neighbouring elements a thread takes, so that its accesses are 16 bytes wide."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from kiln.compiler.backends.cuda.instructions import CHUNK_BYTES
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Axis
from kiln.compiler.ir.expr import Load
from kiln.compiler.ir.stages import ForestWalk, InOrder, Reduction, Stage

# Each lane is code of its own, so bytes go eight at a time.
MOST_LANES = 8


def lanes_along(stage: Stage, axis: Axis) -> int:
    """Along an axis of the stage's results."""
    if isinstance(stage.core, ForestWalk):
        return 1
    if isinstance(stage.core, InOrder) and not stage.core.is_uniform_along(axis):
        return 1
    loads = stage.loads if isinstance(stage.core, Reduction) else expr.loads(stage.value)
    return lanes_for([Load(stage.output.dtype, stage.output, (stage.offset,)), *loads], axis)


def lanes_for(accesses: Iterable[Load], axis: Axis) -> int:
    """It divides the axis, so no vector is ragged."""
    sizes = [np.dtype(each.dtype).itemsize for each in accesses if _is_dense(each, axis)]
    lanes = min(CHUNK_BYTES // min(sizes, default=CHUNK_BYTES), MOST_LANES)
    while dims.exact_div(axis.extent, lanes) is None:
        lanes //= 2
    return lanes


def _is_dense(access: Load, axis: Axis) -> bool:
    """Whether pairs of neighbours along the axis lie side by side, as they do within a head."""
    pair, lane = Axis("pair", dims.LARGEST_SIZE), Axis("lane", 2)
    return dims.stride_of(dims.substitute(access.index[0], {axis: 2 * pair.dim + lane.dim}), lane) == 1
