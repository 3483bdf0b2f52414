"""The emulated GPU itself: its layouts against CUTLASS's, and the faults that it must catch."""

import ml_dtypes
import numpy as np
import pytest

from kiln.base.errors import CompileError
from tests.support.emulated_gpu import build_kernels
from tests.support.emulated_gpu.bare import DTYPES, Device, Fault, places
from tests.support.emulated_gpu.translation import OWN_CODE, translate

# The emulator follows the PTX manual. These are CUTLASS's (shape, stride) for the same fragments, from
# cute/atom/mma_traits_sm80.hpp. They map (lane, element) to a column-major place in A[m, k], B[n, k]
# or C[m, n].
SUMS_16X8 = (4, 8, 2, 2), (32, 1, 16, 8)
PAIRS_8X8 = (4, 8, 2), (16, 1, 8)
BYTES_8X16 = (4, 8, 4), (32, 1, 8)
HALVES = ((4, 8, 2, 2, 2), (32, 1, 16, 8, 128)), ((4, 8, 2, 2), (16, 1, 8, 64)), SUMS_16X8
BYTES = ((4, 8, 4, 2, 2), (64, 1, 16, 8, 256)), ((4, 8, 4, 2), (32, 1, 8, 128)), SUMS_16X8
FRAGMENTS = {
    ("m16n8k16", "f16", "f16"): HALVES,
    ("m16n8k16", "bf16", "bf16"): HALVES,
    ("m16n8k8", "f16", "f16"): (SUMS_16X8, PAIRS_8X8, SUMS_16X8),
    ("m16n8k8", "tf32", "tf32"): (((4, 8, 2, 2), (16, 1, 8, 64)), ((4, 8, 2), (8, 1, 32)), SUMS_16X8),
    ("m16n8k32", "s8", "s8"): BYTES,
    ("m16n8k32", "u8", "s8"): BYTES,
    ("m8n8k16", "s8", "s8"): (BYTES_8X16, BYTES_8X16, PAIRS_8X8),
    ("m8n8k16", "u8", "s8"): (BYTES_8X16, BYTES_8X16, PAIRS_8X8),
}
# From copy_traits_sm75.hpp: (lane, bit) to a bit of the rows, where lane i gave the address of row i.
LOADED_BITS = {
    "": ((32, 32, 4), (32, 1, 1024)),
    ".trans": ((4, 8, 16, 2, 4), (256, 16, 1, 128, 1024)),
}


def mma_kernel(shape, left, right):
    a, b, c = (places(layout).shape[1] for layout in FRAGMENTS[shape, left, right])
    a, b = (count * np.dtype(DTYPES[left]).itemsize // 4 for count in (a, b))
    sums, constraint, c_type = ("s32", "r", "int") if right == "s8" else ("f32", "f", "float")
    numbers = iter(range(a + b + c))
    # B is bound before A, so the translation has to follow the numbers.
    c_text, b_text, a_text = (", ".join(f"%{next(numbers)}" for _ in range(n)) for n in (c, b, a))
    outputs = ", ".join(f'"+{constraint}"((({c_type} *)z)[t * {c} + {i}])' for i in range(c))
    inputs = ", ".join(f'"r"({name}[t * {n} + {i}])' for name, n in (("y", b), ("x", a)) for i in range(n))
    return f"""asm volatile("mma.sync.aligned.{shape}.row.col.{sums}.{left}.{right}.{sums} "
        "{{{c_text}}}, {{{a_text}}}, {{{b_text}}}, {{{c_text}}};\\n" : {outputs} : {inputs});"""


def ldmatrix_kernel(suffix):
    return f"""((uint4 *)(shared_memory + t * n))[0] = ((uint4 *)x)[t]; __syncwarp();
        asm("ldmatrix.sync.aligned.m8n8.x4{suffix}.shared.b16 {{%0, %1, %2, %3}}, [%4];"
            : "=r"(z[4 * t]), "=r"(z[4 * t + 1]), "=r"(z[4 * t + 2]), "=r"(z[4 * t + 3])
            : "r"(at(t * n)));"""


HELPERS = f"""#include <a preamble that is dropped>
{OWN_CODE}
extern __shared__ __align__(128) unsigned char shared_memory[];
__device__ __forceinline__ uint at(int byte) {{ return __cvta_generic_to_shared(shared_memory + byte); }}
__device__ __forceinline__ void copy(int to, const void *from, int size) {{
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(at(to)), "l"(from), "r"(size)
               : "memory");
  asm volatile("cp.async.commit_group;");
}}
template <int N> __device__ void wait() {{ asm volatile("cp.async.wait_group %0;" :: "n"(N)); }}
"""
KERNELS = {
    **{"_".join(key): mma_kernel(*key) for key in FRAGMENTS},
    "load": ldmatrix_kernel(""),
    "load_trans": ldmatrix_kernel(".trans"),
    "load_at": """asm("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(z[t]) : "r"(at(n)));""",
    "pipeline": """copy(16 * t, x + 4 * t, 16); copy(512 + 16 * t, nullptr, 0);
        for (int step = 0; step < 3; step++) {
          if (step == 1) wait<1>();
          if (step == 2) wait<0>();
          for (int i = 0; i < 2; i++)
            ((uint4 *)z)[(2 * step + i) * 32 + t] = ((uint4 *)shared_memory)[32 * i + t];
        }""",
    "copy_from": "copy(16 * t, (char *)x + n, 16);",
    "copy_to": "copy(n * t, x, 16);",
    "reverse": """__shared__ alignas(16) uint kept[1024]; kept[t] = x[t];
        if (n == 1) __syncwarp();
        if (n == 2) __syncthreads();
        z[blockIdx.x * blockDim.x + t] = kept[blockDim.x - 1 - t];""",
    "fresh": "uint *s = (uint *)shared_memory; z[blockIdx.x * 32 + t] = s[t]; s[t] = 0;",
    "shuffles": "z[t] = __shfl_xor_sync(~0u, x[t], 5); z[64 + t] = __shfl_sync(~0u, x[t], 1, 4);",
    "convert": """float v = __uint_as_float(x[t]); ushort h, b; float power;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(v));
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(b) : "f"(v));
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(z[64 + t]) : "f"(v), "f"(0.f));
        asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(z[96 + t]) : "f"(v), "f"(0.f));
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(z[128 + t]) : "f"(v));
        asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(v));
        z[t] = h, z[32 + t] = b, z[160 + t] = __float_as_uint(power);
        z[192 + t] = __float_as_uint(max(v, NAN));""",
    "diverge": "if (t < n) z[t] = __shfl_xor_sync(~0u, t, 1);",
    "deadlock": "if (t < n) __syncthreads();\n else __syncthreads();",
    "store_shared": "shared_memory[n] = 0;",
    "load_shared": "z[t] = shared_memory[n];",
    "load_16": "uint4 v = *(uint4 *)((char *)x + n); z[t] = v.x;",
    "assign_16": "*(float4 *)z = *(float4 *)((char *)x + n);",
    "store_8": "*(float2 *)((char *)z + n) = make_float2(1, 2);",
}


def source_of(kernels):
    parameters = "uint *__restrict__ x, uint *__restrict__ y, uint *__restrict__ z, int64_t n"
    return HELPERS + "".join(
        f'extern "C" __global__ void {name}({parameters}) {{\nint t = threadIdx.x;\n{body}\n}}\n'
        for name, body in kernels.items()
    )


@pytest.fixture(scope="module")
def device(tmp_path_factory):
    return Device(tmp_path_factory.mktemp("emulator"), source_of(KERNELS), 80)


WORDS = np.random.default_rng(0).integers(0, 2**32 - 1, 1024, np.uint32)


@pytest.mark.parametrize("key", FRAGMENTS, ids="_".join)
def test_mma_has_the_fragments_of_cutlass(device, key):
    random = np.random.default_rng(0)
    layouts = [places(layout) for layout in FRAGMENTS[key]]
    dtypes = DTYPES[key[1]], DTYPES[key[2]], np.int32 if key[2] == "s8" else np.float32
    a, b, c = (
        random.integers(-128, 128, at.size).astype(dtype) for at, dtype in zip(layouts, dtypes, strict=True)
    )
    depth = b.size // 8
    expected = b.reshape(depth, 8).T.astype(float) @ a.reshape(depth, -1).astype(float) + c.reshape(8, -1)
    if key[1] == "tf32":
        a, b = a.view(np.uint32) | 0x1FFF * (a != 0).astype(np.uint32), b.view(np.uint32)
    before = device.counter("mma_instructions")
    sums = device.run("_".join(key), a[layouts[0]], b[layouts[1]], c[layouts[2]]).view(c.dtype)[: c.size]
    np.testing.assert_array_equal(sums.reshape(32, -1), expected.ravel()[layouts[2]])
    assert device.counter("mma_instructions") == before + 1


@pytest.mark.parametrize("suffix", LOADED_BITS)
@pytest.mark.parametrize(("row_bytes", "conflicts"), [(16, 0), (48, 0), (32, 4 * 4), (128, 4 * 7)])
def test_ldmatrix_has_the_layout_of_cutlass_and_counts_bank_conflicts(device, suffix, row_bytes, conflicts):
    before = device.counter("bank_conflicts")
    loaded = device.run("load" + suffix.replace(".", "_"), WORDS, n=row_bytes)[:128]
    given, got = (np.unpackbits(words.view(np.uint8), bitorder="little") for words in (WORDS, loaded))
    np.testing.assert_array_equal(got.reshape(32, -1), given[places(LOADED_BITS[suffix])])
    assert device.counter("bank_conflicts") - before == conflicts


def test_copies_land_only_when_waited_for(device):
    before = device.counter("bank_conflicts")
    seen = device.run("pipeline", WORDS)[: 6 * 128].reshape(6, 128)
    data, poison, zeros = WORDS[:128], np.full(128, 2**32 - 1), np.zeros(128)
    np.testing.assert_array_equal(seen, [poison, poison, data, poison, data, zeros])
    assert device.counter("bank_conflicts") == before
    device.run("copy_to", n=128)
    assert device.counter("bank_conflicts") == before + 4 * 7


@pytest.mark.parametrize(
    ("threads", "barrier", "right"),
    [(32, 0, False), (32, 1, True), (96, 1, False), (96, 2, True), (1024, 2, True)],
)
def test_a_missing_barrier_shows_in_every_block(device, threads, barrier, right):
    blocks = device.run("reverse", WORDS, n=barrier, blocks=3, threads=threads)[: 3 * threads].reshape(3, -1)
    assert (blocks == WORDS[:threads][::-1]).all(axis=1).tolist() == [right] * 3


def test_each_block_starts_with_nan_in_shared_memory(device):
    assert np.isnan(device.run("fresh", blocks=2)[:64].view(np.float32)).all()


def test_shuffles_stay_within_their_warp(device):
    lanes = np.arange(64)
    np.testing.assert_array_equal(
        device.run("shuffles", WORDS, threads=64)[:128], WORDS[np.r_[lanes ^ 5, lanes // 4 * 4 + 1]]
    )


def test_conversions_round_as_ptx_says(device):
    ties = [1 + 2**-11, -1 - 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 2**-25, -130, -np.inf]
    x = np.float32([*ties, *np.random.default_rng(0).normal(0, 9, 24)])
    half, brain, half_high, brain_low, tf32, power, largest = device.run("convert", x)[:224].reshape(7, 32)
    np.testing.assert_array_equal([half, half_high >> 16], [x.astype(np.float16).view(np.uint16)] * 2)
    np.testing.assert_array_equal([brain, brain_low], [x.astype(ml_dtypes.bfloat16).view(np.uint16)] * 2)
    fraction, exponent = np.frexp(x.astype(float))
    rounded = np.ldexp(np.trunc(fraction * 2**11 + np.copysign(0.5, x)), exponent - 11)
    np.testing.assert_array_equal(tf32.view(np.float32), rounded)
    np.testing.assert_allclose(power.view(np.float32), np.where(x < -126, 0, np.exp2(x)), rtol=1e-6)
    np.testing.assert_array_equal(largest.view(np.float32), x)


@pytest.mark.parametrize(
    ("kernel", "good", "bad", "message"),
    [
        ("diverge", 32, 16, "diverged"),
        ("deadlock", 64, 32, "deadlock"),
        ("store_shared", 4063, 4064, "outside shared"),
        ("store_shared", 0, -1, "outside shared"),
        ("load_shared", 4063, 4096, "outside shared"),
        ("load_16", 16, 8, "misaligned"),
        ("assign_16", 16, 8, "misaligned"),
        ("store_8", 8, 4, "misaligned"),
        ("load_at", 16, 8, "misaligned"),
        ("load_at", 4048, 4064, "outside shared"),
        ("copy_to", 16, 8, "misaligned"),
        ("copy_from", 16, 8, "misaligned"),
        ("copy_from", 2**14 - 16, 2**14, "outside device"),
    ],
)
def test_faults_end_the_launch(device, kernel, good, bad, message):
    with pytest.raises(Fault, match=message):
        device.run(kernel, n=bad, threads=64, shared=4064)
    device.run(kernel, n=good, threads=64, shared=4064)


def test_an_instruction_must_exist_on_the_architecture(device):
    guarded = "\n#if __CUDA_ARCH__ >= 800\nwait<0>();\n#endif"
    build_kernels(device.folder, source_of({"guarded": guarded}), 75)
    with pytest.raises(CompileError, match="lacks the instruction"):
        build_kernels(device.folder, source_of({"unguarded": "wait<0>();"}), 75)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ('asm("sin.approx.f32 %0, %1;" : "=f"(a) : "f"(b));', "does not know"),
        ('asm("cvt.rn.f16x2.f32 %0, %1;" : "=r"(a) : "f"(b));', "does not have the operands"),
        ('asm("cvt.rn.f16.f32 %0, %1;" : "=r"(a) : "f"(b));', "cannot write %0"),
        ('asm("ex2.approx.ftz.f32 %0, %0;" : "=f"(a));', "cannot read %0"),
        ("asm(TEXT);", "cannot parse"),
    ],
)
def test_ptx_that_the_emulator_cannot_run_is_refused(statement, message):
    with pytest.raises(ValueError, match=message):
        translate(source_of({"kernel": statement}), 80)
