"""A kernel: fused stages with their split into tasks, free of any one model's tensors."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from kiln.compiler import dims
from kiln.compiler.cpu.grouping import Group, row_width
from kiln.compiler.cpu.machine import Machine, Tuning
from kiln.compiler.cpu.stages import Contraction, Reduction, Stage
from kiln.compiler.cpu.tasks import Split, split_work, work
from kiln.compiler.dims import Atom, Dim, Shape, Symbol
from kiln.compiler.program import expr
from kiln.compiler.program.expr import Expr, Load, Tensor
from kiln.compiler.program.ops import axes_of, index_of

CACHE_LINE = 64


@dataclass(frozen=True)
class Kernel:
    """Called as `kernel(int64 *arguments, int64 task, char *scratch)`, once for each task.

    The arguments are the addresses of `parameters`, then the values of `symbols`. The scratch memory
    starts with the flags of `emitter.Fault`. Equal kernels have equal `repr`s, which the cache is keyed by.
    """

    stages: tuple[Stage, ...]
    parameters: tuple[Tensor, ...]
    symbols: tuple[Symbol, ...]
    private: tuple[Tensor, ...]  # held in scratch, a block of rows at a time
    split: Split
    machine: Machine

    @property
    def tasks(self) -> Dim:
        return dims.product(self.split.grid)

    @property
    def work(self) -> Dim:
        return work(self.stages)

    @property
    def flops(self) -> Dim:
        sums = (stage for stage in self.stages if stage.extents)
        return sum(2 * dims.product((*stage.shape, *stage.extents)) for stage in sums)

    @property
    def family(self) -> str:
        names = {Contraction: "matmul", Reduction: "reduce", type(None): "map"}
        return "+".join(dict.fromkeys(names[type(stage.core)] for stage in self.stages))

    def traffic(self, tuning: Tuning) -> int:
        """The usual bytes of the parameters; of a table, no more than the stages can look up."""
        steps = max(tuning.expect(dims.product((*stage.shape, *stage.extents))) for stage in self.stages)
        return sum(min(tuning.expect(p.size), steps) * np.dtype(p.dtype).itemsize for p in self.parameters)

    def row_bytes(self, tensor: Tensor) -> Dim:
        width = row_width(tensor, self.split.rows)
        assert width is not None
        return width * np.dtype(tensor.dtype).itemsize

    @property
    def scratch_offsets(self) -> Shape:
        """Where each private tensor starts; then the partial sums, a tap of zeros, and the end."""
        split = self.split
        cores = [stage.core for stage in self.stages if isinstance(stage.core, Contraction)]
        sizes = [self.row_bytes(tensor) * split.block_rows for tensor in self.private]
        sizes.append(
            4 * split.block_rows * (split.block_panels or 0) * cores[0].tile.columns
            if split.depth_block
            else 0
        )
        sizes.append(sum(4 * core.extents[1] for core in cores if not isinstance(core.left, Load)))
        offsets: list[Dim] = [CACHE_LINE]
        for size in sizes:
            offsets.append(offsets[-1] + dims.ceil_div(size, CACHE_LINE) * CACHE_LINE)
        return tuple(offsets)


@dataclass(frozen=True)
class KernelCall:
    kernel: Kernel
    buffers: tuple[Tensor, ...]  # one for each parameter
    origins: tuple[str, ...]
    site: str


def kernel_call(group: Group, private: Collection[Tensor], tuning: Tuning) -> KernelCall:
    """`private` holds the results that no other kernel reads."""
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
    held = tuple(parameter for buffer, parameter in numbered.items() if buffer in private)
    symbols = dims.symbols([*(dim for stage in stages for dim in stage.all_dims()), *(t.size for t in held)])
    site = next((stage.site for stage in stages if stage.site), "")
    split = split_work(stages, group.rows, tuning.at(site))
    kernel = Kernel(stages, tuple(shared.values()), tuple(symbols), held, split, tuning.machine)
    origins = dict.fromkeys(name for stage in group.stages for name in stage.origins)
    return KernelCall(kernel, tuple(shared), tuple(origins), site)


def _merge_axes(stage: Stage, fixed: int) -> Stage:
    """Merges neighbouring loops that walk memory as one, leaving the first `fixed` axes as they are."""
    if isinstance(stage.core, Contraction) or stage.unrolled:
        return stage
    if not stage.shape:
        stage = replace(stage, shape=(1,))
    for position in range(len(stage.shape) - 1, fixed, -1):
        if merged := _merged(stage, stage.shape, position, "i"):
            stage = replace(merged[0], shape=merged[1])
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
