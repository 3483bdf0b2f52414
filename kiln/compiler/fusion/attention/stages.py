"""Stages for attention."""

from __future__ import annotations

from kiln.compiler.fusion.buffers import Buffers, Order, fill_stage
from kiln.compiler.fusion.contractions.matmul import runs_along
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Atom, Axis, Dim
from kiln.compiler.ir.expr import Call, Load, Tensor, Total
from kiln.compiler.ir.program import Attention, axes_of, index_of
from kiln.compiler.ir.stages import AttentionCore, Stage


def attention_stages(op: Attention, buffers: Buffers, order: Order, *, gathers: bool) -> list[Stage]:
    """The last is the attention. Those before it copy the operands that cannot be read where they are.

    A kernel that `gathers` takes rows from anywhere, in the type that it multiplies. Any other needs them a
    stride apart, and widens float16 keys and values itself.
    """
    *batch, queries, width = op.output.shape
    shape = (*(size for size in batch if size != 1), queries, width)
    *outer, query_axis, column_axis = axes_of(shape)
    extents = op.key.shape[-2], op.key.shape[-1]
    key_axis, depth_axis = axes_of(extents, "r")
    batch_index = [0 if size == 1 else outer.pop(0).dim for size in batch]
    copies: list[Stage] = []

    def matrix(tensor: Tensor, rows: Axis, columns: Axis) -> Load:
        index = (*batch_index, *index_of((rows, columns)))
        element = buffers.flatten(tensor[index])
        reads_halves = op.precision == "float16" if gathers else rows is key_axis
        match element:
            case Call(op="cast", args=(Load(dtype="float16") as half,)) if reads_halves:
                element = half
        is_strided = isinstance(element, Load) and dims.stride_of(element.index[0], rows) is not None
        if isinstance(element, Load) and runs_along(element, columns) and (is_strided or gathers):
            return element
        copies.append(fill_stage(tensor.shape, lambda i: buffers.flatten(tensor[i])))
        return Load(tensor.dtype, copies[-1].output, (dims.ravel(index, tensor.shape),))

    row, key, column = index_of((query_axis, key_axis, column_axis))
    place: dict[Atom, Dim] = dict(zip(axes_of(op.score_shape), (*batch_index, row, key), strict=True))
    core = AttentionCore(
        extents,
        matrix(op.query, query_axis, depth_axis),
        matrix(op.key, key_axis, depth_axis),
        matrix(op.value, key_axis, column_axis),
        buffers.flatten(expr.substitute(op.score, place)),
        op.hidden,
        op.zeroes_nan,
        op.precision,
        None if op.sink is None else buffers.flatten(expr.substitute(op.sink, place)),
    )
    buffers.place(op.output, order)
    output, offset = buffers.locate(op.output, (*batch_index, row, column))
    return [*copies, Stage(output, shape, offset, Total("float32"), core)]
