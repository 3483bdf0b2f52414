"""Build the likeliest plan while the original runs, since loading that keeps only one core busy."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace

from kiln.compiler.check import Checker
from kiln.compiler.frontend import partition
from kiln.compiler.frontend.graph.model import Node
from kiln.compiler.frontend.partition import Reason
from kiln.compiler.search.building import ArtifactBuilder, Built
from kiln.compiler.search.precision import Selection
from kiln.compiler.support.disposable import Failure
from kiln.compiler.support.progress import StageClock
from kiln.spec.options import QUANTISED
from kiln.target import core_count

# Fewer bytes load at once. With more, the two processes together would raise the peak of memory.
_WEIGHTS = range(8 << 20, 1 << 30)


@dataclass(frozen=True)
class HeadStart:
    excluded: Mapping[Node, Reason]  # the verdicts that it was planned from
    built: Built | Failure


def with_head_start(
    builder: ArtifactBuilder,
    blocked: Mapping[Node, Reason],
    selection: Selection,
    make_checker: Callable[[], Checker],
    stage: StageClock,
) -> tuple[Checker, HeadStart | None]:
    """The checker, and a build unless running the original has changed the sizes to tune for."""
    graph, options = builder.graph, builder.options
    values = {value for node in graph.nodes for value in node.inputs if value}
    weights = sum(value.constant.nbytes for value in values if value.constant is not None)
    # Which bodies are compiled depends on the run, and with require_full any verdict may end the job.
    is_likely = not (graph.bodies or options.require_full or options.precision in QUANTISED)
    if not (is_likely and weights in _WEIGHTS and core_count() > 1):
        with stage("reference"), builder.stopwatch.sharing():
            return make_checker(), None
    with stage("load"):
        excluded = partition.judge(graph, blocked)
        plan = partition.plan_partitions(graph, options, excluded)
    builder = replace(builder, narrow=selection.dtypes(selection.compiled_in(plan)))
    with ExitStack() as running:
        with stage("reference"):
            running.enter_context(builder.stopwatch.sharing())
            built = running.enter_context(builder.building(plan))
            checker = make_checker()
        if checker.graph.usual != graph.usual:
            return checker, None
        with stage("build"):
            return checker, HeadStart(excluded, built())
