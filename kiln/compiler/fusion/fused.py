"""Fused stages, free of any one model's tensors: what a backend makes a kernel of."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from kiln.compiler.fusion.buffers import Array
from kiln.compiler.fusion.passes.row_groups import StageGroup
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Atom, Dim, Shape, Symbol
from kiln.compiler.ir.expr import Expr, Load, Tensor
from kiln.compiler.ir.padding import Padding
from kiln.compiler.ir.program import axes_of, index_of
from kiln.compiler.ir.stages import AttentionCore, Contraction, ForestWalk, InOrder, Reduction, Stage, work


@dataclass(frozen=True)
class Fused:
    """Equal kernels have equal `repr`s, which the cache is keyed by."""

    stages: tuple[Stage, ...]
    parameters: tuple[Tensor, ...]
    symbols: tuple[Symbol, ...]

    @property
    def sizes(self) -> Shape:
        """What a call passes after the parameters."""
        return tuple(symbol.dim for symbol in self.symbols)

    @property
    def tasks(self) -> Dim:
        return 1

    @property
    def threads(self) -> int:
        """In each task, which on a GPU is a block."""
        return 1

    @property
    def scratch_bytes(self) -> Dim:
        """For each task. On a GPU this is a block's dynamic shared memory, and is a constant."""
        return 0

    @property
    def needs_its_level(self) -> bool:
        """Whether it has an instruction that only the best of its target's `levels` has."""
        return False

    @property
    def multiplies_float32(self) -> bool:
        """Whether it has a matmul, convolution or attention whose operands keep all of float32's bits."""
        cores = (stage.core for stage in self.stages if isinstance(stage.core, Contraction | AttentionCore))
        return any(core.precision == core.exprs[0].dtype == "float32" for core in cores)

    @property
    def work(self) -> Dim:
        return work(self.stages)

    @property
    def flops(self) -> Dim:
        return sum(stage.flops for stage in self.stages)

    @property
    def family(self) -> str:
        return "+".join(dict.fromkeys(stage.core.family if stage.core else "map" for stage in self.stages))

    def traffic(self, tuning: Tuning) -> int:
        """The usual bytes of the parameters; of a table, no more than the stages can look up."""
        steps = max(tuning.expect(dims.product((*stage.shape, *stage.extents))) for stage in self.stages)
        return sum(min(tuning.expect(p.size), steps) * np.dtype(p.dtype).itemsize for p in self.parameters)


@dataclass(frozen=True)
class Invocation:
    kernel: Fused
    buffers: tuple[Tensor, ...]  # one for each parameter
    origins: tuple[str, ...]
    site: str


@dataclass(frozen=True)
class Repetition:
    """Kernel calls that are made in order, `iterations` times over, with the symbol ITERATION counting."""

    calls: tuple[Invocation, ...]
    iterations: Dim = 1
    copies: tuple[Tensor, Tensor] | None = None  # as in `Region`
    # It runs only on a padded batch, or where sizes that share a name differ. Such runs come last.
    is_unusual: bool = False

    @property
    def buffers(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(buffer for call in self.calls for buffer in call.buffers))


@dataclass(frozen=True)
class Schedule:
    """Runs in order, on flat buffers. Those not named here live in the arena."""

    runs: tuple[Repetition, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    constants: Mapping[Tensor, Callable[[], Array]]
    identities: Mapping[Tensor, Hashable]  # equal for equal constants, in any schedule
    padding: Padding | None = None  # what its counted sizes count

    @property
    def calls(self) -> list[Invocation]:
        return [call for run in self.runs for call in run.calls]


def fuse_group(group: StageGroup, private: Collection[Tensor]) -> Invocation:
    """A call that no backend has scheduled yet. The results in `private` do not become parameters."""
    numbered: dict[Tensor, Tensor] = {}

    def number(buffer: Tensor) -> Tensor:
        return numbered.setdefault(buffer, Tensor(buffer.shape, buffer.dtype, serial=-1 - len(numbered)))

    def renumber(body: Expr) -> Expr:
        return expr.rewrite(body, lambda load: Load(load.dtype, number(load.tensor), load.index))

    stages = tuple(
        _merge_axes(replace(stage.map(renumber), output=number(stage.output)), len(group.rows))
        for stage in group.stages
    )
    shared = {buffer: parameter for buffer, parameter in numbered.items() if buffer not in private}
    symbols = dims.symbols(dim for stage in stages for dim in (*stage.all_dims(), stage.output.size))
    origins = dict.fromkeys(name for stage in group.stages for name in stage.origins)
    site = next((stage.site for stage in stages if stage.site), "")
    return Invocation(
        Fused(stages, tuple(shared.values()), tuple(symbols)), tuple(shared), tuple(origins), site
    )


def _merge_axes(stage: Stage, fixed: int) -> Stage:
    """Merges neighbouring loops that walk memory as one, leaving the first `fixed` axes as they are."""
    if isinstance(stage.core, Contraction | AttentionCore | ForestWalk) or stage.unrolled:
        return stage
    if not stage.shape:
        stage = replace(stage, shape=(1,))
    for position in range(len(stage.shape) - 1, fixed, -1):
        if merged := _merged(stage, stage.shape, position, "i"):
            stage = replace(merged[0], shape=merged[1])
    if isinstance(stage.core, InOrder):
        return stage
    for position in range(len(stage.extents) - 1, 0, -1):
        if merged := _merged(stage, stage.extents, position, "r"):
            assert isinstance(merged[0].core, Reduction)
            stage = replace(merged[0], core=replace(merged[0].core, extents=merged[1]))
    return stage


def _merged(stage: Stage, extents: Shape, position: int, prefix: str) -> tuple[Stage, Shape] | None:
    axes = axes_of(extents, prefix)
    outer, inner = axes[position - 1 : position + 1]
    if 1 not in (outer.extent, inner.extent):
        for dim in stage.all_dims():
            stride = dims.stride_of(dim, inner)
            if stride is None or dims.stride_of(dim, outer) != stride * inner.extent:
                return None
    shape = (*extents[: position - 1], outer.extent * inner.extent, *extents[position + 1 :])
    index = list(index_of(axes_of(shape, prefix)))
    index.insert(position if inner.extent == 1 else position - 1, 0)
    values: dict[Atom, Dim] = dict(zip(axes, index, strict=True))
    return stage.substitute(values), shape
