"""Products by wgmma equal ORT's at ragged sizes, and ptxas leaves their wgmmas in flight."""

import os
from itertools import cycle
from unittest.mock import patch

import numpy as np
import pytest

from benchmarks.gpu.device_code import inspect_levels, slow_code
from kiln.compiler.backends.cuda.matmul import tiling
from kiln.compiler.backends.cuda.matmul.warpgroup_tiles import SLOTS, WarpgroupTile
from kiln.compiler.fusion.tuning import Variant
from kiln.target import Target
from kiln.target.gpu import host_gpu
from tests.support import build
from tests.support.emulated_gpu import emulated
from tests.support.graphs import cases, normal
from tests.support.ptx import ptx_of
from tests.support.quantized_networks import integer_convolutions, integer_matmuls, signed
from tests.support.random_kernels import convolution, matmul
from tests.support.seeds import seeds

pytestmark = pytest.mark.kernels

EXAMPLES = int(os.environ.get("KERNEL_EXAMPLES", "1"))
PRECISIONS = ["fp16", "bf16", "tf32"]
HOPPER = "cuda-sm_90"


def small_integers(*shape, seed=0):
    """These and their sums are exact in every precision."""
    return np.round(normal(*shape, seed=seed) / 2)


def in_turn(plans):
    """Gives a build's products these tiles, slots and splits, whatever the cost model says."""
    return patch.object(tiling.WarpgroupProblem, "best", side_effect=cycle(plans))


@pytest.fixture
def one_level():
    """Leaves out the level that later GPUs run, which halves a build."""
    with patch.object(Target, "levels", Target.named(HOPPER).levels[1:]):
        yield


@pytest.fixture
def on_hopper(cuda_device, one_level):
    """Calls test(). Even products of few rows take wgmma, so that small graphs try it."""

    def run(test):
        def checked(counter):
            with patch.object(tiling, "MOST_ROWS_FOR_WARPS", 0):
                test()
            if counter:
                assert counter("wgmma_instructions") > 0
                assert counter("mma_instructions") == counter("bank_conflicts") == 0

        if host_gpu() and host_gpu().architecture != 90:
            pytest.skip("wgmma runs on Hopper alone")
        cuda_device(checked, 90)

    return run


@pytest.mark.parametrize("precision", PRECISIONS)
def test_products_at_random_sizes_tiles_and_splits(tmp_path, on_hopper, precision):
    def test():
        first = 10_000 + 1000 * PRECISIONS.index(precision)
        for seed in seeds(first, first + EXAMPLES):
            for kind in (matmul, convolution):
                rng = np.random.default_rng([seed, len(kind.__name__)])
                variant = Variant(0, int(rng.integers(10)), *rng.choice([0.3, 1.0, 3.0], 2).tolist())
                graph, feeds, hints = kind(seed, small_integers)
                options = {"hints": hints, "target": HOPPER, "precision": precision, "variant": variant}
                build(graph, tmp_path, **options).assert_matches(*feeds)

    on_hopper(test)


def test_every_tile_with_every_width_of_vector(tmp_path, on_hopper):
    """Each product has more steps than slots, and ends within a tile both ways. Its residual is an input."""
    widths = [264, 200, 132, 258, 131, 136, 68, 72, 40, 24]
    types = ["float16", "float16", "float", "float16", "float16"] * 2
    inputs, nodes, weights = ["float[m, 456] x"], [], {}
    for nth, (width, dtype) in enumerate(zip(widths, types, strict=True)):
        inputs.append(f"float[m, {width}] r{nth}")
        nodes += [f"_p{nth} = MatMul (x, w{nth})", f"_s{nth} = Add (_p{nth}, r{nth})"]
        nodes.append(f"Cast <to = 10> (_s{nth})" if dtype == "float16" else f"Relu (_s{nth})")
        weights[f"w{nth}"] = small_integers(456, width, seed=nth)

    def test():
        with in_turn((tile, min(slots[0], 6), 1) for tile, slots in SLOTS.items()):
            graph = cases(", ".join(inputs), *nodes, **weights)
            built = build(graph, tmp_path, hints="m=1..261..300", target=HOPPER, precision="fp16")
        for m in (261, 7):
            residuals = {f"r{nth}": small_integers(m, width) for nth, width in enumerate(widths)}
            built.assert_matches({"x": small_integers(m, 456)} | residuals)

    on_hopper(test)


def test_epilogues_that_transpose_pad_look_up_and_widen(tmp_path, on_hopper):
    graph = cases(
        "float[2, 70, 40] x, float[2, 70, 45] short, int64[2, 70] ids, bool[70, 1] mask",
        *(f"_p{nth} = MatMul (x, w{nth})" for nth in range(5)),
        "_heads = Reshape (_p0, [2, 70, 4, 12])",
        "Transpose <perm = [0, 2, 3, 1]> (_heads)",
        "_padded = Pad (short, [0, 0, 2, 0, 0, 1])",
        "Add (_p1, _padded)",
        "_rows = Gather (table, ids)",
        "Add (_p2, _rows)",
        "_kept = Where (mask, _p3, zero)",
        "Cast <to = 7> (_kept)",
        "Greater (_p4, zero)",
        table=small_integers(9, 48),
        zero=np.float32(0),
        **{f"w{nth}": small_integers(40, 48, seed=nth) for nth in range(5)},
    )
    feeds = {
        "x": small_integers(2, 70, 40),
        "short": small_integers(2, 70, 45),
        "ids": np.arange(140).reshape(2, 70) % 9,
        "mask": normal(70, 1) > 0,
    }

    def test():
        with in_turn([(WarpgroupTile(64, 64), 4, 1)]):
            build(graph, tmp_path, target=HOPPER, precision="fp16").assert_matches(feeds)

    on_hopper(test)


def test_integer_sums_are_exact(tmp_path, on_hopper):
    def test():
        for graph, feeds, hints in (integer_matmuls(), integer_convolutions()):
            build(graph, tmp_path, hints=hints, target=HOPPER).assert_matches(*feeds)

    on_hopper(test)


def test_tf32_rounds_both_operands_and_an_empty_sum_is_zero(tmp_path, on_hopper):
    almost_one = np.float32(1 - 2**-13)  # Truncated, it would be 1 - 2**-11.
    graph = cases(
        "float[70, k] x, float[k, 24] y, float[70, 40] z",
        "MatMul (x, y)",
        "MatMul (z, w)",
        w=np.full((40, 24), almost_one),
    )

    def test():
        built = build(graph, tmp_path, hints="k=0..100..200", target=HOPPER, precision="tf32")
        for k in (100, 0):
            shapes = {"x": (70, k), "y": (k, 24), "z": (70, 40)}
            given, constant = built.run({name: np.full(shape, almost_one) for name, shape in shapes.items()})
            np.testing.assert_array_equal([given, constant], [np.full((70, 24), size) for size in (k, 40)])

    on_hopper(test)


def test_both_levels_share_weights_and_launches_and_the_pass_can_be_disabled(tmp_path):
    weights = {name: small_integers(264, 136, seed=seed) for seed, name in enumerate("qk")}
    graph, feeds = (
        cases("float[70, 264] x", "MatMul (x, q)", "MatMul (x, k)", **weights),
        {"x": small_integers(70, 264)},
    )

    def test(counter):
        def used(built):
            before = [counter(name) for name in ("mma_instructions", "wgmma_instructions")]
            built.assert_matches(feeds)
            return counter("mma_instructions") > before[0], counter("wgmma_instructions") > before[1]

        both, plain = (
            build(graph, tmp_path, target="cuda-sm_90", precision="fp16", disable_passes=passes)
            for passes in ([], ["wgmma"])
        )
        assert both.families.count("matmul") == 1
        assert (used(both), used(plain)) == ((False, True), (True, False))
        with patch.dict(os.environ, KILN_CUDA_LEVEL="cuda-sm_90"):
            assert used(both) == (True, False)
        stored = sum(path.stat().st_size for path in both.dir.glob("model.onnx*"))
        assert 1 < stored / sum(2 * each.size for each in weights.values()) < 1.1

    emulated(tmp_path, test, architecture=90)


@pytest.mark.usefixtures("needs_nvcc", "one_level")
@pytest.mark.parametrize("precision", PRECISIONS)
def test_ptxas_neither_serialises_nor_spills(tmp_path, precision):
    """In the tiles with the fewest registers to spare, with sizes that vary and sums that may be empty."""
    graph = cases(
        "float[m, 768] x, float[i, k] a, float[k, 256] b, float[n, 64, 28, 28] image, int8[4096, 256] s",
        "_p = MatMul (x, w)",
        "_g = Gelu (_p)",
        "Add (_g, x)",
        "MatMul (a, b)",
        "Conv <pads = [1, 1, 1, 1]> (image, filters)",
        "MatMulInteger (s, codes)",
        w=normal(768, 768),
        filters=normal(128, 64, 3, 3),
        codes=signed(256, 256),
    )
    tiles = [(tile, slots[0], 1) for tile, slots in SLOTS.items()][PRECISIONS.index(precision) :]
    options = {
        "hints": "m=1..4096..8192,i=1..99..999,k=0..256..512,n=1..8..32",
        "target": HOPPER,
        "precision": precision,
    }
    with in_turn(tiles):
        ptx_of(lambda: build(graph, tmp_path, **options), tmp_path)
    (code,) = inspect_levels(tmp_path)
    assert sum(each.uses_wgmma for each in code.values()) == 4
    assert slow_code(code) == []
