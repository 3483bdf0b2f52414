"""Ops that move, pick or make elements."""

import numpy as np
from onnx.numpy_helper import from_array

from kiln.compiler.ir.expr import DTYPES
from tests.fuzz.cases import element_type
from tests.fuzz.generators.registry import generates

_END = np.iinfo(np.int64).max


def _with(shape, axis, size):
    shape = list(shape)
    shape[axis] = size
    return shape


def _size_of(g, x, axis):
    """As an exporter spells it, in a tensor of one element."""
    return g.add("Gather", g.add("Shape", x), g.constant([axis % x.rank]))


@generates("Transpose")
def transpose(g):
    x = g.first(1, 5)
    return g.node(x, perm=g.pick(None, *[g.random.sample(range(x.rank), x.rank)] * 3))


@generates("Reshape")
def reshape(g):
    x = g.first(1)
    if g.maybe():
        sizes = [_size_of(g, x, g.axis(x)), g.constant([-1])]
        return g.node(x, g.add("Concat", *g.random.sample(sizes, 2), axis=0))
    tail = g.pick([-1], [-1, 1], [1, -1], [2, -1], [-1, 2], [-1, 3], [-1, 2, 2])
    return g.node(x, shape=[0] * g.between(0, x.rank - 1) + tail)


@generates("Flatten")
def flatten(g):
    x = g.first(1)
    return g.node(x, axis=g.pick(g.axis(x), x.rank))


@generates("Squeeze")
def squeeze(g):
    x = g.first(1, shape=g.random.sample([1, g.size(), g.size()], 3))
    return g.node(x, axes=[axis for axis, size in enumerate(x.shape) if size == 1 and g.maybe(0.8)] or None)


@generates("Unsqueeze")
def unsqueeze(g):
    x = g.first()
    return g.node(x, axes=[g.between(-x.rank - 1 if g.opset >= 11 else 0, x.rank)])


@generates("Expand")
def expand(g):
    x = g.first(0, 3)
    shape = [g.size()] * g.between(0, 1) + [g.size() if size == 1 else g.pick(1, size) for size in x.shape]
    return g.node(x, g.add("Shape", g.operand(shape or [2], "float32")))


@generates("Tile")
def tile(g):
    x = g.first(1)
    return g.node(x, repeats=g.between(1, 3, x.rank))


@generates("Concat")
def concat(g):
    x = g.first(1)
    axis = g.axis(x)
    others = (_with(x.shape, axis, g.pick(g.size(), x.shape[axis])) for _ in range(g.between(0, 2)))
    parts = [x, *(g.operand(shape, x.dtype) for shape in others)]
    return g.node(*g.random.sample(parts, len(parts)), axis=axis)


@generates("Split")
def split(g):
    x = g.first(1)
    axis, count = g.axis(x), g.between(2, 3)
    if isinstance(size := x.shape[axis], int) and g.maybe():
        cut = g.between(0, size)
        return g.node(x, axis=axis, split=[cut, size - cut], outputs=2)
    return g.node(x, axis=axis, num_outputs=count, outputs=count)


@generates("Slice")
def slicing(g):
    x = g.first(1)
    axes = g.axes(x.rank)[:2]
    steps = [g.pick(1, 1, 2, 3, -1, -2) if g.opset >= 10 else 1 for _ in axes]
    starts = [g.pick(0, 0, 1, 2, -2, -_END) if step > 0 else g.pick(-1, -2, 3, _END) for step in steps]
    ends = [g.pick(_END, _END, -1, 3, 5) if step > 0 else g.pick(-_END, 0, -4) for step in steps]
    return g.node(x, starts=starts, ends=ends, axes=axes, steps=steps)


@generates("Pad")
def pad(g):
    x = g.first(1)
    axes = g.optional(g.axes(x.rank)) if g.opset >= 18 else None
    pads = [g.pick(0, 0, 0, 1, 1, 2, 3, -1) for _ in range(2 * len(axes or x.shape))]
    fill = g.optional(g.operand((), x.dtype))
    return g.node(x, pads=pads, axes=axes, value=g.optional(1.5), constant_value=fill)


@generates("CenterCropPad")
def center_crop_pad(g):
    x = g.first(1)
    axes = g.axes(x.rank)
    return g.node(x, shape=g.between(1, 8, len(axes)), axes=axes)


@generates("DepthToSpace")
def depth_to_space(g):
    return g.node(g.first(4, 4, shape=[g.size(), g.pick(4, 8), g.size(), g.size()]), blocksize=2)


@generates("SpaceToDepth")
def space_to_depth(g):
    height, width = (g.size(among=(2, 4, 6, 18)) for _ in range(2))
    return g.node(g.first(4, 4, shape=[g.size(), g.size(), height, width]), blocksize=2)


@generates("Trilu")
def triangle(g):
    return g.node(g.first(2), g.optional(g.operand((), "int64", fill=lambda rng, *_: rng.integers(-4, 5))))


@generates("Gather")
def gather(g):
    x = g.first(1, 3)
    axis, shape = g.axis(x), [g.size() for _ in range(g.between(0, 2))]
    return g.node(x, g.indices(shape, x.shape[axis], g.pick("int32", "int64"), wraps=True), axis=axis)


@generates("GatherElements")
def gather_elements(g):
    x = g.first(1)
    axis = g.axis(x)
    shape = _with([g.pick(size, size, 1) for size in x.shape], axis, g.size())
    return g.node(x, g.indices(shape, x.shape[axis], g.pick("int32", "int64"), wraps=True), axis=axis)


@generates("GatherND")
def gather_nd(g):
    x = g.first(1)
    batch = g.between(0, min(x.rank - 1, g.opset >= 12))
    depth = g.between(1, x.rank - batch)
    limit = g.least(x.shape[batch : batch + depth])
    return g.node(x, g.indices([*x.shape[:batch], g.size(), depth], limit, wraps=True), batch_dims=batch)


@generates("Scatter ScatterElements")
def scatter_elements(g):
    x = g.first(1)
    axis = g.axis(x)
    shape = _with([g.pick(size, size, 1) for size in x.shape], axis, g.size())
    indices = g.indices(shape, x.shape[axis], g.pick("int32", "int64"), wraps=True)
    return g.node(x, indices, g.operand(shape, x.dtype), axis=axis)


@generates("ScatterND")
def scatter_nd(g):
    x, count = g.first(1), g.size()
    depth = g.between(1, x.rank)
    indices = g.indices([count, depth], g.least(x.shape[:depth]), wraps=True)
    return g.node(x, indices, g.operand([count, *x.shape[depth:]], x.dtype))


@generates("ReverseSequence")
def reverse_sequence(g):
    x, time = g.first(2), g.between(0, 1)
    lengths = g.indices([x.shape[1 - time]], x.shape[time], inclusive=True)
    return g.node(x, lengths, time_axis=time, batch_axis=1 - time)


@generates("OneHot")
def one_hot(g):
    x = g.first(1, 3)
    depth = g.constant(g.between(1, 9), g.pick("int64", x.dtype))
    return g.node(x, depth, g.operand([2], g.pick("float32", "int64", x.dtype)), axis=g.axis(x))


@generates("EyeLike")
def eye_like(g):
    return g.node(g.first(2, 2), k=g.between(-2, 2), dtype=g.optional(element_type(g.dtype())))


@generates("ConstantOfShape")
def constant_of_shape(g):
    value = from_array(np.array([g.pick(0, 1, 2.5)]).astype(g.dtype()))
    return g.node(g.add("Shape", g.first(1)), value=g.optional(value))


@generates("Range")
def arithmetic_range(g):
    x = g.first(1, dtypes=DTYPES)
    size = g.add("Gather", g.add("Shape", x), g.constant(g.between(0, x.rank - 1)))
    dtype = g.pick("int64", "int64", "int32", "float32")
    size, edge = g.add("Cast", size, to=element_type(dtype)), g.constant(g.between(-2, 2), dtype)
    step = g.pick(1, 1, 2, -1, -3)
    return g.node(*((edge, size) if step > 0 else (size, edge)), g.constant(step, dtype))


@generates("Resize Upsample")
def resize(g):
    x = g.first(2, 4)
    grows = g.rule.op_type == "Upsample"
    factors = [g.pick(1, 1.25, 1.5, 2, 3) if grows else g.pick(0.5, 0.6, 1, 1.25, 2, 2, 3) for _ in range(2)]
    scales = [1.0] * (x.rank - 2) + list(map(float, factors))
    if g.opset < 11:
        return g.node(x, scales=scales if g.opset < 9 else np.float32(scales))
    roi = np.float32(
        [0] * (x.rank - 1) + [g.pick(0, 0.25, -0.5)] + [1] * (x.rank - 1) + [g.pick(1, 0.75, 1.5)]
    )
    if g.maybe():
        return g.node(x, roi=roi, scales=np.float32(scales))
    if g.opset >= 18:
        return g.node(x, roi=roi.reshape(2, -1)[:, -2:].ravel(), sizes=g.between(1, 12, 2), axes=[-2, -1])
    kept = [_size_of(g, x, axis) for axis in range(x.rank - 2)]
    sizes = g.add("Concat", *kept, g.constant(g.between(1, 12, 2)), axis=0)
    return g.node(x, roi=roi, scales=np.float32([]) if g.opset < 13 else None, sizes=sizes)


@generates("GridSample")
def grid_sample(g):
    x = g.first(4, 5 if g.opset >= 20 else 4)
    points = [g.size(among=(1, 2, 3, 9)) for _ in x.shape[2:]]
    return g.node(x, g.uniform([x.shape[0], *points, x.rank - 2], -2, 2, x.dtype))


@generates("AffineGrid")
def affine_grid(g):
    batch, rank = g.size(fixed=True), g.between(2, 3)
    return g.node(g.first(3, 3, shape=[batch, rank, rank + 1]), size=[batch, 1, *g.between(1, 5, rank)])


@generates("RoiAlign")
def roi_align(g):
    x, boxes = g.first(4, 4), g.size()
    height, width, ratio = *g.between(1, 3, 2), g.between(0, 3)
    corners, images = g.uniform([boxes, 4], -2, 10, x.dtype), g.indices([boxes], x.shape[0])
    return g.node(x, corners, images, output_height=height, output_width=width, sampling_ratio=ratio)
