"""Chooses the tensors that are never stored, because their readers compute them in place.

- A view (a reshape, transpose, slice, broadcast or fill) is inlined everywhere.
- Any other element-wise op is inlined when one kernel reads it, and reads each element about once.
- So is any cheap one that an embedding bag reads: its masks, scales and remapped ids, and its rows.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Atom, Shape
from kiln.compiler.ir.expr import Call, Expr, Load, Tensor
from kiln.compiler.ir.program import Attention, Compute, MatMul, Op, Scatter, axes_of, index_of
from kiln.compiler.ir.stages import operation_count

# Bounds the depth of an expression, and with it recursion and the time that LLVM takes.
MOST_OPS_IN_A_KERNEL = 40
DEPTH_OF_AN_OP = 4  # A deeper expression, such as Gelu's, counts as several ops.
# A bag waits for its rows to arrive from memory, which hides this much arithmetic. No exp is so cheap.
MOST_OPS_TO_REPEAT = 12


@dataclass(frozen=True)
class _Read:
    kernel: Tensor  # the stored tensor whose computation makes this read
    index: Shape
    count: int | None  # how often it happens; None where the reader needs the operand in memory


def choose_inlined(
    ops: Sequence[Op], outputs: Collection[Tensor], tuning: Tuning
) -> tuple[list[Op], dict[Tensor, Compute]]:
    """The live ops whose results are stored, in order, and the ones that are inlined."""
    reads: defaultdict[Tensor, dict[_Read, None]] = defaultdict(dict)
    absorbed: Counter[Tensor] = Counter()
    stored: list[Op] = []
    inlined: dict[Tensor, Compute] = {}
    bags = find_bags(ops)
    for op in reversed(ops):
        readers = list(reads.pop(op.output, ()))
        if not readers and op.output not in outputs:
            continue
        has_room = all(absorbed[read.kernel] < MOST_OPS_IN_A_KERNEL for read in readers)
        is_free = has_room and op.output not in outputs
        if isinstance(op, Compute) and is_free and _pays(op, readers, bags, tuning):
            inlined[op.output] = op
            for read in readers:
                absorbed[read.kernel] += 1 + _depth(op.body) // DEPTH_OF_AN_OP
                for load in expr.loads(op.at(read.index)):
                    reads[load.tensor][_Read(read.kernel, load.index, read.count)] = None
        else:
            stored.append(op)
            for tensor, read in _reads_of(op, tuning):
                reads[tensor][read] = None
    return stored[::-1], inlined


def _pays(op: Compute, readers: Sequence[_Read], bags: Collection[Tensor], tuning: Tuning) -> bool:
    if op.reducer is not None:
        return False
    if op.is_view or _is_view(op.body):
        return True
    counts = [read.count for read in readers if read.count is not None]
    if len(counts) < len(readers) or "fuse" in tuning.disabled_passes:
        return False
    if any(read.kernel in bags for read in readers) and operation_count(op.body) <= MOST_OPS_TO_REPEAT:
        return True
    return len(counts) == 1 and counts[0] <= tuning.expect(op.output.size)


def _depth(body: Expr) -> int:
    depth: Callable[[Expr], int] = cache(lambda node: 1 + max(map(depth, node.operands), default=0))
    return depth(body)


def _is_view(body: Expr) -> bool:
    """Widening counts as one, since the narrow tensor is the cheaper to read."""
    widens = isinstance(body, Call) and body.op == "cast" and body.args[0].dtype in expr.HALVES
    return len(list(expr.walk(body))) == 1 + widens


def _reads_of(op: Op, tuning: Tuning) -> Iterable[tuple[Tensor, _Read]]:
    if isinstance(op, Compute):
        count = tuning.expect(op.output.size * dims.product(op.extents))
        return [(load.tensor, _Read(op.output, load.index, count)) for load in expr.loads(op.body)]
    if isinstance(op, Scatter):
        count = tuning.expect(dims.product((*op.shape, *op.steps)))
        found = [(load.tensor, _Read(op.output, load.index, count)) for load in expr.loads(*op.exprs)]
        copied = _Read(op.output, index_of(axes_of(op.output.shape)), tuning.expect(op.output.size))
        return [*found, (op.base, copied)] if op.base else found
    if isinstance(op, Attention):
        count = tuning.expect(dims.product(op.score_shape))
        masks = [(load.tensor, _Read(op.output, load.index, count)) for load in expr.loads(*op.terms)]
        return [(x, _Read(op.output, index_of(axes_of(x.shape)), None)) for x in op.inputs[:3]] + masks
    # A matmul's right operand is copied into panels anyway, so it can be computed on the way.
    packed = op.right if isinstance(op, MatMul) else None
    counts = [tuning.expect(t.size) if n == 1 and t is packed else None for n, t in enumerate(op.inputs)]
    return [
        (tensor, _Read(op.output, index_of(axes_of(tensor.shape)), count))
        for tensor, count in zip(op.inputs, counts, strict=True)
    ]


def find_bags(ops: Iterable[Op]) -> set[Tensor]:
    """Embedding bags, however they are spelled: reductions along an axis on which a lookup varies."""
    gathered: dict[Tensor, list[int]] = {}  # with the axes along which they were gathered
    bags = set()
    for op in ops:
        if not isinstance(op, Compute):
            continue
        loops = [axis for axis in (*axes_of(op.output.shape), *axes_of(op.extents, "r")) if axis.extent != 1]
        # Masks and scales are broadcast. Any other operand that is not gathered, as attention's scores
        # are not, has to be stored anyway, and then the rows are no bag.
        rows = [load for load in expr.loads(op.body) if load.variables.issuperset(loops)]
        lookups = [_lookup_variables(load, gathered) for load in rows]
        varying = set().union(*lookups) if all(lookups) else set()
        if op.reducer is None:
            gathered[op.output] = [n for n, axis in enumerate(axes_of(op.output.shape)) if axis in varying]
        elif not varying.isdisjoint(axes_of(op.extents, "r")):
            bags.add(op.output)
    return bags


def _lookup_variables(load: Load, gathered: Mapping[Tensor, Sequence[int]]) -> set[Atom]:
    varying: set[Atom] = set()
    for axis, position in enumerate(load.index):
        if expr.looks_up(position) or axis in gathered.get(load.tensor, ()):
            varying |= dims.variables(position)
    return varying
