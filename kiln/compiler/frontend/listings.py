"""The graph, the plan and the tensor programs as text for people, which the option `debug` adds."""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import count
from pathlib import Path

from kiln.compiler.frontend.graph.model import Graph, Node, Value
from kiln.compiler.frontend.partition import Partitioning
from kiln.compiler.frontend.partition.dataflow import reads, writes
from kiln.compiler.ir.dims import Dim, evaluate
from kiln.compiler.ir.expr import Call, Const, Expr, Index, Load, Tensor, When
from kiln.compiler.ir.program import ITERATION, Compute, Conv, Loop, Op, Program, Scatter, axes_of, index_of

DEBUG_FOLDER = "debug"


def write_listings(graph: Graph, plan: Partitioning, programs: Iterable[Program], directory: Path) -> None:
    listings = {"graph.txt": _graph(graph), "partitions.txt": _plan(plan)}
    listings |= {f"partition_{number}.txt": _program(each) for number, each in enumerate(programs)}
    for name, lines in listings.items():
        (directory / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def _graph(graph: Graph) -> Iterator[str]:
    for s in graph.symbols:
        yield f"size {s.name!r} in {s.low}..{s.high}, usually {evaluate(s.dim, graph.usual)}"
    yield from (f"input {_value(value)}" for value in graph.inputs)
    yield from map(_node, graph.nodes)
    yield from (f"output {value.name!r}" for value in graph.outputs)


def _plan(plan: Partitioning) -> Iterator[str]:
    numbers = count()
    for step in plan.all_steps:
        if isinstance(step, Node):
            yield f"{_node(step)} stays on ONNX Runtime: {plan.reasons[step].message}"
        else:
            yield f"partition_{next(numbers)} gives {', '.join(repr(each.name) for each in step.outputs)}"
            yield from (f"    {_node(node)}" for node in step.nodes)


def _node(node: Node) -> str:
    operands = ", ".join(repr(value.name) for value in reads(node))
    return f"{', '.join(map(_value, writes(node)))} = {node.op_type}({operands})  # {node.name!r}"


def _value(value: Value) -> str:
    text = f"{value.name!r}: {value.dtype or '?'}{'' if value.shape is None else _listed(value.shape)}"
    if value.constant is not None:
        return f"{text} (constant)"
    return text if value.sizes is None else f"{text} (holds {_listed(value.sizes.flat)})"


def _program(program: Program) -> Iterator[str]:
    yield from (f"input {_typed(tensor)}  # {name!r}" for name, tensor in program.inputs.items())
    operands = dict.fromkeys(tensor for op in program.ops for tensor in op.inputs)
    yield from (f"constant {_typed(tensor)}" for tensor in operands if tensor.data is not None)
    yield from (f"require {each.zero} == 0  # {each.message!r}" for each in program.requirements)
    for op in program.ops:
        yield from _op(op, f"  # {program.origins.get(op.output)!r}")
    yield from (f"output {_name(tensor)}  # {name!r}" for name, tensor in program.outputs.items())


def _op(op: Op, origin: str = "") -> Iterator[str]:
    head = _typed(op.output)
    if isinstance(op, Compute):
        over = f" {op.reducer} over {_listed(op.extents)} of" if op.reducer else ""
        yield f"{head} at {_listed(axis.dim for axis in axes_of(op.output.shape))} ={over}{origin}"
        yield from _steps(op.body)
    elif isinstance(op, Scatter):
        loops = f"for {_listed(op.shape)}, in order for {_listed(op.steps)}"
        base = _name(op.base) if op.base else "nothing"
        yield f"{head} = {base}, then {loops} at {_listed(op.index)}{origin}"
        yield from _steps(op.value)
    elif isinstance(op, Loop):
        yield f"{head} = {_name(op.initial)}, then for each {ITERATION} below {op.iterations}{origin}"
        yield from (f"    {line}" for inner in op.body for line in _op(inner))
        for update in op.updates:
            source = _name(update.source) + _listed(index_of(axes_of(update.source.shape)))
            yield f"    {_name(op.output)}{_listed(update.index)} = {source}"
    else:
        arguments = [_name(tensor) for tensor in op.inputs]
        if isinstance(op, Conv):
            arguments += [f"{key}={getattr(op, key)}" for key in ("strides", "dilations", "pads", "groups")]
        yield f"{head} = {type(op).__name__}({', '.join(arguments)}){origin}"


def _steps(body: Expr) -> list[str]:
    """A line for each call, as an expression that shares its parts could take exponential room."""
    lines: list[str] = []

    @cache
    def spelled(expr: Expr) -> str:
        match expr:
            case Const():
                return repr(expr.value)
            case Index():
                return str(expr.dim)
            case Load():
                return _name(expr.tensor) + _listed(expr.index)
            case When():
                text = f"{spelled(expr.then)} if {expr.margin} >= 0 else {spelled(expr.otherwise)}"
            case Call():
                text = f"{expr.op}({', '.join(map(spelled, expr.args))})"
            case _:
                text = repr(expr)
        lines.append(f"    v{len(lines)}: {expr.dtype} = {text}")
        return f"v{len(lines) - 1}"

    result = spelled(body)
    return [*lines, f"    {result}"]


def _name(tensor: Tensor) -> str:
    return f"t{tensor.serial}"


def _typed(tensor: Tensor) -> str:
    return f"{_name(tensor)}: {tensor.dtype}{_listed(tensor.shape)}"


def _listed(sizes: Iterable[Dim]) -> str:
    return f"[{', '.join(map(str, sizes))}]"
