"""Each node's time in the original, from ONNX Runtime's profiler."""

import json
import math
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kiln.compiler.check.original import variants
from kiln.compiler.check.original.reference import Reference
from kiln.compiler.check.original.runner import Runner
from kiln.compiler.frontend.graph.model import Graph, Node
from kiln.compiler.frontend.partition.dataflow import writes
from kiln.compiler.support.disposable import Failure, attempt

_SECONDS, _MOST_RUNS = 0.5, 5
_MOST_UNNAMED = 0.1  # of the time; beyond it, ORT's fusions hide too much, and are turned off
_SUFFIX = "_kernel_time"


def time_nodes(graph: Graph, reference: Reference, run_seconds: float = math.inf) -> dict[Node, float]:
    """Seconds in the usual case; 0 for a node that ORT folds or fuses away. Empty if the profile fails.

    The profiler slows small nodes down, so all are scaled to fit into `run_seconds`, a run without it.
    An If, Loop or Scan is left out: what it takes beyond its nodes is mostly the profiler's work on them.
    """
    leaves = [node for node in graph.nodes if not node.bodies]
    control = {node.name for node in graph.nodes if node.bodies}
    owners = {value.name: node.name for node in leaves for value in writes(node)}
    owners |= {node.name: node.name for node in leaves}

    def by_owner(*, optimize: bool) -> dict[str | None, float]:
        events = _last_run(reference, optimize=optimize)
        return _by_owner([e for e in events if e["name"].removesuffix(_SUFFIX) not in control], owners)

    def profile() -> dict[str | None, float]:
        seconds = by_owner(optimize=True)
        hides_much = seconds.get(None, 0) > _MOST_UNNAMED * sum(seconds.values())
        return by_owner(optimize=False) if hides_much else seconds

    if isinstance(found := attempt(profile, reference.timeout), Failure):
        return {}
    scale = run_seconds / total if (total := sum(found.values())) > run_seconds else 1.0
    return {node: scale * found.get(node.name, 0.0) for node in leaves}


def _last_run(reference: Reference, *, optimize: bool) -> list[dict[str, Any]]:
    """The events of its nodes. The first run allocates, so it counts only if there is no time for another."""
    directory = reference.original.directory
    model = variants.save_in(directory, variants.load(directory))
    with tempfile.TemporaryDirectory(dir=directory) as folder:
        runner = Runner(model, reference.original.threads, optimize=optimize, profile=Path(folder, "profile"))
        run = runner.bound(reference.answers[0].case.feeds)
        deadline = time.monotonic() + _SECONDS
        for _ in range(_MOST_RUNS):
            run()
            if time.monotonic() > deadline:
                break
        events = json.loads(runner.end_profiling().read_bytes(), strict=False)
    started = max(event["ts"] for event in events if event["name"] == "model_run")
    return [event for event in events if event["name"].endswith(_SUFFIX) and event["ts"] >= started]


def _by_owner(events: Sequence[Mapping[str, Any]], owners: Mapping[str, str]) -> dict[str | None, float]:
    """The time of an op such as SequenceMap includes its subgraph's. A node with an owner keeps its own."""
    seconds: dict[str | None, float] = defaultdict(float)
    around: list[tuple[int, str | None]] = []  # the end and the owner of each event that is still open
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        while around and around[-1][0] <= event["ts"]:
            around.pop()
        owner, duration = _owner(event["name"].removesuffix(_SUFFIX), owners), event["dur"] / 1e6
        if around:
            owner = owner or around[-1][1]
            seconds[around[-1][1]] -= duration
        seconds[owner] += duration
        around.append((event["ts"] + event["dur"], owner))
    return {owner: max(total, 0.0) for owner, total in seconds.items()}


def _owner(name: str, owners: Mapping[str, str]) -> str | None:
    """ORT names what it fuses after a node or a tensor, as in `conv_output_nchwc` or
    `dense/MatMulAddFusion`."""
    name = name.removeprefix("fused ")
    ends = [len(name), *(found.start() for found in reversed(list(re.finditer("[/_]", name))))]
    return next((owners[name[:end]] for end in ends if name[:end] in owners), None)
