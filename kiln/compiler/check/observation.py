"""Where inference gives a tensor no type or rank, take them from runs of the original.

Each of its sizes then starts a fresh dimension, and a partition that reads it checks its rank at every call.
"""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from kiln.compiler.check import variants
from kiln.compiler.check.cases import Case, candidates, recipes, with_usual_sizes
from kiln.compiler.check.growth import affordable_recipes
from kiln.compiler.check.inputs import HARD_STYLES
from kiln.compiler.check.reference import RUN_SECONDS
from kiln.compiler.check.runner import Runner
from kiln.compiler.check.samples import read_samples
from kiln.compiler.frontend.graph.model import Graph, Observed
from kiln.compiler.frontend.infer.inference import may_be_observed
from kiln.compiler.frontend.load import load_graph
from kiln.compiler.frontend.partition import unchanged, write_model
from kiln.compiler.frontend.partition.dataflow import writes
from kiln.compiler.support.disposable import attempt_each
from kiln.spec.hints import ShapeHints
from kiln.spec.options import Options

_MOST_ROUNDS = 4  # Each may uncover other ops that inference knows nothing of.


def load_observed_graph(
    model: Path, hints: ShapeHints, options: Options, samples: Sequence[Path] = ()
) -> Graph:
    """As `load_graph`. The original runs only if some node would otherwise strand its readers."""
    graph = load_graph(model, hints, options)
    if any(value.shape is None for value in graph.inputs):  # Any rank may then follow the caller's.
        return graph
    tried: set[str] = set()
    for _ in range(_MOST_ROUNDS):
        names = [name for name in _stranding(graph) if name not in tried]
        if not names or not (found := _observe(graph, options, read_samples(graph, samples), names)):
            break
        tried.update(names)
        graph = load_graph(model, hints, options, observed={**graph.observed, **found})
    return graph


def _stranding(graph: Graph) -> list[str]:
    """The results without a shape that nodes read, of every op type that is the first to lose one."""
    lacking = [
        (node, value)
        for node in graph.outer_nodes
        for value in writes(node)
        if value.shape is None and graph.readers[value]
    ]
    kinds = {(node.domain, node.op_type) for node, _ in lacking if may_be_observed(node)}
    return [value.name for node, value in lacking if (node.domain, node.op_type) in kinds]


def _observe(graph: Graph, options: Options, samples: Sequence[Case], names: Sequence[str]) -> Observed:
    """The types and ranks that are the same in every case that the original accepts."""
    graph = with_usual_sizes(graph, options, samples)
    with tempfile.TemporaryDirectory(prefix="kiln-") as folder:
        write_model(graph, unchanged(graph), Path(folder))
        probe = variants.save_in(Path(folder), variants.Slicer(Path(folder)).cut(names, {}))
        wished = recipes(graph, options, samples)
        wished = {label: wished[label] for label in wished if label not in ("largest", *HARD_STYLES)}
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
