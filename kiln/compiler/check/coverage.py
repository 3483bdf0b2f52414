"""Find the nodes that no case exercises, such as a head behind NonMaxSuppression that never gets a box."""

from kiln.compiler.check.reference import Reference
from kiln.compiler.frontend.graph.model import Body, Graph, Node
from kiln.compiler.frontend.partition.dataflow import reads, writes
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Symbol
from kiln.compiler.support.disposable import Failure, attempt


def never_entered(graph: Graph, reference: Reference) -> list[Node]:
    """Those in a body that only hard or empty cases enter, or none."""
    telling = (each for each in reference.answers if not each.case.is_hard and each.case.label != "empty")
    entered = {name for answer in telling for name in answer.entries}
    return [node for node in graph.nodes if node.scope and node.scope.name not in entered]


def never_exercised(graph: Graph, reference: Reference) -> list[Node]:
    """Those with a tensor whose size depends on data, and is 0 in every case."""
    empty = set().union(*(_always_zero(graph, body, reference) for body in (None, *graph.bodies)))
    return [
        node
        for node in (graph.nodes if empty else ())
        if any(
            not empty.isdisjoint(dims.symbols(value.shape or ())) for value in (*reads(node), *writes(node))
        )
    ]


def _always_zero(graph: Graph, body: Body | None, reference: Reference) -> set[Symbol]:
    makers = {symbol: source.value.producer for symbol, source in graph.symbols.items()}
    symbols = [symbol for symbol, node in makers.items() if node is not None and node.scope is body]
    reference = reference.within(body.name if body else "")
    symbols = [symbol for symbol in symbols if not reference.sizes.get(symbol)]

    def never_above_zero() -> list[int]:
        sources = dict(enumerate(graph.symbols[symbol] for symbol in symbols))
        names = list(dict.fromkeys(source.value.name for source in sources.values()))
        runner = reference.variant_runner(reference.directory, reference.slicer().cut(names, {}))
        for answer in reference.answers:
            if sources and not answer.case.is_hard:
                found = runner.run(answer.case.feeds)
                sources = {
                    n: each for n, each in sources.items() if not found[each.value.name].shape[each.axis]
                }
        return list(sources)

    if not symbols or not reference.answers:
        return set()
    # If the original does not give these tensors, the check of the partitions that read them says so.
    numbers = attempt(never_above_zero, reference.timeout)
    return set() if isinstance(numbers, Failure) else {symbols[number] for number in numbers}
