"""Lets a tensor be written straight into the output that is only its reshape, where others read that too.

Attention weights that a model returns are such an output. In their own shape, they fuse with their softmax.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from kiln.compiler.ir import dims
from kiln.compiler.ir.expr import Load, Tensor
from kiln.compiler.ir.program import Compute, Op, axes_of, index_of


def without_final_reshapes(ops: Sequence[Op], outputs: Sequence[Tensor]) -> list[Tensor]:
    """The tensors whose buffers the outputs are. A reshape that is replaced becomes a view."""
    readers = Counter(tensor for op in ops for tensor in set(op.inputs))
    computed = {op.output: op for op in ops if isinstance(op, Compute)}

    def source(output: Tensor) -> Tensor:
        op = computed.get(output)
        if op is None or op.reducer or not isinstance(op.body, Load) or not readers[output]:
            return output
        read, flat = op.body.tensor, dims.ravel(index_of(axes_of(output.shape)), output.shape)
        is_reshape = read.size == output.size and dims.ravel(op.body.index, read.shape) == flat
        return read if is_reshape and read in computed and readers[read] == 1 else output

    return [source(output) for output in outputs]
