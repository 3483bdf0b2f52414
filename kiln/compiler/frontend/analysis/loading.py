"""Load a model with its samples, and settle its types and its usual sizes.

Where inference gives a tensor no type or rank, they come from runs of the original. Each of its sizes then
starts a fresh dimension, and a partition that reads it checks its rank at every call.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

from kiln.compiler.frontend.analysis.sizes import with_usual_sizes
from kiln.compiler.frontend.graph.model import Graph, Observed, PaddingMask
from kiln.compiler.frontend.infer.inference import may_be_observed
from kiln.compiler.frontend.load import load_graph
from kiln.compiler.frontend.load.samples import Sample, read_samples
from kiln.spec.options import Options
from kiln.spec.request import CompileRequest

Observer: TypeAlias = Callable[[Graph, Options, Sequence[Sample], Sequence[str]], Observed]

_MOST_ROUNDS = 4  # Each may uncover other ops that inference knows nothing of.


def load_model(
    model: Path, request: CompileRequest, sample_files: Sequence[Path], observe: Observer
) -> tuple[Graph, list[Sample]]:
    """`observe` runs the original for the named tensors, and only if they would strand their readers."""
    hints, options = request.shape_hints, request.options
    graph = load_graph(model, hints, options)
    samples = read_samples(graph, sample_files)
    has_ranks = all(value.shape is not None for value in graph.inputs)  # Else any may follow the caller's.
    tried: set[str] = set()
    for _ in range(_MOST_ROUNDS if has_ranks else 0):
        names = [name for name in _stranding(graph) if name not in tried]
        found = observe(with_usual_sizes(graph, options, samples), options, samples, names) if names else {}
        if not found:
            break
        tried.update(names)
        graph = load_graph(model, hints, options, observed={**graph.observed, **found})
    return with_usual_sizes(graph, options, samples), samples


def reload_zeroed(
    graph: Graph, model: Path, request: CompileRequest, samples: Sequence[Sample], mask: PaddingMask
) -> Graph:
    zeroed = load_graph(model, request.shape_hints, request.options, observed=graph.observed, zeroed=mask)
    return with_usual_sizes(zeroed, request.options, samples)


def _stranding(graph: Graph) -> list[str]:
    """The results without a shape that nodes read, of every op type that is the first to lose one."""
    lacking = [
        (node, value)
        for node in graph.outer_nodes
        for value in filter(None, node.outputs)
        if value.shape is None and graph.readers[value]
    ]
    kinds = {(node.domain, node.op_type) for node, _ in lacking if may_be_observed(node)}
    return [value.name for node, value in lacking if (node.domain, node.op_type) in kinds]
