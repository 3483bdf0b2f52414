"""Builds many cases into one library, with none of a compile's own checks."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import onnx

from kiln.artifact import LIBRARY_FILE, MODEL_FILE
from kiln.compiler import link
from kiln.compiler.frontend import lower, partition
from kiln.compiler.frontend.load import load_graph
from kiln.compiler.frontend.ort.sessions import open_session
from kiln.compiler.frontend.partition.dataflow import is_folded
from kiln.compiler.ir.program_builder import Unsupported
from kiln.compiler.support.disposable import Failure, attempt
from kiln.spec.request import CompileRequest
from tests.support.targets import resolved

_REQUEST = CompileRequest.parse(None, "cpu", {"keep": "all"})
_SECONDS = 600
_THREADS = 2


@dataclass(frozen=True)
class Built:
    model: Path
    library: Path

    def session(self):
        return open_session(self.model, library=self.library)

    @property
    def compiled_outputs(self):
        """Empty unless the partition is the only node, as those on ORT may overwrite what is still read."""
        nodes = onnx.load(self.model, load_external_data=False).graph.node
        return set(nodes[0].output) if len(nodes) == 1 else set()


@dataclass(frozen=True)
class LeftOnOrt:
    reason: str


def build_all(cases, scratch, target):
    """A Built, a LeftOnOrt or a Failure for each. What breaks a whole library is found by bisection."""
    results = attempt(lambda: _build(cases, Path(tempfile.mkdtemp(dir=scratch)), target), _SECONDS)
    if not isinstance(results, Failure):
        return results
    if len(cases) == 1:
        return [results]
    middle = len(cases) // 2
    return build_all(cases[:middle], scratch, target) + build_all(cases[middle:], scratch, target)


def _build(cases, folder, target):
    lowered = [_lower(case, folder / str(number)) for number, case in enumerate(cases)]
    compiled = [each for each in lowered if not isinstance(each, LeftOnOrt)]
    if not compiled:
        return lowered
    usual = {symbol: size for each in compiled for symbol, size in each.graph.usual.items()}
    settings = link.BuildSettings(resolved(target, "int8"), _THREADS, usual)
    library = link.build_library([each.program for each in compiled], settings, folder / LIBRARY_FILE)
    for each, op in zip(compiled, library.ops, strict=True):
        inputs, outputs = tuple(each.program.inputs), each.plan.groups[0].outputs
        call = partition.CustomNode(library.domain, op.op_type, op.attributes, inputs, outputs, op.weights)
        partition.write_model(each.graph, partition.contract(each.graph, each.plan, [call]), each.folder)
    return [
        each if isinstance(each, LeftOnOrt) else Built(each.folder / MODEL_FILE, folder / LIBRARY_FILE)
        for each in lowered
    ]


@dataclass(frozen=True)
class _Lowered:
    folder: Path
    graph: object
    plan: partition.Partitioning
    program: object


def _lower(case, folder):
    folder.mkdir()
    onnx.save(case.model, folder / "original.onnx")
    graph = load_graph(folder / "original.onnx", _REQUEST.shape_hints, _REQUEST.options)
    if makers := [source.value.producer for source in graph.symbols.values() if source.value.producer]:
        return LeftOnOrt(f"{makers[0].op_type}: its size is only known once it has run")
    plan = partition.plan_partitions(graph, _REQUEST.options, {})
    if plan.reasons or not plan.groups:
        return LeftOnOrt("every output is known at compile time")
    (group,) = plan.groups
    try:
        return _Lowered(folder, graph, plan, lower.lower_partition(graph, group.nodes, group.outputs, {}))
    except Unsupported:
        for node in graph.nodes:
            if not is_folded(node) and (reason := lower.refusal(graph, node)):
                return LeftOnOrt(f"{node.op_type}: {reason}")
        raise  # Each node was accepted alone, so a compile would fail here.
