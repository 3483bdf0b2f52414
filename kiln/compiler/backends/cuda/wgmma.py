"""Hopper's matrix instruction, for `warpgroup.cuh`. It names each accumulator, so each shape is written out.

The forms are those of `wgmma.mma_async` in the PTX manual.
"""

from __future__ import annotations

import re

from kiln.compiler.backends.cuda.architecture import WARP
from kiln.compiler.backends.cuda.instructions import FMA, Instruction
from kiln.compiler.fusion.tuning import Tuning

WARPGROUP = 4 * WARP
WARPGROUP_ROWS = 64
# By C++ type: the depth and the types of the sums and the operands.
_SUFFIXES = {
    "kiln::Float16": "k16.f32.f16.f16",
    "kiln::Bfloat16": "k16.f32.bf16.bf16",
    "kiln::Tfloat32<false>": "k8.f32.tf32.tf32",
    "kiln::Tfloat32<true>": "k8.f32.tf32.tf32",
    "kiln::Bytes<true>": "k32.s32.s8.s8",
    "kiln::Bytes<false>": "k32.s32.u8.s8",
}


def has_wgmma(instruction: Instruction, tuning: Tuning) -> bool:
    return tuning.target.has_wgmma and "wgmma" not in tuning.disabled_passes and instruction != FMA


def wgmma_type(instruction: Instruction, columns: int) -> str:
    """In C++. `columns` is a multiple of 16, up to 256."""
    return f"kiln::Wgmma<{instruction.name}, {columns}>"


def wgmma_definitions(source: str) -> str:
    """Of each `wgmma_type` that the source names."""
    named = sorted(set(re.findall(r"kiln::Wgmma<([\w:<>]+), (\d+)>", source)))
    return "".join(_definition(operands, int(columns)) for operands, columns in named)


def _definition(operands: str, columns: int) -> str:
    suffix, count = _SUFFIXES[operands], columns // 2
    sum_type, constraint = ("int", "r") if ".s32" in suffix else ("float", "f")
    sums = ", ".join(f"%{nth}" for nth in range(count))
    outputs = ", ".join(f'"+{constraint}"(d[{nth}])' for nth in range(count))

    def start(in_registers: bool) -> str:
        inputs = [f'"r"(a[{nth}])' for nth in range(4)] if in_registers else ['"l"(a)']
        left = ", ".join(f"%{count + nth}" for nth in range(len(inputs)))
        right = count + len(inputs)
        # It adds to the sums, negates neither float operand, and transposes at most the right one.
        flags = ["1"] * (1 if sum_type == "int" else 3)
        inputs.append('"l"(b)')
        if transposes := suffix.startswith("k16"):
            flags += ["0"] * (not in_registers) + [f"%{right + 1}"]
            inputs.append('"n"(int(IS_TRANSPOSED))')
        parameter, left = ("const Word (&a)[4]", f"{{{left}}}") if in_registers else ("Descriptor a", left)
        return (
            f"  {'template <bool IS_TRANSPOSED = false> ' * transposes}"
            f"static KILN_INLINE void start({sum_type} *d, {parameter}, Descriptor b) {{\n"
            f'    asm volatile("wgmma.mma_async.sync.aligned.m64n{columns}{suffix} "\n'
            f'                 "{{{sums}}}, {left}, %{right}, {", ".join(flags)};"\n'
            f"                 : {outputs}\n"
            f"                 : {', '.join(inputs)});\n"
            "  }\n"
        )

    return (
        f"namespace kiln {{\ntemplate <> struct Wgmma<{operands}, {columns}> {{\n"
        f"  using Operands = {operands};\n  static constexpr int COLUMNS = {columns};\n"
        f"{start(False)}{start(True)}}};\n}}\n"
    )
