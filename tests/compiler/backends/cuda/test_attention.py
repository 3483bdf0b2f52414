"""Attention's tiles, splits and windows on the GPU. KERNEL_EXAMPLES=20 runs a longer search."""

import os

import numpy as np
import pytest

from benchmarks.gpu.device_code import inspect_ptx
from kiln.compiler.frontend.ort.sessions import open_session
from kiln.compiler.fusion.tuning import Variant
from tests.support import build
from tests.support.attention_spellings import SPELLINGS
from tests.support.emulated_gpu import emulated
from tests.support.graphs import cases, normal
from tests.support.ptx import ptx_of
from tests.support.seeds import seeds

pytestmark = pytest.mark.kernels

EXAMPLES = int(os.environ.get("KERNEL_EXAMPLES", "1"))
HINTS = "m=1..100..700, n=1..100..700"


def attention(attributes="", depth=64, width=64, dtype="float16", opset=23):
    inputs = f"{dtype}[1, 2, m, {depth}] q, {dtype}[1, 1, n, {depth}] k, {dtype}[1, 1, n, {width}] v"
    return cases(inputs, f"Attention {attributes} (q, k, v)", opset=opset)


def assert_attends(built, queries, keys, depth=64, width=64, dtype=np.float16, unit=2**-11):
    """Operands that every precision holds exactly leave only the rounding of the weights and the results."""
    shapes = {"q": (2, queries, depth), "k": (1, keys, depth), "v": (1, keys, width)}
    feeds = {
        x: (np.round(4 * normal(1, *shape, seed=ord(x))) / 4).astype(dtype) for x, shape in shapes.items()
    }
    (ours,), (theirs,) = built.run(feeds), open_session(built.original, exact=True).run(None, feeds)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=4 * unit * abs(theirs).max())


@pytest.mark.parametrize(
    ("depth", "width", "precision"), [(40, 24, "fp16"), (64, 64, "bf16"), (128, 136, "fp16")]
)
def test_wgmma_at_random_sizes_and_tiles(tmp_path, cuda_device, depth, width, precision):
    def test(counter):
        for seed in seeds(depth, depth + EXAMPLES):
            rng = np.random.default_rng(seed)
            variant = Variant(tile=int(rng.integers(6)), block_scale=float(rng.choice([1, 1.5])))
            graph = attention(f"<is_causal = {seed // 8 % 2}>", depth, width, "float")
            built = build(graph, tmp_path, hints=HINTS, target="cuda", precision=precision, variant=variant)
            unit = 2**-8 if precision == "bf16" else 2**-11
            for sizes in ((1, 1), (int(rng.integers(65, 100)), int(rng.integers(129, 300)))):
                assert_attends(built, *sizes, depth, width, np.float32, unit)
        if counter:
            assert counter("wgmma_instructions") > 0 == counter("mma_instructions")

    cuda_device(test, 90)


@pytest.mark.usefixtures("needs_nvcc")
def test_wgmma_neither_spills_nor_is_serialised(tmp_path):
    graph, variant = attention("<is_causal = 1>"), Variant(tile=1)  # with the fewest registers to spare
    ptx_of(lambda: build(graph, tmp_path, hints=HINTS, target="cuda-sm_90", variant=variant), tmp_path)
    (ptx,) = (path for path in tmp_path.glob("*.ptx") if "wgmma" in path.read_text())
    (kernel,) = (each for each in inspect_ptx(ptx).values() if each.mma_types)
    assert not kernel.spilled_bytes and not kernel.wgmma_notes


@pytest.mark.parametrize(
    ("attributes", "opset", "tile", "share"),
    [("<is_causal = 1>", 23, 1, 0.8), ("<left_window_size = 20, right_window_size = 9>", 25, 0, 0.5)],
)
def test_blocks_that_a_mask_hides_are_skipped(tmp_path, attributes, opset, tile, share):
    def test(counter):
        graph = attention(attributes, 16, 16, opset=opset)
        built = build(graph, tmp_path, hints=HINTS, target="cuda", variant=Variant(tile=tile))
        assert built.families == ["attention"]  # in the model's float16, with no conversion
        assert_attends(built, 384, 384, 16, 16)
        every_product = 2 * 384 * 384 * (16 + 16) // (16 * 8 * 16)
        assert 0 < counter("mma_instructions") < share * every_product

    emulated(tmp_path, test)


def test_masks_that_compare_positions_in_any_way(tmp_path, cuda_device):
    """As exporters spell them: one replaces the scores, and one is added."""
    graph = cases(
        "float[m, 16] q, float[n, 16] k, float[n, 16] v, int64[1] reach",
        *("_qs = Shape (q)", "_ks = Shape (k)", "_m = Gather (_qs, zero)", "_n = Gather (_ks, zero)"),
        *("_i = Range (zero, _m, one)", "_rows = Unsqueeze (_i, [1])", "_keys = Range (zero, _n, one)"),
        *(
            "_lag = Sub (_rows, _keys)",
            "_ahead = Greater (_keys, _rows)",
            "_near = LessOrEqual (_lag, reach)",
        ),
        *("_kt = Transpose (k)", "_s = MatMul (q, _kt)", "_bias = Where (_near, 0.0, hidden)"),
        *("_sum = Add (_s, _bias)", "_masked = Where (_ahead, hidden, _sum)"),
        *("_p = Softmax (_masked)", "MatMul (_p, v)"),
        zero=np.int64(0),
        one=np.int64(1),
        hidden=np.float32(-np.inf),
    )

    def test(counter):
        built, copied = build(graph, tmp_path, hints=HINTS, target="cuda"), []
        feeds = {name: normal(200, 16, seed=ord(name)) for name in "qkv"}
        for reach in (0, 5, 1000):
            built.assert_matches(feeds | {"reach": np.array([reach])})
            copied.append(counter and counter("copied_chunks") - sum(copied))
        every_key = 200 * 4 * (1 + 2 * 4)  # Four blocks of queries each read every key and value.
        assert not counter or copied[0] < copied[1] < copied[2] < every_key

    cuda_device(test)


@pytest.mark.parametrize("name", ["bias with NaN", "bias with NaN, guarded", "ONNX, grouped and masked"])
def test_few_queries_split_their_keys(tmp_path, cuda_device, name):
    def test(_):
        spelling = SPELLINGS[name]
        built = build(spelling.model, tmp_path, hints="b=1..1..2, m=1..2..90, n=1..800..900", target="cuda")
        assert built.families == ["attention", "reduce"]
        built.assert_matches(*(spelling.feeds(*sizes) for sizes in ((2, 5, 203), (1, 70, 17), (1, 1, 1))))

    cuda_device(test)
