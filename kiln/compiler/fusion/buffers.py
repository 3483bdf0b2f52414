"""Where tensors live: each stored one gets a flat buffer and an order for its axes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims, expr
from kiln.compiler.ir.dims import Dim, Shape
from kiln.compiler.ir.expr import Expr, Load, Tensor, array_identity
from kiln.compiler.ir.program import Compute, axes_of, index_of
from kiln.compiler.ir.stages import Stage

Array: TypeAlias = np.ndarray[Any, Any]
Order: TypeAlias = tuple[int, ...]  # axes, from the outermost in memory to the innermost


def flat_buffer(size: Dim, dtype: str = "float32") -> Tensor:
    return Tensor((size,), dtype)


def fill_stage(shape: Shape, value_at: Callable[[Shape], Expr], unrolled: int = 0) -> Stage:
    """A stage that fills a new row-major buffer."""
    index = index_of(axes_of(shape))
    value = value_at(index)
    output = flat_buffer(dims.product(shape), value.dtype)
    return Stage(output, shape, dims.ravel(index, shape), value, unrolled=unrolled)


class Buffers:
    def __init__(self, tuning: Tuning) -> None:
        self.tuning = tuning
        # Packing waits until the artifact is written, so that only one packed weight is in memory at a time.
        self.constants: dict[Tensor, Callable[[], Array]] = {}
        self.identities: dict[Tensor, Hashable] = {}  # equal for equal constants, in any program
        self.inlined: dict[Tensor, Compute] = {}
        self._placed: dict[Tensor, tuple[Tensor, Order]] = {}
        self._flat: set[Tensor] = set()
        self._shared: dict[Hashable, Tensor] = {}
        self._expanded: dict[Load, Expr] = {}
        self.sources: dict[Tensor, Array] = {}  # of the constants that are stored as they are
        self._readers: dict[Hashable, Callable[[Dim], Expr]] = {}

    def place(self, tensor: Tensor, order: Order | None = None) -> Tensor:
        """Give `tensor` a buffer, row-major unless an order is given."""
        data = tensor.data
        if data is None:
            buffer = flat_buffer(tensor.size, tensor.dtype)
        else:
            buffer = self.constant(data, "unpacked", data.size, lambda: data, tensor.dtype)
            self.sources[buffer] = data
        self._flat.add(buffer)
        self._placed[tensor] = buffer, order or tuple(range(tensor.rank))
        return buffer

    def constant(
        self, source: Array, form: Hashable, size: int, pack: Callable[[], Array], dtype: str = "float32"
    ) -> Tensor:
        """The buffer that holds `source` packed in this `form`; a shared weight is stored once."""
        return self.shared_constant((array_identity(source), form), size, pack, dtype)

    def shared_constant(self, key: Hashable, size: int, pack: Callable[[], Array], dtype: str) -> Tensor:
        if key not in self._shared:
            self._shared[key] = flat_buffer(size, dtype)
            self.constants[self._shared[key]] = pack
            self.identities[self._shared[key]] = key
        return self._shared[key]

    def offer(self, source: Array, reader: Callable[[Dim], Expr]) -> None:
        """Notes that `reader` finds the element at each row-major offset of `source` in a packed constant."""
        if source.flags.c_contiguous:
            self._readers[array_identity(source.reshape(-1))] = reader

    def offered(self, buffer: Tensor) -> Callable[[Dim], Expr] | None:
        source = self.sources.get(buffer)
        if source is None or not source.flags.c_contiguous:
            return None
        return self._readers.get(array_identity(source.reshape(-1)))

    def locate(self, tensor: Tensor, index: Sequence[Dim]) -> tuple[Tensor, Dim]:
        if tensor not in self._placed and tensor.data is not None:
            self.place(tensor)
        buffer, order = self._placed[tensor]
        return buffer, dims.ravel([index[axis] for axis in order], [tensor.shape[axis] for axis in order])

    def flatten(self, body: Expr) -> Expr:
        """`body` with inlined tensors spelled out, and every load made from a flat buffer."""
        return expr.rewrite(body, self._load)

    def _load(self, load: Load) -> Expr:
        if load.tensor in self._flat:  # part of an index that was flattened before it was passed down
            return load
        if load.tensor not in self.inlined:
            buffer, offset = self.locate(load.tensor, load.index)
            return Load(load.dtype, buffer, (offset,))
        if load not in self._expanded:
            self._expanded[load] = self.flatten(self.inlined[load.tensor].at(load.index))
        return self._expanded[load]
