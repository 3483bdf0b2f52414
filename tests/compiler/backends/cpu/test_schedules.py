"""The schedules that exist for speed give ORT's values, and are really chosen."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from kiln.compiler.backends.cpu.machine import MACHINES
from kiln.compiler.commands.profile import profile_artifact
from kiln.compiler.frontend.load import load_graph
from kiln.compiler.frontend.lower import lower_nodes
from kiln.compiler.fusion.passes.inlining import find_bags
from kiln.compiler.fusion.tuning import Variant
from kiln.compiler.search import autotuning
from kiln.compiler.support import cache
from kiln.spec.request import CompileRequest
from tests.support import (
    EverySite,
    assert_compiles,
    assert_equal_values,
    assert_pipeline_compiles,
    build,
    compile_artifact,
    model,
)
from tests.support.graphs import cases, normal
from tests.support.targets import resolved

pytestmark = pytest.mark.kernels


def flops(built):
    return sum(kernel.flops for kernel in built.kernels)


def residual_block(shape):
    return cases(
        f"float[{shape}] x",
        "_c = Conv <pads = [1, 1, 1, 1]> (x, w, b)",
        "_s = Add (_c, x)",
        "_r = Relu (_s)",
        "GlobalAveragePool (_r)",
        "Relu (_r)",
        w=normal(40, 40, 3, 3) / 20,
        b=normal(40),
    )


def test_winograd_halves_the_arithmetic_and_serves_any_image(tmp_path):
    graph, hints = residual_block("n, 40, h, w_"), "n=1..3,h=1..26..40,w_=1..27..40"
    images = [{"x": normal(n, 40, h, w)} for n, h, w in [(1, 26, 27), (2, 1, 1), (3, 5, 8), (1, 40, 3)]]
    fast = assert_compiles(graph, tmp_path, *images, hints=hints)
    direct = build(graph, tmp_path, hints=hints, disable_passes=["winograd"])
    assert flops(fast) < flops(direct) / 2


@pytest.mark.parametrize("width", [3, 7, 30, "any"])
def test_sliding_windows_at_every_border(tmp_path, width):
    graph = cases(
        f"float[2, 19, 5, {width}] x",
        "_a = Conv <group = 19, pads = [1, 1, 1, 1]> (x, three)",
        "Conv <group = 19, pads = [2, 3, 2, 1], strides = [2, 2]> (_a, five)",
        "MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]> (_a)",
        "AveragePool <kernel_shape = [2, 3], pads = [0, 2, 1, 0]> (_a)",
        three=normal(19, 1, 3, 3),
        five=normal(19, 1, 5, 5),
    )
    widths = [40, *range(3, 40), 83] if width == "any" else []
    assert_compiles(graph, tmp_path, *({"x": normal(2, 19, 5, each)} for each in widths))


@pytest.mark.parametrize("hints", ["n=2,h=37,w=29", "n=1..3,h=1..50,w=1..50"])
def test_statistics_of_a_channels_last_image_are_taken_in_strips(tmp_path, hints):
    graph = cases(
        "float[n, 3, h, w] x",
        "_c = Conv (x, filters)",
        "InstanceNormalization (_c, each, each)",
        "_groups = Reshape (_c, grouped)",
        "InstanceNormalization (_groups, ten, ten)",
        "GroupNormalization <num_groups = 10> (_c, ten, ten)",
        "_size = Abs (_c)",
        "ReduceMin (_size, [2, 3])",
        filters=normal(40, 3, 1, 1),
        each=normal(40),
        ten=normal(10),
        grouped=np.array([0, 10, -1]),
    )
    sizes = [(2, 37, 29)] + [(1, 1, 1), (3, 8, 8), (1, 5, 13)] * (".." in hints)
    artifact = assert_compiles(
        graph, tmp_path, *({"x": normal(n, 3, h, w)} for n, h, w in sizes), hints=hints
    )
    # Seven statistics, each over 17 strips of 64 pixels and then over those strips.
    steps = sum(call.flops for call in artifact.kernels if "matmul" not in call.family) // 2
    assert steps == 7 * 2 * 40 * 17 * (64 + 1)


def test_resizing_keeps_channels_last(tmp_path):
    graph = cases(
        "float[1, 32, 9, 7] x",
        "_a = Conv (x, w)",
        '_wide = Resize <mode = "linear"> (_a, , scales)',
        "_b = Conv (_wide, w)",
        "GlobalAveragePool (_b)",
        w=normal(32, 32, 1, 1),
        scales=np.array([1, 1, 3, 2], np.float32),
    )
    artifact = assert_pipeline_compiles(graph, tmp_path)
    (compiled,) = artifact.report.partitions
    convolutions = {node.name for node in compiled.nodes if node.op_type == "Conv"}
    copies = [call for call in compiled.calls if call.family == "map" and convolutions & set(call.nodes)]
    assert len(copies) == 1, "only the model's input changes its layout"


def test_only_attention_drops_subnormal_weights(tmp_path):
    graph = cases(
        "float[4, 3] x, float[4, 3] y",
        "_p = Softmax (x)",
        "MatMul (_p, picks)",
        "_q = Softmax (y)",
        "MatMul (_q, picks)",
        "Log (_q)",
        picks=np.eye(3, dtype=np.float32),
    )
    scores = np.tile(np.float32([0, -80, -92]), (4, 1))
    # ONNX Runtime is no reference for these scores: only its AVX-512 softmax keeps subnormal weights.
    attention, shared, logarithms = assert_compiles(graph, tmp_path).run({"x": scores, "y": scores})
    np.testing.assert_allclose(attention[0], [1, np.exp(-80), 0], rtol=1e-5)
    np.testing.assert_allclose(shared, np.exp(scores), rtol=1e-4)
    np.testing.assert_allclose(logarithms, scores, atol=1e-4)


@pytest.mark.parametrize("mask", ["40", "8, 40, 40"], ids=["mask", "position bias"])
def test_a_softmax_of_scores_and_a_lookup_is_no_embedding_bag(tmp_path, mask):
    graph = cases(
        f"float[8, 40, 40] scores, float[{mask}] mask",
        "_mask = Gather <axis = -1> (mask, order)",
        "_masked = Add (scores, _mask)",
        "Softmax (_masked)",
        order=np.arange(40)[::-1].copy(),
    )
    request = CompileRequest.parse(None)
    loaded = load_graph(assert_compiles(graph, tmp_path).original, request.shape_hints, request.options)
    assert not find_bags(lower_nodes(loaded, loaded.nodes, loaded.outputs).ops)


def test_long_attention_of_another_kind_stores_no_scores_either(tmp_path):
    graph = model(
        """g (float[2, 1501, 72] q, float[2, 72, 1501] k, float[2, 1501, 72] v) => (float[2, 1501, 72] y) {
            scores = MatMul (q, k)  p = Softmax (scores)  w = Mul (p, p)  y = MatMul (w, v) }"""
    )
    artifact = assert_compiles(graph, tmp_path)
    assert len([call for call in artifact.kernels if call.flops]) == 1


@pytest.fixture
def own_entries(tmp_path, monkeypatch):
    """An empty cache of kernels, beside the linker's warm one."""
    monkeypatch.setattr(cache, "entries_dir", lambda: tmp_path / "entries")


def dense(seed=0):
    return cases("float[50, 2100] x", "_m = MatMul (x, w)", "Relu (_m)", w=normal(2100, 70, seed=seed))


def test_new_weights_reuse_every_kernel(tmp_path, own_entries):
    first, second = (assert_pipeline_compiles(dense(seed), tmp_path).report.kernel_counts for seed in (0, 1))
    assert (first.built, first.reused, second.built, second.reused) == (1, 0, 0, 1)


def by_tile(winning):
    """Stands for the measured times: only the kernel with this variant is fast."""

    def seconds(built, times):
        (kernel,) = built.kernels[0]
        assert times[0][0] > 0
        return Counter({kernel.site: 1 if kernel.tuned == winning else 2})

    return seconds


@pytest.mark.parametrize("wins", [True, False])
def test_tuning_keeps_only_a_measured_gain_and_remembers_it(tmp_path, own_entries, monkeypatch, wins):
    monkeypatch.setattr(autotuning, "CHANGES", ({"tile": 1},))
    monkeypatch.setattr(autotuning, "_by_site", by_tile(wins))
    tuned = compile_artifact(dense(), tmp_path, tune_seconds=600)
    tuned.assert_matches({"x": normal(50, 2100)})
    later = assert_pipeline_compiles(dense(1), tmp_path).report.kernel_counts
    assert (tuned.report.kernel_counts.tuned, later.tuned, later.built) == (wins, wins, 0)


def test_a_search_that_runs_out_of_time_leaves_the_untuned_artifact(tmp_path, own_entries):
    artifact = compile_artifact(dense(), tmp_path, tune_seconds=0.001)
    artifact.assert_matches({"x": normal(50, 2100)})
    assert artifact.report.kernel_counts.tuned == 0
    assert not list(cache.entries_dir().glob("tuned_*"))


@pytest.mark.parametrize("changes", [autotuning.CHANGES[:5], autotuning.CHANGES[5:]])
def test_the_candidates_of_the_search_are_right(tmp_path, monkeypatch, changes):
    variant = Variant()
    for change in changes:
        variant = replace(variant, **change)

    monkeypatch.setattr(autotuning, "variants_of", lambda results: EverySite(variant))
    for graph in (dense(), residual_block("1, 40, 13, 14")):
        assert assert_pipeline_compiles(graph, tmp_path).report.kernel_counts.tuned


def test_the_profile_gives_each_kernel_its_rate(tmp_path):
    profile = profile_artifact(assert_pipeline_compiles(dense(), tmp_path).dir, threads=1)
    (kernel,) = profile.kernels
    assert (kernel.op_types, kernel.calls) == (("MatMul", "Relu"), 1)
    assert np.isclose(kernel.gflops * kernel.milliseconds * 1e6, 2 * 50 * 2100 * 70)
    assert kernel.share_of_roof + 1e-12 >= kernel.gflops / profile.peak_gflops > 0


@pytest.mark.parametrize("shaped_as", MACHINES)
def test_each_targets_tiles_are_right_and_write_nothing_past_the_end(tmp_path, monkeypatch, shaped_as):
    """LLVM splits wide vectors, so this host can run every target's tile shapes."""
    here = resolved("cpu").name
    like = replace(MACHINES[shaped_as], target=MACHINES[here].target, cpu=MACHINES[here].cpu)
    monkeypatch.setitem(MACHINES, here, like)
    w = normal(37, 100)
    artifact = assert_compiles(
        cases("float[m, 37] x", "y = MatMul (x, w)", w=w), tmp_path, hints="m=1..20..40"
    )
    session = artifact.session()
    for rows in range(1, 27):
        x, memory = normal(rows, 37), np.full((rows + 12, 100), 7, np.float32)
        binding = session.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_output("y", "cpu", 0, np.float32, (rows, 100), memory.ctypes.data)
        session.run_with_iobinding(binding)
        assert_equal_values(memory[:rows], x @ w)
        assert (memory[rows:] == 7).all()
