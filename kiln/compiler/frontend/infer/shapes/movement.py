"""Shapes of the operators that rearrange, select or create elements."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from itertools import pairwise

from kiln.compiler.frontend.graph.geometry import slice_range
from kiln.compiler.frontend.infer.node_view import Contradiction, NodeView, Undecided, axis_in, fixed
from kiln.compiler.frontend.infer.shapes.registry import Shapes, shape_rule
from kiln.compiler.ir.dims import (
    Dim,
    Shape,
    at_most,
    ceil_div,
    exact_div,
    interval,
    maximum,
    minimum,
    product,
    substitute,
    symbols,
)


@shape_rule("Reshape")
def _reshape(op: NodeView) -> Shapes:
    target = op.dims_or_unknown(1, "shape")
    source = op.value(0).shape
    entries = [size for size in target if size is not None and size != 0 and size != -1]
    if source is not None and len(entries) == len(target) and product(entries) == product(source):
        return [target]
    for axis, size in enumerate(target):
        if size == 0 and not op.attribute("allowzero"):
            target[axis] = None if source is None else source[axis]
        elif size is not None and size != -1 and not (size in op.facts.sizes or _is_never_negative(size)):
            target[axis] = None
        elif size is not None and source is not None and axis < len(source) and not op.attribute("allowzero"):
            target[axis] = _size_or_copy(size, source, axis, has_rest=-1 in target)
    known = [size for size in target if size is not None and size != -1]
    if source is None or None in target:
        return [[None if size == -1 else size for size in target]]
    total, rest = product(source), product(known)
    if -1 not in target:
        op.same(total, rest)
    elif rest == 0:
        target[target.index(-1)] = None
    else:
        target[target.index(-1)] = total // rest
        op.same(total, total // rest * rest)
    return [target]


def _is_never_negative(size: Dim) -> bool:
    """As n * (2 * n - 1) is: 0 where n is, and plainly positive from there on."""
    factors = (symbol for symbol in symbols([size]) if substitute(size, {symbol: 0}) == 0)
    return at_most(0, size) or any(at_most(0, substitute(size, {n: n.dim + 1})) for n in factors)


def _size_or_copy(entry: Dim, source: Shape, axis: int, *, has_rest: bool) -> Dim:
    """A computed entry that comes out as 0 copies the input's size.

    One made from the input's own sizes is taken at face value, since spelling the choice out would hide which
    axes the node splits or merges. Lowering checks that assumption at each call. It cannot be made where a -1
    takes up the rest of an input that has elements.
    """
    if isinstance(entry, int):
        return entry
    is_own = bool(set(symbols([entry])) & set(symbols(source)))
    if is_own and not (has_rest and _may_be_zero_alone(entry, source)):
        return entry
    return entry + (1 - minimum(entry, 1)) * source[axis]


def _may_be_zero_alone(entry: Dim, source: Shape) -> bool:
    """Whether it may be 0 although no size of the input is."""
    if exact_div(product(source), entry) is not None:
        return False
    return not at_most(1, substitute(entry, {n: n.dim + 1 for n in symbols([entry])}))


@shape_rule("Flatten")
def _flatten(op: NodeView) -> Shapes:
    shape, axis = op.shape(), op.attribute("axis", 1)
    return [(product(shape[:axis]), product(shape[axis:]))]


@shape_rule("Squeeze")
def _squeeze(op: NodeView) -> Shapes:
    shape = op.shape()
    axes = {axis_in(axis, len(shape)) for axis in op.ints(1, "axes")}
    if not axes:
        if any(not isinstance(size, int) and interval(size)[0] <= 1 for size in shape):
            return [None]
        return [[size for size in shape if size != 1]]
    for axis in axes:
        op.same(shape[axis], 1)
    return [[size for axis, size in enumerate(shape) if axis not in axes]]


@shape_rule("Unsqueeze")
def _unsqueeze(op: NodeView) -> Shapes:
    shape, axes = list(op.shape()), op.ints(1, "axes")
    for axis in sorted([axis_in(axis, len(shape) + len(axes)) for axis in axes]):
        shape.insert(axis, 1)
    return [shape]


@shape_rule("Transpose")
def _transpose(op: NodeView) -> Shapes:
    shape, order = op.shape(), op.attribute("perm")
    if order and len(order) != len(shape):
        raise Contradiction(f"the input must have rank {len(order)}")
    return [[shape[axis] for axis in order] if order else shape[::-1]]


@shape_rule("Concat")
def _concat(op: NodeView) -> Shapes:
    return concatenated(op, [op.shape(position) for position in op.present])


def concatenated(op: NodeView, shapes: Sequence[Shape]) -> Shapes:
    if len(set(map(len, shapes))) > 1:
        return [None]
    joined = axis_in(op.attribute("axis"), len(shapes[0]))
    if any(0 in shape and shape[joined] != 0 for shape in shapes) and any(0 not in s for s in shapes):
        raise Undecided  # ORT may leave a gap for such a part.
    lengths = [shape[joined] for shape in shapes]
    axes = enumerate(zip(*shapes, strict=True))
    return [[sum(lengths) if axis == joined else _common_size(op, sizes, lengths) for axis, sizes in axes]]


def _common_size(op: NodeView, sizes: Sequence[Dim], lengths: Sequence[Dim]) -> Dim:
    """The size that a Concat's parts share on another axis. ORT overlooks the parts of length 0."""
    if len(set(sizes)) == 1:
        return sizes[0]
    parts = [(size, length) for size, length in zip(sizes, lengths, strict=True) if length != 0]
    for (a, _), (b, _) in pairwise(parts):
        with suppress(Contradiction):
            op.same(a, b)
    if certain := [size for size, length in parts if at_most(1, length)]:
        return reduce(op.same, certain)
    otherwise = sizes[0] * (1 - minimum(sum(lengths), 1))
    return reduce(maximum, (size * minimum(length, 1) for size, length in parts), otherwise)


@shape_rule("Split")
def _split(op: NodeView) -> Shapes:
    shape, count = op.shape(), len(op.node.outputs)
    axis = axis_in(op.attribute("axis", 0), len(shape))
    lengths = op.dims_or_unknown(1, "split")
    if not lengths:
        each = ceil_div(shape[axis], count) if op.attribute("num_outputs") else shape[axis] // count
        last = shape[axis] - each * (count - 1) if op.attribute("num_outputs") else each
        lengths = [*[each] * (count - 1), last]
    if None not in lengths:
        op.same(shape[axis], sum(length for length in lengths if length is not None))
    return [(*shape[:axis], length, *shape[axis + 1 :]) for length in lengths]


def slices(op: NodeView) -> Iterator[tuple[int, tuple[Dim, Dim] | None, int]]:
    """For each sliced axis: the axis, its first index and count where they are known, and the step."""
    shape = op.shape()
    starts, ends = op.dims_or_unknown(1, "starts"), op.dims_or_unknown(2, "ends")
    axes = op.ints(3, "axes") or range(len(starts))
    for axis, start, end, step in zip(axes, starts, ends, op.ints(4) or [1] * len(starts), strict=True):
        if step == 0:
            raise Contradiction("a step is 0")
        size = shape[axis_in(axis, len(shape))]
        yield axis, None if start is None or end is None else slice_range(size, start, end, step), step


@shape_rule("Slice")
def _slice(op: NodeView) -> Shapes:
    shape: list[Dim | None] = list(op.shape())
    for axis, taken, _ in slices(op):
        shape[axis] = None if taken is None else taken[1]
    return [shape]


@shape_rule("Gather")
def _gather(op: NodeView) -> Shapes:
    shape = op.shape()
    axis = axis_in(op.attribute("axis", 0), len(shape))
    return [shape[:axis] + op.shape(1) + shape[axis + 1 :]]


@shape_rule("GatherElements")
def _gather_elements(op: NodeView) -> Shapes:
    return [op.shape(1)]


@shape_rule("GatherND")
def _gather_nd(op: NodeView) -> Shapes:
    indices = op.shape(1)
    return [indices[:-1] + op.shape(0)[op.attribute("batch_dims", 0) + fixed(indices[-1]) :]]


@shape_rule("Expand")
def _expand(op: NodeView) -> Shapes:
    target = op.dims_or_unknown(1)
    shape: list[Dim | None] = list(op.broadcast(op.shape(), [1 if size is None else size for size in target]))
    for axis in range(-len(target), 0):
        size = shape[axis]
        if target[axis] is None and size is not None and not at_most(2, size):
            shape[axis] = None
    return [shape]


@shape_rule("ConstantOfShape")
def _constant_of_shape(op: NodeView) -> Shapes:
    return [op.dims_or_unknown(0)]


@shape_rule("Range")
def _range(op: NodeView) -> Shapes:
    if all(op.value(position).constant is not None for position in range(3)):
        start, limit, delta = (op.constant(position).reshape(())[()] for position in range(3))
        if start.dtype.kind == "f":
            # Where the count depends on the precision of the subtraction, it is left to the call.
            counts = {
                math.ceil(span / float(delta)) for span in (float(limit - start), limit.item() - start.item())
            }
            return [[max(counts.pop(), 0) if len(counts) == 1 else None]]
    first, stop, step = (_whole_number(op, position) for position in range(3))
    if fixed(step) < 0:
        first, stop, step = stop, first, -step
    span = stop - first
    return [[ceil_div(span if span in op.facts.sizes else maximum(span, 0), step) if step else None]]


def _whole_number(op: NodeView, position: int) -> Dim:
    """A scalar that is an integer, or a size cast to a float that holds it exactly."""
    value = op.value(position)
    if value.dtype not in ("float32", "float64"):
        (number,) = op.dims(position)
    elif value.constant is not None and value.constant.item().is_integer():
        number = int(value.constant.item())
    elif value.producer is not None and value.producer.op_type == "Cast":
        (number,) = NodeView(value.producer, op.facts).dims(0)
    else:
        raise Undecided
    return number


@shape_rule("Tile")
def _tile(op: NodeView) -> Shapes:
    pairs = zip(op.shape(), op.dims_or_unknown(1), strict=True)
    return [[None if repeats is None else size * repeats for size, repeats in pairs]]


@shape_rule("Pad")
def _pad(op: NodeView) -> Shapes:
    source, pads = op.shape(), op.dims_or_unknown(1, "pads")
    axes = op.ints(3) if op.has(3) else range(len(source))
    shape: list[Dim | None] = list(source)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        shape[axis] = None if before is None or after is None else source[axis] + before + after
    return [shape]


@shape_rule("CenterCropPad")
def _center_crop_pad(op: NodeView) -> Shapes:
    shape: list[Dim | None] = list(op.shape())
    for axis, size in zip(op.attribute("axes") or range(len(shape)), op.dims_or_unknown(1), strict=True):
        shape[axis] = size
    return [shape]


@shape_rule("AffineGrid")
def _affine_grid(op: NodeView) -> Shapes:
    batch, _, *spatial = op.dims_or_unknown(1)
    return [(batch, *spatial, len(spatial))]


@shape_rule("DepthToSpace")
def _depth_to_space(op: NodeView) -> Shapes:
    (batch, channels, height, width), block = op.shape(), op.attribute("blocksize")
    return [(batch, channels // block**2, height * block, width * block)]


@shape_rule("SpaceToDepth")
def _space_to_depth(op: NodeView) -> Shapes:
    (batch, channels, height, width), block = op.shape(), op.attribute("blocksize")
    return [(batch, channels * block**2, height // block, width // block)]


@shape_rule("OneHot")
def _one_hot(op: NodeView) -> Shapes:
    shape, depth = list(op.shape()), op.value(1).constant
    axis = axis_in(op.attribute("axis", -1), len(shape) + 1)
    shape.insert(axis, op.dims(1)[0] if depth is None else int(depth.item()))
    return [shape]


@shape_rule("NonZero")
def _non_zero(op: NodeView) -> Shapes:
    """Exporters repeat the node for each use of a mask, and all of them find as many elements."""
    mask, result = op.value(0), op.node.outputs[0]
    assert result is not None
    while mask.producer and mask.producer.op_type == "Expand":
        source = NodeView(mask.producer, op.facts).value(0)
        if source.shape is None or source.shape != mask.shape:
            break
        mask = source
    first = op.facts.selections.setdefault((mask, op.node.scope), result)
    return [first.shape or (max(len(op.shape()), 1), None)]  # ORT treats a scalar as a vector.
