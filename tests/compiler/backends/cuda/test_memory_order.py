"""What one lane stores, another loads only after a barrier, in the PTX that nvcc's optimiser leaves."""

import numpy as np
import pytest

from kiln.compiler.support import nvcc
from tests.support import assert_compiles, build
from tests.support.graphs import cases, normal
from tests.support.ptx import SHARED, kernels_in, ptx_of, unordered_loads

pytestmark = pytest.mark.kernels

POOLED = "ReduceMean <axes = [1], keepdims = 0> (_n)"


def pooled_norm(dtype="float"):
    """The mean and the deviation leave the kernel that also reads them."""
    gain = normal(384, dtype={"float": np.float32, "float16": np.float16}[dtype])
    inputs = f"{dtype}[1, 128, 384] x, {dtype}[1, 128, 384] r"
    return cases(inputs, "_a = Add (x, r)", "_n = LayerNormalization (_a, g)", POOLED, opset=17, g=gain)


def rows_through_memory():
    """A row too long for shared memory, statistics of groups, and a row that is an output."""
    return cases(
        "float[140, 3000] x, float[140, 4, 64] y, float[140, 96] z",
        "_e = Exp (x)",
        "Softmax (_e)",
        "group = ReduceMax <axes = [2]> (y)",
        "_shifted = Sub (y, group)",
        "ReduceL2 <axes = [1, 2]> (_shifted)",
        "t = Tanh (z)",
        "LogSoftmax (t)",
        opset=17,
    )


def rows_of_a_block():
    """Warps hand each other sums through an output, and exponentials through shared memory."""
    lines = "total = ReduceSum <keepdims = 0> (x, [1])", "_p = Softmax (total)", "Mul (_p, g)"
    return cases("float[3, 4, 600] x", *lines, g=normal(600))


GRAPHS = {
    "rows_of_a_block": rows_of_a_block,
    "pooled_norm": pooled_norm,
    "pooled_norm_fp16": lambda: pooled_norm("float16"),
    "rows_through_memory": rows_through_memory,
}


def device_code(graph, folder, target="cuda-sm_90"):
    return kernels_in(ptx_of(lambda: build(graph, folder, target=target), folder))


@pytest.mark.usefixtures("needs_nvcc")
@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("target", ["cuda-sm_80", "cuda-sm_90"])
def test_no_load_passes_the_store_that_it_needs(tmp_path, name, target):
    kernels = device_code(GRAPHS[name](), tmp_path, target)
    assert {name: found for name, each in kernels.items() if (found := unordered_loads(each))} == {}
    accesses = [access for each in kernels.values() for access in each]
    assert all(access.buffers for access in accesses if access.opcode != "barrier"), "an untraced address"
    # What is only read keeps the read-only cache. Where launches overlap that is only weights.
    has_unchanging = target == "cuda-sm_80" or name != "rows_through_memory"
    assert any(".nc" in access.opcode for access in accesses) == has_unchanging


@pytest.mark.usefixtures("needs_nvcc")
def test_a_rows_statistics_are_never_loaded_back(tmp_path):
    for accesses in device_code(pooled_norm(), tmp_path).values():
        loaded, stored = (
            {buffer for each in accesses if each.opcode.startswith(kind) for buffer in each.buffers}
            for kind in ("ld", "st")
        )
        assert stored and len(loaded & stored - {SHARED}) <= 1, "only the sum of x and r goes through memory"


@pytest.mark.usefixtures("needs_nvcc")
def test_nvcc_assumes_nothing_from_types(tmp_path):
    """Kernels read floats as vectors of words, and the emulator is built with -fno-strict-aliasing."""
    source = tmp_path / "kernels.cu"
    source.write_text(
        'extern "C" __global__ void k(float *x, uint4 *y) { float a = *x; *y = uint4{}; x[9] = a + *x; }'
    )
    ptx = ptx_of(lambda: nvcc.build_fatbin(source, "sm_90", tmp_path / "kernels.fatbin"), tmp_path)
    assert [access.opcode[:2] for access in kernels_in(ptx)["k"]] == ["ld", "st", "ld", "st"]


@pytest.mark.parametrize("name", GRAPHS)
def test_values(tmp_path, cuda_device, name):
    cuda_device(lambda _: assert_compiles(GRAPHS[name](), tmp_path, target="cuda"))
