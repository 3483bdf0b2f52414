"""The emulator's wgmma: against a kernel that is right on an H100, CUTLASS's layouts, and faults to catch."""

from pathlib import Path

import numpy as np
import pytest

from kiln.base.errors import CompileError
from kiln.compiler.backends.cuda.codegen import with_headers
from kiln.compiler.link import toolchain
from kiln.compiler.support import nvcc
from tests.support.emulated_gpu import build_kernels
from tests.support.emulated_gpu.bare import DTYPES, Device, Fault, places
from tests.support.emulated_gpu.translation import OWN_CODE, translate
from tests.support.targets import resolved

pytestmark = pytest.mark.kernels

PARAMETERS = "(uint *x, uint *y, uint *z, int64_t n)"
# What gathered.cu takes from cuda_fp16.h.
HALF_PAIRS = """using half2 = emulator::Pair<half>;
inline float2 __half22float2(half2 pair) { return {float(pair.x), float(pair.y)}; }
inline half2 __floats2half2_rn(float x, float y) { return {half(x), half(y)}; }
"""
TILES = [(64, 16, 8), (64, 32, 6), (64, 64, 4), (128, 128, 3), (192, 192, 4), (128, 256, 4)]
ROWS, DEPTH = 200, 448
# Each breaks the kernel in one place: the text, what replaces it, and the fault, if it is not wrong values.
MISTAKES = {
    "no_proxy_fence": (
        'asm volatile("fence.proxy.async.shared::cta;" ::: "memory");',
        "",
        "fence.proxy.async",
    ),
    "no_fence": ('asm volatile("wgmma.fence.sync.aligned;" ::: "memory");', "", "wgmma.fence"),
    "no_commit": ('asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");', "", "in flight"),
    "slot_reused_early": ("AHEAD = STAGES - 2", "AHEAD = STAGES - 1", "overwritten"),
    "waits_too_little": ("await_multiplies<1>();", "await_multiplies<2>();", "overwritten"),
    "sums_written_early": ("await_multiplies<1>();", "await_multiplies<1>(), sums[0] = 0;", "were written"),
    "misaligned": ("descriptor(right + 32 * k)", "descriptor(right + 32 * k - 128)", "misaligned"),
    "warps_differ": ("slot + threadIdx.x / 128 * 64 * 128", "slot + threadIdx.x / 96 * 1024", "diverged"),
    "copies_not_awaited": ("await_copies<AHEAD - 1>();", "await_copies<AHEAD>();", "overwritten"),
    "sums_read_early": (
        "await_multiplies<0>(), pin(sums);\n  store<N>(sums, p, top + threadIdx.x / 128 * 64, leftmost);",
        "store<N>(sums, p, top + threadIdx.x / 128 * 64, leftmost), await_multiplies<0>();",
        None,
    ),
}


def gathered_source(folder):
    path = folder / "expanded.cpp"
    toolchain.zig_cc(
        resolved("cpu"),
        ["-E", "-P", "-x", "c++", "-std=c++17", Path(__file__).with_name("gathered.cu"), "-o", path],
    )
    declaration, _, kernel = path.read_text().partition("shared[];")

    def entry(name, space, tile):
        problem = f"(half *)x, (half *)y, (half *)y + n * {DEPTH}, (half *)z, {ROWS}, int(n), {DEPTH}"
        call = f"{space}::gathered<{str(tile)[1:-1]}>({{{problem}}})"
        return f'extern "C" __global__ void {name}{PARAMETERS} {{ {call}; }}\n'

    parts = [OWN_CODE, "\n", HALF_PAIRS, declaration, f"shared[];\nnamespace right {{{kernel}}}\n"]
    parts += [entry(f"tile_{nth}", "right", tile) for nth, tile in enumerate(TILES)]
    for name, (old, new, _) in MISTAKES.items():
        assert kernel.count(old) == 1
        parts += [
            f"namespace with_{name} {{{kernel.replace(old, new)}}}\n",
            entry(name, f"with_{name}", TILES[2]),
        ]
    return "".join(parts)


@pytest.fixture(scope="module")
def gathered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gathered")
    device = Device(folder, gathered_source(folder), "90a", buffer_bytes=1 << 19)

    def run(name, tile):
        """The results, and what they should be."""
        (height, width, slots), random = tile, np.random.default_rng(0)
        columns = 2 * width
        left, weights, bias = (
            random.integers(-2, 3, shape).astype(np.float16)
            for shape in [(ROWS, DEPTH), (columns, DEPTH), columns]
        )
        launch = {
            "blocks": -(-ROWS // height) * 2,
            "threads": 2 * height,
            "shared": slots * (height + width) * 128,
        }
        out = device.run(name, left, np.append(weights, bias), n=columns, **launch).view(np.float16)
        return out[: ROWS * columns].reshape(ROWS, -1), np.float32(left) @ np.float32(weights).T + bias

    return run


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_a_kernel_that_is_right_on_hardware_is_right_here(gathered, tile):
    np.testing.assert_array_equal(*gathered(f"tile_{TILES.index(tile)}", tile))


@pytest.mark.parametrize("name", MISTAKES)
def test_each_mistake_in_its_asynchrony_shows(gathered, name):
    if message := MISTAKES[name][2]:
        with pytest.raises(Fault, match=message):
            gathered(name, TILES[2])
    else:
        assert np.isnan(gathered(name, TILES[2])[0]).all()


# CUTLASS's (shape, stride), from cute/atom/mma_traits_sm90_gmma.hpp. These map (thread, element) to a
# column-major place in C[m, n], and by the bytes of an element in A[m, k].
COLUMNS = 128
SUMS = (4, 8, 4, 2, 2, COLUMNS // 8), (128, 1, 16, 64, 8, 512)
LEFT_REGISTERS = {
    4: ((4, 8, 4, 2, 2), (64, 1, 16, 8, 256)),
    2: ((4, 8, 4, 2, 2, 2), (128, 1, 16, 64, 8, 512)),
    1: ((4, 8, 4, 4, 2, 2), (256, 1, 16, 64, 8, 1024)),
}
TYPES = {
    "f16": ("kiln::Float16", "f16"),
    "bf16": ("kiln::Bfloat16", "bf16"),
    "tf32": ("kiln::Tfloat32<true>", "tf32"),
    "s8": ("kiln::Bytes<true>", "s8"),
    "u8": ("kiln::Bytes<false>", "s8"),
}
FORMS = {
    "shared": "kiln::start_slab<2>(multiply, sums, 0, 8192)",
    "registers": "multiply.start(sums, a[0], kiln::descriptor(8192))",
    "transposed": "kiln::start_transposed(multiply, sums, a, 8192)",
}
CASES = [(left, form) for left in TYPES for form in FORMS if form != "transposed" or "16" in left]
SHARED_BYTES = (64 + COLUMNS) * 128


def layout_kernel(left, form):
    """x is an image of shared memory, y the threads' left operands, and z their sums."""
    sum_type = "int" if left.endswith("8") else "float"
    return f"""extern "C" __global__ void {left}_{form}{PARAMETERS} {{
  kiln::Wgmma<{TYPES[left][0]}, {COLUMNS}> multiply;
  for (int i = threadIdx.x; i < {SHARED_BYTES // 4}; i += 128) ((uint *)shared_memory)[i] = x[i];
  kiln::publish_slabs();
  {sum_type} sums[{COLUMNS // 2}];
  uint a[1][4];
  memcpy(sums, z + threadIdx.x * {COLUMNS // 2}, sizeof sums), memcpy(a, y + threadIdx.x * 4, sizeof a);
  kiln::pin<{COLUMNS // 2}>(sums), kiln::pin<4>(a[0]), kiln::open_multiplies();
  {FORMS[form]};
  kiln::commit_multiplies(), kiln::await_multiplies<0>(), kiln::pin<{COLUMNS // 2}>(sums);
  memcpy(z + threadIdx.x * {COLUMNS // 2}, sums, sizeof sums);
}}
"""


LAYOUT_SOURCE = with_headers("".join(layout_kernel(*case) for case in CASES))


@pytest.fixture(scope="module")
def device(tmp_path_factory):
    return Device(tmp_path_factory.mktemp("layouts"), LAYOUT_SOURCE, "90a", buffer_bytes=1 << 16)


def place_in_shared(image, start, matrix, is_transposed):
    """By the canonical layouts of CUTLASS's make_gmma_desc for LayoutType::B128, in elements."""
    (count, _), size = matrix.shape, matrix.itemsize
    t, stride, leading = 16 // size, 1024 // size, 2048 // size
    layout = (
        ((t, 8, count // 64, 8, 2), (1, t, leading, 8 * t, stride))
        if is_transposed
        else ((8, count // 8, t, 2), (8 * t, stride, 1, t))
    )
    addresses = start + size * places(layout, count)
    image.view(matrix.dtype)[(addresses ^ (addresses >> 3 & 0x70)) // size] = matrix  # Swizzle<3, 4, 3>


@pytest.mark.parametrize(("left", "form"), CASES)
def test_every_form_has_the_layouts_of_cutlass(device, left, form):
    random, size = np.random.default_rng(0), np.dtype(DTYPES[left]).itemsize
    a, b, c = (
        random.integers(-128, 128, shape).astype(dtype)
        for shape, dtype in [
            ((64, 32 // size), DTYPES[left]),
            ((COLUMNS, 32 // size), DTYPES[TYPES[left][1]]),
            ((64, COLUMNS), np.int32 if size == 1 else np.float32),
        ]
    )
    expected = a.astype(float) @ b.astype(float).T + c
    if left == "tf32":  # The instruction drops these bits.
        a, b = (each.view(np.uint32) | np.uint32(0x1FFF) for each in (a, b))
    image, at = np.full(SHARED_BYTES, 0xFF, np.uint8), places(SUMS, 128)
    place_in_shared(image, 8192, b, form == "transposed")
    if form == "shared":
        place_in_shared(image, 0, a, False)
    registers = a.ravel("F")[places(LEFT_REGISTERS[size], 128)]
    sums = device.run(f"{left}_{form}", image, registers, c.ravel("F")[at], threads=128, shared=SHARED_BYTES)
    np.testing.assert_array_equal(sums.view(c.dtype)[: c.size].reshape(128, -1), expected.ravel("F")[at])


@pytest.mark.usefixtures("needs_nvcc")
def test_nvcc_takes_every_form(tmp_path):
    (tmp_path / "forms.cu").write_text(f"#include <stdint.h>\n{LAYOUT_SOURCE}")
    nvcc.build_fatbin(tmp_path / "forms.cu", "sm_90a", tmp_path / "forms.fatbin")
    built = (tmp_path / "forms.fatbin").read_bytes()
    assert all(f"{left}_{form}".encode() in built for left, form in CASES)


def test_wgmma_needs_sm_90a_and_aligned_shared_memory(device):
    with pytest.raises(CompileError, match="lacks the instruction"):
        build_kernels(device.folder, with_headers(layout_kernel(*CASES[0])), 90)
    with pytest.raises(ValueError, match="aligned to 1,024"):
        translate(LAYOUT_SOURCE.replace("__align__(1024)", "__align__(128)"), "90a")
