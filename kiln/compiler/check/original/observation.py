"""What only runs of the original tell: types, sizes that depend on data, and nodes that nothing exercises."""

import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kiln.base.errors import quote
from kiln.compiler.check.cases.inputs import HARD_LABELS, Case
from kiln.compiler.check.cases.recipes import candidates, recipes
from kiln.compiler.check.original import variants
from kiln.compiler.check.original.growth import affordable_recipes
from kiln.compiler.check.original.reference import Reference
from kiln.compiler.check.original.runner import RUN_SECONDS, Runner
from kiln.compiler.frontend.analysis.sizes import explaining_free_sizes
from kiln.compiler.frontend.graph.model import Body, Graph, Node, Observed
from kiln.compiler.frontend.load.samples import Sample
from kiln.compiler.frontend.partition import unchanged, write_model
from kiln.compiler.frontend.partition.dataflow import reads, writes
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Symbol
from kiln.compiler.support.disposable import Failure, attempt, attempt_each
from kiln.spec.options import Options


def measure_sizes(graph: Graph, reference: Reference) -> Reference:
    """With the sizes of its usual case: the inputs', and those that could be measured."""
    if not reference.answers:
        return reference
    sizes = graph.input_sizes(reference.answers[0].case.dimensions)
    for body in (None, *graph.bodies):
        sizes |= _sizes_in(graph, body, reference.within(body.name if body else ""))
    return replace(reference, sizes=sizes)


def _sizes_in(graph: Graph, body: Body | None, reference: Reference) -> dict[Symbol, int]:
    """Of the tensors that start a size in one scope, in the first case that enters it."""
    nodes, given = (body.nodes, body.inputs) if body else (graph.outer_nodes, ())
    own = {*given, *(value for node in nodes for value in node.outputs)}
    inner = {symbol: source for symbol, source in graph.symbols.items() if source.value in own}

    def measure() -> dict[Symbol, int]:
        runner = reference.original.runner_of(source.value.name for source in inner.values())
        found = runner.run(reference.answers[0].case.feeds)
        return {symbol: found[source.value.name].shape[source.axis] for symbol, source in inner.items()}

    measured = attempt(measure, reference.timeout) if inner and reference.answers else {}
    return {} if isinstance(measured, Failure) else measured


def with_measured_sizes(graph: Graph, reference: Reference) -> Graph:
    """Tune for the sizes that are timed. An empty tensor says nothing, so the guess of its size stays."""
    if not reference.answers:
        return graph
    inputs, case = graph.input_symbols, reference.answers[0].case
    is_usual = case.label == "usual"
    sizes = {s: size for s, size in reference.sizes.items() if size and (is_usual or s not in inputs)}
    measured = replace(graph, usual={**graph.usual, **sizes})
    if all(measured.usual[symbol] == graph.usual[symbol] for symbol in inputs):
        return measured
    return explaining_free_sizes(
        measured,
        f"After trying the original, checking and timing use {quote(case.dimensions, 400)}. "
        "Give shape hints to tune for the sizes that you use.",
    )


def never_entered(graph: Graph, reference: Reference) -> list[Node]:
    """The nodes in a body that only hard or empty cases enter, or none."""
    telling = (each for each in reference.answers if not each.case.is_hard and each.case.label != "empty")
    entered = {name for answer in telling for name in answer.entries}
    return [node for node in graph.nodes if node.scope and node.scope.name not in entered]


def never_exercised(graph: Graph, reference: Reference) -> list[Node]:
    """The nodes with an empty tensor in every case, as behind a NonMaxSuppression that finds no box."""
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
        runner = reference.original.runner_of(source.value.name for source in sources.values())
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


def observe_types(
    graph: Graph, options: Options, samples: Sequence[Sample], names: Sequence[str]
) -> Observed:
    """Those that are the same in every case that the original accepts."""
    with tempfile.TemporaryDirectory(prefix="kiln-") as folder:
        write_model(graph, unchanged(graph), Path(folder))
        probe = variants.save_in(Path(folder), variants.Slicer(Path(folder)).cut(names, {}))
        wished = recipes(graph, options, samples)
        wished = {label: wished[label] for label in wished if label not in ("largest", *HARD_LABELS)}
        checks = candidates(graph, affordable_recipes(graph, probe, wished), samples)
        runner = Runner(probe, threads=1, optimize=False)
        results = attempt_each(lambda label: _types(runner, checks[label]), list(checks), RUN_SECONDS)
    runs = [result for result in results if isinstance(result, dict)]
    agreed = (name for run in runs[:1] for name in run if all(other.get(name) == run[name] for other in runs))
    return {name: runs[0][name] for name in agreed}


def _types(runner: Runner, cases: Iterable[Case]) -> Observed | None:
    for case in cases:
        try:
            tensors = runner.run(case.feeds)
        except Exception:  # ORT's errors share no narrower base.
            continue
        arrays = {name: x for name, x in tensors.items() if isinstance(x, np.ndarray)}
        return {name: (x.dtype.name, x.ndim) for name, x in arrays.items() if x.dtype.kind in "biuf"}
    return None
