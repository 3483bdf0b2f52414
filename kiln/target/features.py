"""What a processor may have, and the levels that name sets of such features."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Feature:
    name: str  # runtime/core/plan.h has the same, in capitals
    flags: str = ""  # in /proc/cpuinfo
    dot_products: str = ""  # the precision that it adds them for, if it adds nothing else


SSE4 = Feature("sse4", "cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3")
AVX2 = Feature("avx2", "abm avx avx2 bmi1 bmi2 f16c fma movbe xsave")
AVX_VNNI = Feature("avx_vnni", "avx_vnni", "int8")
AVX512 = Feature("avx512", "avx512bw avx512cd avx512dq avx512f avx512vl")
AVX512_VNNI = Feature("avx512_vnni", "avx512_vnni", "int8")
AVX512_BF16 = Feature("avx512_bf16", "avx512_bf16", "bf16")
NEON = Feature("neon")
DOTPROD = Feature("dotprod", "asimddp", "int8")
I8MM = Feature("i8mm", "i8mm", "int8")
BF16 = Feature("bf16", "bf16", "bf16")
WGMMA = Feature("wgmma")  # Hopper's matrix instruction, which later GPUs lack

# Of those that a host runs, the later one is the better.
LEVELS = {
    "x86-64-v2": (SSE4,),
    "x86-64-v3": (SSE4, AVX2),
    "x86-64-v3-vnni": (SSE4, AVX2, AVX_VNNI),
    "x86-64-v4": (SSE4, AVX2, AVX512),
    "x86-64-v4-vnni": (SSE4, AVX2, AVX512, AVX512_VNNI),
    "x86-64-v4-bf16": (SSE4, AVX2, AVX512, AVX512_VNNI, AVX512_BF16),
    "aarch64": (NEON,),
    "aarch64-dotprod": (NEON, DOTPROD),
    "aarch64-i8mm": (NEON, DOTPROD, I8MM),
    "aarch64-bf16": (NEON, DOTPROD, I8MM, BF16),
}
GPU_ARCHITECTURES = (75, 80, 86, 87, 88, 89, 90, 100, 103, 107, 110, 120, 121)  # those of CUDA 13
