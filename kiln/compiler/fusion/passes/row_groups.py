"""Groups stages that can run one block of rows at a time, while the rows are in cache.

Stages share a kernel when their leading axes agree and each reads only the same row of the others.
That one rule fuses softmax and every spelling of normalisation, with the matmuls around them.
Attention, a forest, and a product whose rows each choose a matrix are kernels of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Tensor
from kiln.compiler.ir.program import axes_of, index_of
from kiln.compiler.ir.stages import AttentionCore, Contraction, ForestWalk, Stage

MOST_STAGES_IN_A_KERNEL = 10

# A backend's view on whether these stages are faster together, sharing these rows.
Pays = Callable[[Sequence[Stage], Shape, Tuning], bool]


@dataclass(eq=False)
class StageGroup:
    stages: list[Stage] = field(default_factory=list)
    rows: Shape = ()  # the leading axes that the stages share; unset for a single stage


def group_stages(stages: Sequence[Stage], tuning: Tuning, pays: Pays) -> list[StageGroup]:
    """Groups in an order that they can run in. A group stays open until an outsider reads from it."""
    closed: list[StageGroup] = []
    open_groups: dict[Tensor, StageGroup] = {}
    for stage in stages:
        sources = dict.fromkeys(
            open_groups[load.tensor] for load in stage.loads if load.tensor in open_groups
        )
        home = None
        for group in sorted(sources, key=lambda group: -len(group.stages)):
            if home is None and (rows := _shared_rows(group, stage, tuning, pays)):
                home, group.rows = group, rows
                continue
            closed.append(group)
            for member in group.stages:
                del open_groups[member.output]
        home = home or StageGroup()
        home.stages.append(stage)
        open_groups[stage.output] = home
    return closed + list(dict.fromkeys(open_groups.values()))


def private_results(groups: Sequence[StageGroup]) -> set[Tensor]:
    """Those that only their own group reads."""
    inside: set[Tensor] = set()
    outside: set[Tensor] = set()
    for group in groups:
        written = {stage.output for stage in group.stages}
        read = {load.tensor for stage in group.stages for load in stage.loads}
        inside |= read & written
        outside |= read - written
    return inside - outside


def row_width(tensor: Tensor, rows: Shape) -> Dim | None:
    return dims.exact_div(tensor.size, dims.product(rows))


def _shared_rows(group: StageGroup, stage: Stage, tuning: Tuning, pays: Pays) -> Shape | None:
    if len(group.stages) >= MOST_STAGES_IN_A_KERNEL or "fuse" in tuning.disabled_passes:
        return None
    members = [*group.stages, stage]
    for length in range(len(group.rows or stage.shape), 0, -1):
        rows = stage.shape[:length]
        if all(_has_rows(member, rows) for member in members) and _stays_in_rows(members, rows):
            return rows if pays(members, rows, tuning) else None
    return None


def _has_rows(stage: Stage, rows: Shape) -> bool:
    if isinstance(stage.core, AttentionCore | ForestWalk) or stage.bundles:
        return False
    if isinstance(stage.core, Contraction) and stage.core.row_axis != len(rows) - 1:
        return False
    splittable = len(stage.shape) - (stage.unrolled + 1 if stage.unrolled else 0)
    return stage.shape[: len(rows)] == rows and len(rows) <= splittable


def _stays_in_rows(members: Sequence[Stage], rows: Shape) -> bool:
    row = dims.ravel(index_of(axes_of(rows)), rows)

    def is_local(tensor: Tensor, offset: Dim) -> bool:
        width = row_width(tensor, rows)
        return (
            width is not None
            and dims.at_most(row * width, offset)
            and dims.at_most(offset, (row + 1) * width - 1)
        )

    writes = {member.output: member.offset for member in members}
    for member in members:
        right = expr.loads(member.core.right) if isinstance(member.core, Contraction) else []
        if any(load.tensor in writes for load in right):
            return False
        for load in member.loads:
            if load.tensor in writes and not all(
                is_local(load.tensor, at) for at in (*load.index, writes[load.tensor])
            ):
                return False
    return True
