"""The guard: a node without kernels that sees the model's inputs before anything else runs.

It checks the hinted ranges of inputs that no partition reads, logs sizes, starts the clock of
`run_timeout_ms`, and shows that the data file is the artifact's own. A partition that is the whole model does
all that itself.
"""

import hashlib
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from kiln.artifact import DEFAULT_NAME
from kiln.compiler.frontend.graph.model import Graph, Value
from kiln.compiler.frontend.graph.scopes import unique_name
from kiln.compiler.frontend.partition.partitioning import Partitioning
from kiln.compiler.frontend.partition.replacement import CustomNode, unused_prefix
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Symbol
from kiln.compiler.ir.expr import Tensor
from kiln.compiler.ir.program import Program
from kiln.spec.options import Options
from kiln.spec.shape_log import Key


@dataclass(frozen=True)
class Guard:
    inputs: Mapping[str, Tensor]  # It reads only their shapes.
    clock: Value  # its output: when the run began


def guard_for(
    graph: Graph, plan: Partitioning, programs: Sequence[Program], options: Options
) -> Guard | None:
    """None where it would have nothing to do. `programs` are those of the plan's groups.

    With nothing compiled there is none, so that the model loads without the library.
    """
    if not programs:
        return None
    always_run = [each for each, group in zip(programs, plan.groups, strict=True) if not group.body]
    if graph.falls_back:
        always_run = []
    checked = {name for program in always_run for name in program.inputs}
    # ONNX Runtime checks the fixed sizes itself.
    ranged = [
        v.name for v in graph.inputs if not graph.falls_back and v.name not in checked and _has_range(v)
    ]
    logged = _logged_axes(graph, {value.name for value in graph.inputs})
    varying = {(name, size) for name, size in logged if graph.falls_back or name not in graph.fixed}
    if len(always_run) == 1 == len(plan.steps):
        is_needed = not varying <= _logged_axes(graph, checked).keys()
    else:
        is_needed = bool(varying or options.run_timeout_ms)
    if always_run and not (is_needed or ranged):
        return None
    seen = {*ranged, *(name for name, _ in logged.values())}
    taken: set[str] = set()

    def on_its_own(size: Dim, value: Value) -> Dim:
        """Axes that share a name need not be equal for the original, so each gets a symbol."""
        if graph.falls_back:
            return Symbol(unique_name(value.name, taken), 0, dims.LARGEST_SIZE).dim
        if not isinstance(symbol := dims.as_atom(size), Symbol):
            return size
        name = f"{symbol.name} in {value.name}" if symbol.name in taken else symbol.name
        return Symbol(unique_name(name, taken), symbol.low, symbol.high, symbol.step).dim

    inputs = {
        value.name: Tensor(tuple(on_its_own(size, value) for size in value.shape or ()), str(value.dtype))
        for value in graph.inputs
        if value.name in seen
    }
    return Guard(inputs, Value(f"{unused_prefix(graph)}clock", "int64", (1,)))


def with_timeout_and_shape_log(
    graph: Graph, partitions: list[CustomNode], guard: CustomNode | None, options: Options
) -> tuple[list[CustomNode], CustomNode | None]:
    """Every node gets the time limit. The guard logs the sizes, or else a lone partition does."""
    if milliseconds := options.run_timeout_ms:
        clock = guard.outputs[0].name if guard else None
        timeout = f"{milliseconds} {1 if guard else 0}"
        partitions = [replace(_set(each, timeout=timeout), clock=clock) for each in partitions]
        guard = _set(guard, timeout=f"{milliseconds} 0") if guard else None
    if guard:
        return partitions, _logging(graph, guard, options)
    return [_logging(graph, partitions[0], options)] if len(partitions) == 1 else partitions, None


def _logging(graph: Graph, call: CustomNode, options: Options) -> CustomNode:
    interface = hashlib.sha256(repr(sorted(graph.open_axes)).encode()).hexdigest()[:8]
    ranks = {value.name: len(value.shape or ()) for value in graph.inputs}

    def line(dimension: str, name: str, axis: int) -> str:
        unranked = (name, ranks[name]) if graph.declared.get(name) is None else None
        key = Key(options.name or DEFAULT_NAME, interface, dimension, unranked)
        return f"{call.inputs.index(name)} {axis} {key}\n"

    axes = _logged_axes(graph, call.inputs)
    return _set(call, logged_axes="".join(line(dimension, *place) for (dimension, _), place in axes.items()))


def _logged_axes(graph: Graph, inputs: Container[str]) -> dict[tuple[str, Dim], tuple[str, int]]:
    """Where among these inputs each open dimension can be read, once for each size that it may have."""
    shapes = {value.name: value.shape or () for value in graph.inputs}
    found: dict[tuple[str, Dim], tuple[str, int]] = {}
    for dimension, places in graph.open_axes.items():
        for name, axis in places:
            takes_any_rank = graph.falls_back and graph.declared.get(name) is None
            if name in inputs and not takes_any_rank:
                found.setdefault((dimension, shapes[name][axis]), (name, axis))
    return found


def _set(call: CustomNode, **attributes: str) -> CustomNode:
    return replace(call, attributes={**call.attributes, **attributes})


def _has_range(value: Value) -> bool:
    return any(s.low > 0 or s.step > 1 or s.high < dims.LARGEST_SIZE for s in dims.symbols(value.shape or ()))
