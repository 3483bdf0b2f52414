"""Turns a program's ops into stages over flat buffers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import TypeAlias

from kiln.compiler.fusion.attention.matching import with_attention
from kiln.compiler.fusion.attention.stages import attention_stages
from kiln.compiler.fusion.buffers import Buffers, Order
from kiln.compiler.fusion.contractions.block_matmul import block_matmul_stages
from kiln.compiler.fusion.contractions.matmul import as_reduction, is_worth_tiling, matmul_stages
from kiln.compiler.fusion.contractions.stacked_matmul import stacked_matmul_stages
from kiln.compiler.fusion.forests import forest_stage
from kiln.compiler.fusion.passes import layout
from kiln.compiler.fusion.passes.epilogues import fuse_epilogues
from kiln.compiler.fusion.passes.final_reshapes import without_final_reshapes
from kiln.compiler.fusion.passes.hoisting import run_conditions, unconditional_results
from kiln.compiler.fusion.passes.inlining import choose_inlined
from kiln.compiler.fusion.passes.low_rank import with_low_rank_terms
from kiln.compiler.fusion.passes.strips import in_strips
from kiln.compiler.fusion.passes.subnormals import without_subnormal_weights
from kiln.compiler.fusion.passes.unread_rows import without_unread_rows
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Axis, Dim, Shape
from kiln.compiler.ir.expr import Tensor, Total
from kiln.compiler.ir.program import (
    ITERATION,
    Attention,
    BlockMatMul,
    Compute,
    Conv,
    ForestVotes,
    Loop,
    MatMul,
    Op,
    Program,
    Scatter,
    StackedMatMul,
    axes_of,
    index_of,
)
from kiln.compiler.ir.stages import InOrder, Reduction, Stage


@dataclass(frozen=True)
class Region:
    """Stages that may be fused with one another: a loop's body, one half of a scatter, or what lies between.

    A window stands for the part of a loop's history that one stage writes in one iteration, and is addressed
    like the whole. Fusion thus sees no dependence between it and the slice that the iteration reads.
    The region before a loop's body is for what is hoisted out of it, and runs only if the loop does.
    """

    stages: Sequence[Stage]
    iterations: Dim = 1  # outside a loop, 1 or 0
    windows: Mapping[Tensor, Tensor] = field(default_factory=dict)  # to the history's buffer
    copies: tuple[Tensor, Tensor] | None = None  # an input into an output; skipped where they are one buffer

    @property
    def is_loop(self) -> bool:
        return bool(self.windows)


@dataclass(frozen=True)
class Staged:
    blocks: tuple[Region, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    buffers: Buffers

    def rewrite(self, replacement: Callable[[Stage, Buffers], Sequence[Stage]]) -> Staged:
        """With each stage replaced. What is then the same in every iteration of a loop moves before it."""
        blocks: list[Region] = []
        for block in self.blocks:
            stages = [
                replace(made, origins=stage.origins, site=stage.site)
                for stage in block.stages
                for made in replacement(stage, self.buffers)
            ]
            if block.is_loop:
                once, stages = _invariant_and_varying(stages, block.windows)
                blocks[-1] = replace(blocks[-1], stages=[*blocks[-1].stages, *once])
            blocks.append(replace(block, stages=stages))
        return replace(self, blocks=tuple(blocks))


Origins: TypeAlias = Mapping[Tensor, str]
_PlainOp: TypeAlias = Compute | MatMul | BlockMatMul | StackedMatMul | Conv | Attention | ForestVotes


@dataclass(frozen=True)
class StagingRules:
    """What a backend decides before there are stages to schedule."""

    # From ops and their origins to ops with the operands that the device multiplies.
    native_ops: Callable[[Sequence[Op], Origins, Tuning], tuple[list[Op], Origins]]
    conv_stages: Callable[[Conv, Buffers], list[Stage]]  # chooses the algorithm
    # Whether to fuse an attention, which `native_ops` then sees as one op.
    accepts_attention: Callable[[Attention, Tuning], bool]
    # Whether attention and weights in blocks take operands whose rows lie anywhere, and not a stride apart.
    gathers: bool = False


def stage_program(program: Program, tuning: Tuning, rules: StagingRules) -> Staged:
    program = without_unread_rows(program, tuning)
    ops, outputs = _with_own_outputs(program)
    stager = _Stager(replace(tuning, usual={**tuning.usual, ITERATION: 0}), program.origins, rules)
    buffers = stager.buffers
    inputs = tuple(buffers.place(tensor) for tensor in program.inputs.values())
    stager.inputs = dict(zip(program.inputs.values(), inputs, strict=True))
    blocks: list[Region] = []
    ops = stager.rewritten(ops, outputs)
    conditions = run_conditions(ops, {*unconditional_results(program.ops), *outputs})
    for condition, alike in groupby(stager.stored(ops, outputs), lambda op: conditions[op.output]):
        regions = stager.regions(alike, outputs)
        blocks += [replace(region, iterations=region.iterations * condition) for region in regions]
    results = tuple(buffers.locate(tensor, (0,) * tensor.rank)[0] for tensor in outputs)
    if "fuse" not in tuning.disabled_passes:
        blocks = [_with_epilogues(block, blocks, results) for block in blocks]
    return Staged(tuple(blocks), inputs, results, buffers)


def _with_epilogues(block: Region, blocks: Sequence[Region], results: Sequence[Tensor]) -> Region:
    others = (stage for other in blocks if other is not block for stage in other.stages)
    needed = {*results, *(load.tensor for stage in others for load in stage.loads)}
    return replace(block, stages=fuse_epilogues(block.stages, needed))


class _Stager:
    def __init__(self, tuning: Tuning, origins: Origins, rules: StagingRules) -> None:
        self.tuning, self.origins, self.rules = tuning, origins, rules
        self.buffers = Buffers(tuning)
        self.inputs: dict[Tensor, Tensor] = {}  # the program's, to their buffers
        self.views: dict[Tensor, list[Shape]] = {}

    def rewritten(self, ops: Sequence[Op], outputs: Collection[Tensor]) -> list[Op]:
        """The ops as the device runs them."""
        if self.tuning.disabled_passes.isdisjoint({"attention", "fuse"}):
            ops, self.origins = with_attention(
                ops, self.origins, outputs, lambda op: self.rules.accepts_attention(op, self.tuning)
            )
        ops = [_simplest_form(op) for op in without_subnormal_weights(ops, outputs)]
        if "fuse" not in self.tuning.disabled_passes:
            ops = with_low_rank_terms(ops)
        ops, self.origins = self.rules.native_ops(ops, self.origins, self.tuning)
        return ops

    def stored(self, ops: Sequence[Op], outputs: Collection[Tensor]) -> list[Op]:
        """The ops that need stages. The others are noted as inlined."""
        stored, inlined = choose_inlined(ops, outputs, self.tuning)
        self.views = {**layout.view_indices(inlined, ops), **self.views}
        self.buffers.inlined |= inlined
        return stored

    def regions(self, ops: Iterable[Op], outputs: Collection[Tensor]) -> list[Region]:
        regions: list[Region] = []
        stages: list[Stage] = []
        for op in ops:
            if isinstance(op, Loop):
                start, invariant, body = self.loop(op)
                regions += [Region(stages + start), invariant, body]
                stages = []
            elif isinstance(op, Scatter):
                regions += [Region(stages), *self.scatter(op)]
                stages = []
            else:
                stages += self.stages(op, row_major=op.output in outputs)
        return [*regions, Region(stages)]

    def stages(self, op: _PlainOp, *, row_major: bool, in_loop: bool = False) -> list[Stage]:
        buffers = self.buffers
        # Phases share a variant where that steers how their weights are packed, which on a GPU it does not.
        sizes = self.tuning if self.tuning.target.device.has_tensor_cores else self.tuning.packing
        buffers.tuning = self.tuning.at(_site(op, sizes))
        order = tuple(range(op.output.rank)) if row_major else None
        if isinstance(op, Compute):
            stage = _compute_stage(op, buffers, order, keeps_rows=in_loop)
            made = [stage] if in_loop else in_strips(stage, buffers.tuning)
        elif isinstance(op, MatMul | Attention):
            order = order or layout.suit_readers(op.output.shape, self.views.get(op.output, []))
            made = (
                matmul_stages(op, buffers, order)
                if isinstance(op, MatMul)
                else attention_stages(op, buffers, order, gathers=self.rules.gathers)
            )
        elif isinstance(op, BlockMatMul):
            made = block_matmul_stages(op, buffers, gathers=self.rules.gathers)
        elif isinstance(op, StackedMatMul):
            made = stacked_matmul_stages(op, buffers)
        elif isinstance(op, ForestVotes):
            made = [forest_stage(op, buffers)]
        else:
            buffers.place(op.output, layout.channels_last(op.output.rank))
            made = self.rules.conv_stages(op, buffers)
        nodes = _origins(op, buffers.inlined, self.origins)
        return [replace(stage, origins=nodes, site=buffers.tuning.site) for stage in made]

    def scatter(self, op: Scatter) -> list[Region]:
        """The copy of the base and the writes, which fill one buffer and so must not be fused."""
        regions = []
        if op.base is None:
            self.buffers.place(op.output)
        else:
            copy = self.stages(replace(_copy(op.base), output=op.output), row_major=True)
            cache = self.inputs.get(op.cache) if op.cache else None
            regions.append(Region(copy, copies=(cache, copy[-1].output) if cache else None))
        if 0 not in (*op.shape, *op.steps):
            output, offset = self.buffers.locate(op.output, op.index)
            stage = Stage(
                output, op.shape, offset, op.value, InOrder(op.steps, op.count) if op.steps else None
            )
            nodes = _origins(op, self.buffers.inlined, self.origins)
            regions.append(Region([replace(stage.map(self.buffers.flatten), origins=nodes)]))
        return regions

    def loop(self, op: Loop) -> tuple[list[Stage], Region, Region]:
        """The stages that store the initial state, those that are hoisted, and the loop's body.

        The initial state and each update become a copy into the history, which fuses with what it copies.
        """
        start, updates = _copy(op.initial), [_copy(update.source) for update in op.updates]
        if (origin := self.origins.get(op.output)) is not None:
            self.origins = {**self.origins, **{each.output: origin for each in (start, *op.body, *updates)}}
        history = self.buffers.place(op.output)
        once = [replace(stage, output=history) for stage in self.stages(start, row_major=True)]
        places = {copy.output: update.index for copy, update in zip(updates, op.updates, strict=True)}
        body, windows = [], {}
        for inner in self.stored(self.rewritten([*op.body, *updates], places), places):
            assert not isinstance(inner, Loop | Scatter)
            for stage in self.stages(inner, row_major=True, in_loop=True):
                if inner.output in places:
                    _, offset = self.buffers.locate(op.output, places[inner.output])
                    renamed = _loop_axes(inner.output.shape, range(inner.output.rank), keeps_rows=True)
                    body.append(replace(stage, offset=dims.substitute(offset, dict(renamed.items()))))
                    windows[stage.output] = history
                else:
                    body.append(stage)
        invariant, body = _invariant_and_varying(body, windows)
        return once, Region(invariant, dims.minimum(op.iterations, 1)), Region(body, op.iterations, windows)


def _invariant_and_varying(
    body: Sequence[Stage], windows: Mapping[Tensor, Tensor]
) -> tuple[list[Stage], list[Stage]]:
    """Parts a loop's stages. The packing of weights that are not constant, for one, is invariant."""
    invariant, varying, changing = [], [], set(windows.values())
    for stage in body:
        counts = stage.output in windows or ITERATION in dims.symbols(stage.all_dims())
        if counts or any(load.tensor in changing for load in stage.loads):
            varying.append(stage)
            changing.add(stage.output)
        else:
            invariant.append(stage)
    return invariant, varying


def _site(op: _PlainOp, tuning: Tuning) -> str:
    """Ops with the same site are as fast as each other, whatever model they are in."""
    if isinstance(op, Compute | ForestVotes):
        return ""
    tensors = (*op.left, op.output) if isinstance(op, StackedMatMul) else (*op.inputs, op.output)
    shapes = " ".join("x".join(str(tuning.expect(size)) for size in t.shape) for t in tensors)
    if isinstance(op, StackedMatMul):
        weights = op.precision if isinstance(op.weights, Tensor) else f"int{op.weights.bits}"
        return f"MatMul {op.left[0].dtype} {weights} {shapes} by one of {op.matrices}"
    if isinstance(op, BlockMatMul):
        return f"MatMul {op.left[0].dtype} int{op.weights.bits} {shapes}"
    steps = f" {op.strides} {op.dilations}" if isinstance(op, Conv) else ""
    kind = f"{type(op).__name__} {op.inputs[0].dtype} {op.precision}"
    return f"{kind} {shapes}{steps}" + " constant" * (op.inputs[1].data is not None)


def _with_own_outputs(program: Program) -> tuple[list[Op], dict[Tensor, None]]:
    """Adds a copy for each output that no op can write in place, in row-major order."""
    ops = list(program.ops)
    writable = {op.output for op in ops if not isinstance(op, Conv | Loop)}
    outputs: dict[Tensor, None] = {}
    for tensor in without_final_reshapes(ops, list(program.outputs.values())):
        if tensor in writable and tensor not in outputs:
            outputs[tensor] = None
        else:
            ops.append(_copy(tensor))
            outputs[ops[-1].output] = None
    return ops, outputs


def _copy(tensor: Tensor) -> Compute:
    return Compute(Tensor(tensor.shape, tensor.dtype), tensor[index_of(axes_of(tensor.shape))])


def _simplest_form(op: Op) -> Op:
    if op.output.size == 0 or (isinstance(op, Conv) and 0 in (op.image.size, op.weights.size)):
        return Compute(op.output, expr.const(0, op.output.dtype))
    return as_reduction(op) if isinstance(op, MatMul) and not is_worth_tiling(op) else op


def _loop_axes(shape: Shape, order: Iterable[int], *, keeps_rows: bool) -> dict[Axis, Dim]:
    """The axes that get a loop, outermost first, each with its loop's variable.

    Axes of size 1 get none, but a single row has to stay an axis to share a kernel with its matmul.
    """
    row_axis = len(shape) - 2 if keeps_rows else None
    kept = [axes_of(shape)[position] for position in order if shape[position] != 1 or position == row_axis]
    return dict(zip(kept, index_of(axes_of([axis.extent for axis in kept])), strict=True))


def _compute_stage(op: Compute, buffers: Buffers, order: Order | None, *, keeps_rows: bool) -> Stage:
    """Loops run in the order of the output's memory."""
    body = buffers.flatten(op.body)
    if order is None:
        order = layout.follow_operand(op.output.shape, body, buffers.tuning)
    renamed = _loop_axes(op.output.shape, order, keeps_rows=keeps_rows)
    shape, index = tuple(axis.extent for axis in renamed), tuple(renamed.values())
    body = expr.substitute(body, dict(renamed.items()))
    stage = Stage(buffers.place(op.output, order), shape, dims.ravel(index, shape), body)
    if op.reducer is None:
        return stage
    return replace(stage, value=Total(body.dtype), core=Reduction(op.reducer, op.extents, body))


def _origins(op: Op, inlined: Mapping[Tensor, Compute], origins: Mapping[Tensor, str]) -> tuple[str, ...]:
    """The nodes whose work `op` does: its own, and those that are inlined into it."""
    tensors = [op.output]
    pending = list(op.inputs)
    while pending:
        tensor = pending.pop()
        if tensor in inlined and tensor not in tensors:
            tensors.append(tensor)
            pending += inlined[tensor].inputs
    tensors.sort(key=lambda tensor: tensor.serial)
    names = [origins[tensor] for tensor in tensors if tensor in origins]
    return tuple(dict.fromkeys([*op.absorbed, *names] if isinstance(op, Attention) else names))
