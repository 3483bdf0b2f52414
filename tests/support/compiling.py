"""Build small models from text, compile them, and compare them with ONNX Runtime."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from kiln.artifact import LIBRARY_FILE, MODEL_FILE
from kiln.compiler import check
from kiln.compiler.check.cases.inputs import InputGenerator
from kiln.compiler.frontend import partition
from kiln.compiler.frontend.analysis.sizes import with_usual_sizes
from kiln.compiler.frontend.load import load_graph
from kiln.compiler.frontend.load.samples import read_samples
from kiln.compiler.frontend.ort.sessions import open_session
from kiln.compiler.frontend.partition.work import has_byte_products
from kiln.compiler.measure.stopwatch import Stopwatch
from kiln.compiler.pipeline import compile_model
from kiln.compiler.search import precision
from kiln.compiler.search.building import ArtifactBuilder
from kiln.compiler.support.disposable import Failure
from kiln.spec.report import Report
from kiln.spec.request import CompileRequest
from tests.support.targets import resolved

THREADS = 2
TOLERANCES = {"float16": (1e-2, 1e-3), "float32": (1e-3, 1e-5), "float64": (1e-5, 1e-8)}


def model(text, *, opset=20, initializers=None):
    """Parse a graph in onnx.parser's syntax. An initializer that is also an input can be overridden."""
    domains = {"": opset} | {name: 1 for name in ("com.microsoft", "ai.onnx.ml") if name in text}
    imports = [onnx.helper.make_opsetid(name, version) for name, version in domains.items()]
    ir_version = max(onnx.helper.find_min_ir_version_for(imports[:1]), 9)
    graph = onnx.parser.parse_graph(text)
    for name, array in (initializers or {}).items():
        graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return onnx.helper.make_model(graph, opset_imports=imports, ir_version=ir_version)


def fixed_timer(speedup):
    """A timer by which the artifact is always this much faster."""

    def timer(side, run):
        run()
        return speedup if side == "original" else 1.0

    return timer


@dataclass(frozen=True)
class Runnable:
    dir: Path
    original: Path

    def session(self, threads=1):
        """More than one thread is safe only in a test that compiles nothing while the session lives."""
        return open_session(
            self.dir / MODEL_FILE, library=self.dir / LIBRARY_FILE, threads=threads, exact=True
        )

    def run(self, feeds):
        return self.session().run(None, feeds)

    def assert_matches(self, *feeds):
        compiled, original = self.session(), open_session(self.original, exact=True)
        for each in feeds:
            for ours, theirs in zip(compiled.run(None, each), original.run(None, each), strict=True):
                assert_equal_values(ours, theirs)


@dataclass(frozen=True)
class Artifact(Runnable):
    report: Report


def compile_artifact(model, tmp_path, *, hints=None, target="cpu", samples=(), timer=None, **options):
    """Compile with keep "all" unless told otherwise. Each call has a folder of its own."""
    folder = Path(tempfile.mkdtemp(dir=tmp_path))
    original = folder / "original.onnx"
    onnx.save(model, original)
    request = CompileRequest.parse(hints, target, {"keep": "all", **options})
    stopwatch = Stopwatch(timer or fixed_timer(2.0), folder / "timing.lock")
    report = compile_model(original, request, folder / "out", samples=samples, stopwatch=stopwatch)
    return Artifact(folder / "out", original, report)


def assert_pipeline_compiles(model, tmp_path, *feeds, hints=None, target="cpu"):
    """As `assert_compiles`, through a whole compile, for a test that needs the report or the manifest."""
    artifact = compile_artifact(
        model, tmp_path, hints=hints, target=target, samples=_as_samples(feeds[:1], tmp_path)
    )
    report = artifact.report
    assert not report.fallback_nodes, [(node.op_type, node.reason) for node in report.fallback_nodes]
    assert not report.repairs, [repair.reason for repair in report.repairs]
    assert len(report.partitions) == 1, "every output is known at compile time, so no kernel was tested"
    assert report.summary.verified != "no"
    request = CompileRequest.parse(hints)
    _assert_matches_each(artifact, load_graph(artifact.original, request.shape_hints, request.options), feeds)
    return artifact


@dataclass(frozen=True)
class Build(Runnable):
    nodes: tuple
    kernels: tuple

    @property
    def families(self):
        return [kernel.family for kernel in self.kernels]


class EverySite(dict):
    """Gives every matmul and convolution the same variant."""

    def __init__(self, variant):
        self.variant = variant

    def get(self, site, default):
        return self.variant


def build(model, tmp_path, *, hints=None, target="cpu", variant=None, **options):
    """The whole graph as one partition, built once. No check runs, so no repair can hide a fault."""
    original, request, graph = _load(model, tmp_path, hints, target, options)
    return _build(original, request, graph, variant)


def assert_compiles(model, tmp_path, *feeds, hints=None, target="cpu"):
    """The whole graph is one partition with ORT's values. Nothing is repaired, timed or reported.

    It is checked on `feeds`, and as a compile checks it: at the usual, smallest, largest, an awkward and an
    empty shape. The first of the feeds gives the usual shape.
    """
    original, request, graph = _load(model, tmp_path, hints, target, {})
    samples = read_samples(graph, _as_samples(feeds[:1], tmp_path))
    graph = with_usual_sizes(graph, request.options, samples)
    built = _build(original, request, graph)
    folder = original.with_name("reference")
    reference = check.run_reference(graph, original, folder, request.options, samples, THREADS)
    assert reference.answers, reference.skipped
    outcome = check.Checker(graph, reference, check.Tolerance(), device=request.device).model(built.dir)
    assert not outcome.fault, outcome.fault
    _assert_matches_each(built, graph, feeds)
    return built


def _load(model, tmp_path, hints, target, options):
    original = Path(tempfile.mkdtemp(dir=tmp_path), "original.onnx")
    onnx.save(model, original)
    request = CompileRequest.parse(hints, target, {"keep": "all", **options})
    return original, request, load_graph(original, request.shape_hints, request.options)


def _build(original, request, graph, variant=None):
    plan = partition.plan_partitions(graph, request.options, partition.judge(graph, {}))
    assert not plan.reasons, [(node.op_type, why.message) for node, why in plan.reasons.items()]
    assert len(plan.groups) == 1, "every output is known at compile time, so no kernel was tested"
    selection = precision.choose(graph, request.options, {})
    builder = ArtifactBuilder(
        graph,
        request.options,
        resolved(request.target, "int8" if has_byte_products(graph) else None),
        THREADS,
        original.parent,
        Stopwatch(lock=original.with_name("timing.lock")),
        variants=EverySite(variant) if variant else {},
        narrow=selection.dtypes(selection.start.narrow),
    )
    built = builder.artifact(plan)
    assert not isinstance(built, Failure), built.trace[-500:] or built.message
    return Build(built.directory, original, plan.groups[0].nodes, built.kernels[0])


def _assert_matches_each(runnable, graph, feeds):
    runnable.assert_matches(*feeds or [InputGenerator(graph).feeds({}, seed=1234)])


def _as_samples(feeds, tmp_path):
    """Some graphs take no generated input, and would not be compiled without a sample."""
    paths = []
    for each in feeds:
        with tempfile.NamedTemporaryFile(dir=tmp_path, suffix=".npz", delete=False) as file:
            np.savez(file, **each)
        paths.append(Path(file.name))
    return paths


def assert_equal_values(actual, expected):
    """The contract's rule, written apart from the checker that it backs up."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    rtol, atol = TOLERANCES[expected.dtype.name]
    ordinary = abs(expected) < np.finfo(expected.dtype).max / 4
    peak = float(np.max(abs(expected), initial=0, where=ordinary))
    np.testing.assert_allclose(actual[ordinary], expected[ordinary], rtol=0, atol=atol + rtol * peak)
    np.testing.assert_allclose(actual[~ordinary], expected[~ordinary], rtol=rtol)
