"""The sizes that depend on data, such as the length of a spoken sentence, as the original gives them."""

from dataclasses import replace

from kiln.base.errors import quote
from kiln.compiler.check.case_sizes import input_symbols
from kiln.compiler.check.reference import Reference
from kiln.compiler.frontend.graph.model import Body, Graph
from kiln.compiler.ir.dims import Symbol
from kiln.compiler.support.disposable import Failure, attempt
from kiln.spec.report import ReportWarning


def measure_sizes(graph: Graph, reference: Reference) -> Reference:
    """The reference with the sizes of its usual case: those of the inputs, and those that could be
    measured."""
    if not reference.answers:
        return reference
    case = reference.answers[0].case
    sizes = {symbol: case.dimensions.get(symbol.name, graph.usual[symbol]) for symbol in input_symbols(graph)}
    for body in (None, *graph.bodies):
        sizes |= _sizes_in(graph, body, reference.within(body.name if body else ""))
    return replace(reference, sizes=sizes)


def _sizes_in(graph: Graph, body: Body | None, reference: Reference) -> dict[Symbol, int]:
    """Of the tensors that start a size in one scope, in the first case that enters it."""
    nodes, given = (body.nodes, body.inputs) if body else (graph.outer_nodes, ())
    own = {*given, *(value for node in nodes for value in node.outputs)}
    inner = {symbol: source for symbol, source in graph.symbols.items() if source.value in own}

    def measure() -> dict[Symbol, int]:
        names = list(dict.fromkeys(source.value.name for source in inner.values()))
        runner = reference.variant_runner(reference.directory, reference.slicer().cut(names, {}))
        found = runner.run(reference.answers[0].case.feeds)
        return {symbol: found[source.value.name].shape[source.axis] for symbol, source in inner.items()}

    measured = attempt(measure, reference.timeout) if inner and reference.answers else {}
    return {} if isinstance(measured, Failure) else measured


def with_measured_sizes(graph: Graph, reference: Reference) -> Graph:
    """Tune for the sizes that are timed. An empty tensor says nothing of the usual size, so its guess
    stays."""
    if not reference.answers:
        return graph
    inputs, is_usual = set(input_symbols(graph)), reference.answers[0].case.label == "usual"
    sizes = {s: size for s, size in reference.sizes.items() if size and (is_usual or s not in inputs)}
    shrunk = {s.name: size for s, size in sizes.items() if s in inputs and size != graph.usual[s]}
    message = (
        "Dimensions without a hint stay free. After trying the original, checking and timing use "
        f"{quote(reference.answers[0].case.dimensions, 400)}. "
        "Give shape hints to tune for the sizes that you use."
    )
    warnings = tuple(
        ReportWarning(code=each.code, message=message) if shrunk and each.code == "free_dimension" else each
        for each in graph.warnings
    )
    return replace(graph, usual={**graph.usual, **sizes}, warnings=warnings)
