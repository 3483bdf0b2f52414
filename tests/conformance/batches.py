"""Check many cases with one build, by laying their graphs side by side in one model."""

from collections import defaultdict

import onnx

from kiln.compiler.frontend import partition
from kiln.compiler.frontend.load import load_graph
from kiln.compiler.support.disposable import Failure, attempt
from kiln.spec.request import Options
from tests.support import build

_SECONDS = 600
_MOST_CASES = 30


def is_compiled(case, folder):
    """Whether Kiln would make one partition of the whole case."""
    onnx.save(case.model, folder / "case.onnx")
    options = Options(keep="all")
    graph = load_graph(folder / "case.onnx", {}, options)
    plan = partition.plan_partitions(graph, options, partition.judge(graph, {}))
    return len(plan.groups) == 1 and not plan.reasons


def batches(cases):
    """A model has one version of each opset, so only cases that agree on them can share one."""
    by_opsets = defaultdict(list)
    for case in cases:
        by_opsets[frozenset((each.domain, each.version) for each in case.model.opset_import)].append(case)
    return [
        alike[start : start + _MOST_CASES]
        for alike in by_opsets.values()
        for start in range(0, len(alike), _MOST_CASES)
    ]


def faults(batch, references, folder, target="cpu"):
    """By name, each case that does not build, crashes, or differs from its reference."""
    outputs = attempt(lambda: _run_together(batch, folder, target), _SECONDS)
    if isinstance(outputs, Failure):
        if len(batch) == 1:
            return {batch[0].name: outputs.message}
        first, second = batch[: len(batch) // 2], batch[len(batch) // 2 :]
        halves = faults(first, references, folder, target) | faults(second, references, folder, target)
        return halves or {f"{batch[0].name} to {batch[-1].name}, together": outputs.message}
    found = {}
    for case in batch:
        ours = [outputs[f"{case.name}/{value.name}"] for value in case.model.graph.output]
        try:
            case.assert_close(ours, references[case.name])
        except (AssertionError, ValueError) as error:
            found[case.name] = str(error)
    return found


def _run_together(batch, folder, target):
    model = onnx.helper.make_model(
        onnx.GraphProto(name="batch"),
        opset_imports=batch[0].model.opset_import,
        ir_version=max(case.model.ir_version for case in batch),
    )
    for case in batch:
        model.graph.MergeFrom(onnx.compose.add_prefix_graph(case.model.graph, f"{case.name}/"))
    feeds = {f"{case.name}/{name}": array for case in batch for name, array in case.feeds.items()}
    names = [value.name for value in model.graph.output]
    return dict(zip(names, build(model, folder, target=target).run(feeds), strict=True))
