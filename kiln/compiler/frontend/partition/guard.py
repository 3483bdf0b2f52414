"""on_shape_miss "error": a program that only checks the hinted ranges of inputs that no partition reads."""

from collections.abc import Sequence

import numpy as np

from kiln.compiler.frontend.graph.model import Graph, Value
from kiln.compiler.frontend.graph.scopes import unique_name
from kiln.compiler.frontend.partition.replacement import unused_prefix
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Symbol
from kiln.compiler.ir.expr import Tensor
from kiln.compiler.ir.program import Program
from kiln.compiler.ir.program_builder import constant


def guard_program(graph: Graph, programs: Sequence[Program]) -> Program | None:
    """None where every range is checked already. ONNX Runtime checks the fixed sizes itself."""
    checked = {name for program in programs for name in program.inputs}
    unchecked = [value for value in graph.inputs if value.name not in checked and _has_range(value)]
    if graph.falls_back or not unchecked:
        return None
    taken: set[str] = set()

    def on_its_own(size: Dim, value: Value) -> Dim:
        """Axes that share a name need not be equal for the original, so each gets a symbol."""
        if not isinstance(symbol := dims.as_atom(size), Symbol):
            return size
        name = f"{symbol.name} in {value.name}" if symbol.name in taken else symbol.name
        return Symbol(unique_name(name, taken), symbol.low, symbol.high, symbol.step).dim

    inputs = {
        value.name: Tensor(tuple(on_its_own(size, value) for size in value.shape or ()), str(value.dtype))
        for value in unchecked
    }
    outputs = {f"{unused_prefix(graph)}shapes_fit": constant(np.ones(1, np.bool_))}
    return Program(inputs, outputs, (), (), {})


def _has_range(value: Value) -> bool:
    return any(s.low > 0 or s.step > 1 or s.high < dims.LARGEST_SIZE for s in dims.symbols(value.shape or ()))
