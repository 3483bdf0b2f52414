"""Ops that only rearrange elements, to positions that follow from the sizes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from kiln.compiler.frontend.graph.geometry import slice_range
from kiln.compiler.frontend.lower import quantized
from kiln.compiler.frontend.lower.operation import Operation, axes_in, axis_in
from kiln.compiler.frontend.lower.registry import ANY_VALUE, rule
from kiln.compiler.frontend.lower.scalars import piecewise
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Tensor, const
from kiln.compiler.ir.program_builder import ProgramBuilder, Unsupported, replaced

_BLOCK_MODES = {"mode": ("DCR", "CRD")}


@rule("Identity", widens=False)
def identity(b: ProgramBuilder, op: Operation) -> Tensor:
    return op.tensor(0)


@rule("Dropout", since=7, attributes={"ratio": ANY_VALUE, "seed": ANY_VALUE}, widens=False)
def dropout(b: ProgramBuilder, op: Operation) -> list[Tensor]:
    if op.has(2) and op.array(2).any():
        raise Unsupported("Dropout is random in training mode")
    if not op.wants(1):
        return [op.tensor(0)]
    # Before opset 12, ORT leaves the mask all false.
    kept = const(op.node.opset >= 12, op.output_type(1)[1])
    return [op.tensor(0), b.compute(op.shape, lambda _: kept)]


@rule("Reshape", since=5, widens=False)
def reshape(b: ProgramBuilder, op: Operation, *, allowzero: int = 0) -> Tensor:
    x = op.tensor(0)
    for asked, size, old in zip(op.sizes(1), op.shape, x.shape, strict=False):
        # A computed size that turns out to be 0 means "as in the input", like one that is written so.
        if not allowzero and not isinstance(asked, int):
            b.require_if_empty(asked, size - old, "a size of 0 in the shape copies the input's size")
    return b.reshape(x, op.shape)


@rule("Flatten", attributes={"axis": ANY_VALUE}, widens=False)
def flatten(b: ProgramBuilder, op: Operation) -> Tensor:
    return b.reshape(op.tensor(0), op.shape)


@rule("Unsqueeze", widens=False)
def unsqueeze(b: ProgramBuilder, op: Operation, *, axes: Sequence[int] = ()) -> Tensor:
    x, rank = op.tensor(0), len(op.shape)
    added, sizes = axes_in(op.integers(1) if op.has(1) else axes, rank), iter(x.shape)
    return b.reshape(x, [1 if axis in added else next(sizes) for axis in range(rank)])


@rule("Squeeze", widens=False)
def squeeze(b: ProgramBuilder, op: Operation, *, axes: Sequence[int] = ()) -> Tensor:
    x = op.tensor(0)
    axes = op.integers(1) if op.has(1) else axes
    for axis in axes_in(axes, x.rank):
        b.require(x.shape[axis] - 1, "a squeezed axis must have size 1")
    if not axes:
        for size in op.shape:
            b.require(dims.minimum(size, 1) * 2 - dims.minimum(size, 2), "a size of 1 would change the rank")
    return b.reshape(x, op.shape)


@rule("Transpose", widens=False)
def transpose(b: ProgramBuilder, op: Operation, *, perm: Sequence[int] = ()) -> Tensor:
    x = op.tensor(0)
    return quantized.transpose(b, x, axes_in(perm, x.rank) or range(x.rank)[::-1])


@rule("Expand", widens=False)
def expand(b: ProgramBuilder, op: Operation) -> Tensor:
    b.require_broadcast(op.sizes(1), op.shape)
    return b.broadcast(op.tensor(0), op.shape)


@rule("Tile", since=6, widens=False)
def tile(b: ProgramBuilder, op: Operation) -> Tensor:
    x, repeats = op.tensor(0), op.sizes(1)
    shape = [size * count for size, count in zip(x.shape, repeats, strict=True)]
    if 0 in shape:
        return b.zeros(shape, x.dtype)
    return b.compute(shape, lambda i: x[[position % size for position, size in zip(i, x.shape, strict=True)]])


@rule("Concat", since=4, widens=False)
def concat(b: ProgramBuilder, op: Operation, *, axis: int) -> Tensor:
    return concatenate(b, op, op.tensors(), axis)


def concatenate(b: ProgramBuilder, op: Operation, tensors: Sequence[Tensor], axis: int) -> Tensor:
    axis = axis_in(axis, len(op.shape))
    parts = [x for x in tensors if x.shape[axis] != 0]
    for x in parts:
        for size, wanted in zip(x.shape, replaced(op.shape, axis, x.shape[axis]), strict=True):
            # ORT lets a part that adds nothing have any shape.
            b.require((size - wanted) * dims.minimum(x.shape[axis], 1), "the other axes must be equal")
    *starts, total = accumulate((x.shape[axis] for x in parts), initial=0)
    shape = replaced(op.shape, axis, total)
    if len(parts) < 2:
        return parts[0] if parts else b.zeros(shape, op.dtype)
    return b.compute(
        shape,
        lambda i: piecewise(i[axis], starts, lambda n: parts[n][replaced(i, axis, i[axis] - starts[n])]),
    )


@rule("Split", since=2, attributes={"split": ANY_VALUE, "num_outputs": ANY_VALUE}, widens=False)
def split(b: ProgramBuilder, op: Operation, *, axis: int = 0) -> list[Tensor]:
    x = op.tensor(0)
    axis = axis_in(axis, x.rank)
    declared = [op.output_type(position)[0][axis] for position in range(len(op.node.outputs))]
    lengths = (op.sizes(1) if op.has(1) else ()) or declared
    *starts, total = accumulate(lengths, initial=0)
    b.require(total - x.shape[axis], "the parts must add up to the axis")

    def part(start: Dim, length: Dim) -> Tensor:
        return b.compute(replaced(x.shape, axis, length), lambda i: x[replaced(i, axis, start + i[axis])])

    return list(map(part, starts, lengths))


@rule("Slice", until=9, widens=False)
def slice_by_attributes(
    b: ProgramBuilder, op: Operation, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] = ()
) -> Tensor:
    return _slice(b, op.tensor(0), starts, ends, axes, ())


@rule("Slice", since=10, widens=False)
def slice_by_inputs(b: ProgramBuilder, op: Operation) -> Tensor:
    axes, steps = (op.integers(position) if op.has(position) else () for position in (3, 4))
    return _slice(b, op.tensor(0), op.sizes(1), op.sizes(2), axes, steps)


def _slice(
    b: ProgramBuilder,
    x: Tensor,
    starts: Sequence[Dim],
    ends: Sequence[Dim],
    axes: Sequence[int],
    steps: Sequence[int],
) -> Tensor:
    shape = list(x.shape)
    walks: dict[int, tuple[Dim, int]] = {}
    for n, axis in enumerate(axes_in(axes or range(len(starts)), x.rank)):
        step = steps[n] if steps else 1
        first, shape[axis] = slice_range(x.shape[axis], starts[n], ends[n], step)
        walks[axis] = first, step

    def element(i: Shape) -> Expr:
        index = list(i)
        for axis, (first, step) in walks.items():
            index[axis] = first + i[axis] * step
        return x[index]

    return b.compute(shape, element)


@rule("DepthToSpace", attributes=_BLOCK_MODES, widens=False)
def depth_to_space(b: ProgramBuilder, op: Operation, *, blocksize: int, mode: str = "DCR") -> Tensor:
    x = op.tensor(0)
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    parts: Shape
    if mode == "DCR":
        parts, order = (blocksize, blocksize, depth), (0, 3, 4, 1, 5, 2)
    else:
        parts, order = (depth, blocksize, blocksize), (0, 1, 4, 2, 5, 3)
    return b.reshape(b.transpose(b.reshape(x, (batch, *parts, height, width)), order), op.shape)


@rule("SpaceToDepth", attributes=_BLOCK_MODES, widens=False)
def space_to_depth(b: ProgramBuilder, op: Operation, *, blocksize: int, mode: str = "DCR") -> Tensor:
    x = op.tensor(0)
    batch, channels, height, width = x.shape
    for size in (height, width):
        b.require(size % blocksize, "the image must divide into blocks")
    blocks = b.reshape(x, (batch, channels, height // blocksize, blocksize, width // blocksize, blocksize))
    return b.reshape(
        b.transpose(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)), op.shape
    )
