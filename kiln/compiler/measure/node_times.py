"""Each node's time in the original, from ONNX Runtime's profiler."""

import json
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


def time_nodes(graph: Graph, reference: Reference) -> dict[Node, float]:
    """Seconds in the usual case; 0 for a node that ORT folds or fuses away. Empty if the profile fails."""
    owners = {value.name: node.name for node in graph.nodes for value in writes(node)}
    owners |= {node.name: node.name for node in graph.nodes}

    def profile() -> dict[str | None, float]:
        seconds = _by_owner(_last_run(reference, optimize=True), owners)
        if seconds.get(None, 0) > _MOST_UNNAMED * sum(seconds.values()):
            return _by_owner(_last_run(reference, optimize=False), owners)
        return seconds

    found = attempt(profile, reference.timeout)
    return {} if isinstance(found, Failure) else {node: found.get(node.name, 0.0) for node in graph.nodes}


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
    """An If's time includes that of its body. A node in there keeps its own, if it has an owner."""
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
