"""Pushes a slice back through the ops that feed it, so that they compute only the rows that are read.

A classifier reads the first token of its last layer, and many language models only the last.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Axis, Dim, Shape
from kiln.compiler.ir.expr import Expr, Load, Tensor, When
from kiln.compiler.ir.program import BlockMatMul, Compute, Loop, MatMul, Op, Program, axes_of, index_of


@dataclass(frozen=True)
class _Slice:
    start: Dim
    step: Dim
    count: Dim


Slices = Mapping[int, _Slice]  # by axis


def without_unread_rows(program: Program, tuning: Tuning) -> Program:
    """Unchanged unless a product gets fewer rows. Other ops are mostly inlined, which skips as much."""
    if "unread_rows" in tuning.disabled_passes or any(isinstance(op, Loop) for op in program.ops):
        return program
    pending, outputs, origins = list(program.ops), set(program.outputs.values()), dict(program.origins)
    done: dict[Tensor, Op] = {}
    readers: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
    has_gained = False
    while pending:
        op = pending.pop()
        reading = [done[each] for each in readers.pop(op.output, ())]
        slices = {} if op.output in outputs else _slices_read(op, reading, tuning)
        if slices:
            whole, (*views, op) = op.output, _sliced(op, slices)
            pending += views
            has_gained |= bool(views)
            done |= {each.output: _reading_slice(each, whole, op.output, slices) for each in reading}
            if whole in origins:
                origins[op.output] = origins[whole]
        done[op.output] = op
        for tensor in dict.fromkeys(op.inputs):
            readers[tensor].append(op.output)
    return replace(program, ops=tuple(reversed(done.values())), origins=origins) if has_gained else program


def _slices_read(op: Op, readers: Sequence[Op], tuning: Tuning) -> Slices:
    """For the axes along which all readers take the same slice, of half at most."""
    bodies = [reader.body for reader in readers if isinstance(reader, Compute)]
    if not bodies or len(bodies) < len(readers):
        return {}
    loads = [load for load in expr.loads(*bodies) if load.tensor is op.output]
    slices = {}
    for axis in _sliceable_axes(op):
        taken, *others = {_slice_of(load.index[axis]) for load in loads}
        size = op.output.shape[axis]
        if taken and not others and taken.count != size and _is_few(taken.count, size, tuning):
            slices[axis] = taken
    # Under a condition, an index may be out of bounds.
    return {} if slices and any(isinstance(node, When) for node in expr.walk(*bodies)) else slices


def _is_few(count: Dim, size: Dim, tuning: Tuning) -> bool:
    """A decoder's usual call may have one token, but its prompts have many."""
    return dims.at_most(count, 1) or 2 * tuning.expect(count) <= tuning.expect(size)


def _sliceable_axes(op: Op) -> Sequence[int]:
    leading = op.output.shape[:-1]
    if isinstance(op, Compute):
        return range(op.output.rank)
    if isinstance(op, BlockMatMul):
        return range(len(leading)) if all(x.shape[:-1] == leading for x in op.left) else ()
    if isinstance(op, MatMul) and op.left.shape[:-1] == leading and all(x.size == 1 for x in op.zeros[:1]):
        return range(len(leading)) if op.right.rank == 2 else [len(leading) - 1]
    return ()


def _loop_variables(position: Dim) -> list[Axis]:
    return [atom for atom in dims.variables(position) if isinstance(atom, Axis)]


def _slice_of(position: Dim) -> _Slice | None:
    if expr.loads(expr.index_value(position)):
        return None
    match _loop_variables(position):
        case []:
            return _Slice(position, 0, 1)
        case [loop] if (step := dims.stride_of(position, loop)) is not None:
            return _Slice(dims.substitute(position, {loop: 0}), step, loop.extent)
    return None


def _cut(x: Tensor, slices: Slices) -> tuple[Tensor, Shape]:
    """The slice's tensor, and where each of its elements lies in `x`."""
    shape = tuple(slices[axis].count if axis in slices else size for axis, size in enumerate(x.shape))
    index = list(index_of(axes_of(shape)))
    for axis, each in slices.items():
        index[axis] = each.start + each.step * index[axis]
    return Tensor(shape, x.dtype), tuple(index)


def _sliced(op: Op, slices: Slices) -> list[Op]:
    """The op comes last, after the slices of its operands."""
    output, index = _cut(op.output, slices)
    if isinstance(op, Compute):
        return [replace(op, output=output, body=op.at(index))]

    def view(x: Tensor) -> Compute:
        part, at = _cut(x, slices)
        return Compute(part, x[at])

    if isinstance(op, MatMul):
        left = view(op.left)
        return [left, replace(op, output=output, left=left.output)]
    assert isinstance(op, BlockMatMul)
    views = list(map(view, op.left))
    return [*views, replace(op, output=output, left=tuple(each.output for each in views))]


def _reading_slice(reader: Op, whole: Tensor, part: Tensor, slices: Slices) -> Op:
    def read(load: Load) -> Expr:
        if load.tensor is not whole:
            return load
        index = list(load.index)
        for axis in slices:
            index[axis] = sum(loop.dim for loop in _loop_variables(index[axis]))
        return part[index]

    assert isinstance(reader, Compute)
    return replace(reader, body=expr.rewrite(reader.body, read))
