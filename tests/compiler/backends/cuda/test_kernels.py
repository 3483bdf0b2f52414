"""CUDA kernels equal ORT, at ragged sizes. KERNEL_EXAMPLES=20 runs a longer search."""

import os

import numpy as np
import pytest

from kiln.compiler.frontend.ort.sessions import open_session
from kiln.compiler.fusion.tuning import Variant
from kiln.compiler.support import nvcc
from kiln.target import Target, can_run
from kiln.target.gpu import host_gpu
from tests.support import build
from tests.support.attention_spellings import SPELLINGS
from tests.support.graphs import SPECIAL, cases, every_pair, normal
from tests.support.quantized_networks import integer_convolutions, integer_matmuls
from tests.support.random_kernels import convolution, matmul, views_and_reductions
from tests.support.seeds import seeds

pytestmark = pytest.mark.kernels

EXAMPLES = int(os.environ.get("KERNEL_EXAMPLES", "1"))
PATHS = [(80, "fp32"), (80, "tf32"), (80, "fp16"), (90, "bf16"), (75, "fp16")]
# Half a unit in the last place of the operands.
ROUNDING = {"fp32": 2**-24, "tf32": 2**-11, "fp16": 2**-11, "bf16": 2**-8}


def small_integers(*shape, seed=0):
    """These and their sums are exact in every precision, so narrow kernels are held to fp32's tolerance."""
    return np.round(normal(*shape, seed=seed) / 2)


@pytest.fixture
def on_device(cuda_device):
    """Calls test(counter, target). A later GPU runs the architecture's own kernels, if its driver can."""

    def run(test, architecture=None):
        def checked(counter):
            named = f"cuda-sm_{architecture}"
            test(counter, named if architecture and can_run(Target.named(named), nvcc.toolkit()) else "cuda")
            if counter:
                assert host_gpu().architecture == (architecture or 80)
                assert counter("bank_conflicts") == 0

        cuda_device(checked, architecture)

    return run


def assert_equal_on_cuda(tmp_path, target, graph, feeds, hints=None, **options):
    built = build(graph, tmp_path, hints=hints, target=target, **options)
    for each in feeds:
        built.assert_matches(each)
    return built


@pytest.mark.parametrize(("architecture", "precision"), PATHS)
def test_products_at_random_sizes_tiles_and_splits(tmp_path, on_device, architecture, precision):
    def test(counter, target):
        first = 1000 * PATHS.index((architecture, precision))
        for seed in seeds(first, first + EXAMPLES):
            for kind in (matmul, convolution):
                rng = np.random.default_rng([seed, len(kind.__name__)])
                variant = Variant(0, int(rng.integers(10)), *rng.choice([0.3, 1.0, 3.0], 2).tolist())
                assert_equal_on_cuda(
                    tmp_path, target, *kind(seed, small_integers), precision=precision, variant=variant
                )
        if counter:
            assert (counter("mma_instructions") + counter("wgmma_instructions") > 0) == (precision != "fp32")

    on_device(test, architecture)


@pytest.mark.parametrize("architecture", [75, 80])
def test_integer_sums_are_exact(tmp_path, on_device, architecture):
    def test(counter, target):
        for network in (integer_matmuls, integer_convolutions):
            assert_equal_on_cuda(tmp_path, target, *network())
        if counter:
            assert counter("mma_instructions") > 0

    on_device(test, architecture)


@pytest.mark.parametrize(
    ("architecture", "precision", "name"),
    [
        (80, "fp32", "bias with NaN"),
        (80, "tf32", "ONNX, grouped and masked"),
        (80, "fp16", "exported"),
        (90, "bf16", "bias with NaN, guarded"),
        (75, "fp16", "additive mask and epilogue"),
    ]
    if EXAMPLES == 1
    else [(*path, name) for path in PATHS for name in SPELLINGS],
)
def test_attention_is_one_kernel(tmp_path, on_device, architecture, precision, name):
    spelling = SPELLINGS[name]

    def test(counter, target):
        built = build(spelling.model, tmp_path, hints=spelling.hints, target=target, precision=precision)
        assert built.families.count("attention") == 1
        for feeds in spelling.every_feed():
            if precision == "fp32":
                built.assert_matches(feeds)
                continue
            # Operands that the precision holds exactly leave only the rounding of what kernels make.
            feeds |= {key: np.round(4 * feeds[key]) / 4 for key in "qkv" if key in feeds}
            (ours,), (theirs,) = built.run(feeds), open_session(built.original, exact=True).run(None, feeds)
            unit = max(ROUNDING[precision], np.finfo(theirs.dtype).eps / 2)
            np.testing.assert_allclose(
                ours, theirs, rtol=0, atol=4 * unit * np.nanmax(abs(theirs), initial=1)
            )

    on_device(test, architecture)


def test_rows_and_element_wise_kernels(tmp_path, on_device):
    long = cases(
        "float[n, 1000] x", "ReduceMax (x)", "ReduceMean (x)", "_flat = Reshape (x, [-1])", "Softmax (_flat)"
    )

    def test(counter, target):
        for seed in seeds(0, 2 * EXAMPLES):
            assert_equal_on_cuda(tmp_path, target, *views_and_reductions(seed))
        assert_equal_on_cuda(
            tmp_path, target, long, [{"x": normal(n, 1000)} for n in (9, 1, 20)], "n=1..9..20"
        )

    on_device(test)


def test_maxima_and_minima_pass_nan_on(tmp_path, on_device):
    graph = cases(
        "float[225] x, float[225] y, float[1, 3, 40] z", "Max (x, y)", "Min (x, y)", "GlobalMaxPool (z)"
    )
    z = normal(1, 3, 40)
    z[0, 0, 0] = z[0, 1, 39] = np.nan
    feeds = every_pair(SPECIAL, np.float32) | {"z": z}

    def test(counter, target):
        expected = (
            np.maximum(feeds["x"], feeds["y"]),
            np.minimum(feeds["x"], feeds["y"]),
            z.max(2, keepdims=True),
        )
        for ours, theirs in zip(build(graph, tmp_path, target=target).run(feeds), expected, strict=True):
            np.testing.assert_array_equal(ours, theirs)

    on_device(test)


def test_an_encoder_keeps_its_activations_narrow_and_shares_launches(tmp_path, on_device):
    spelling = SPELLINGS["exported"]

    def test(counter, target):
        wide, narrow = (
            build(spelling.model, tmp_path, hints=spelling.hints, target=target, precision=precision)
            for precision in ("tf32", "fp16")
        )
        # Keys and values are projected in one launch, and only the two inputs are converted.
        assert sorted(wide.families) == ["attention", *["matmul"] * 3]
        assert sorted(narrow.families) == ["attention", *["map"] * 2, *["matmul"] * 3]
        wide_bytes, narrow_bytes = (each.kernels[-2].traffic for each in (wide, narrow))
        assert narrow_bytes < 0.55 * wide_bytes

    on_device(test, 80)


def test_the_plain_schedule_uses_no_special_instruction(tmp_path, on_device):
    def test(counter, target):
        for kind in (matmul, convolution):
            assert_equal_on_cuda(
                tmp_path, target, *kind(5, small_integers), precision="fp16", disable_passes=["tensor_cores"]
            )
        if counter:
            assert counter("mma_instructions") == 0

    on_device(test)
