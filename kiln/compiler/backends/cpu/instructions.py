"""The processors' dot-product and matrix instructions: accumulator += left * right."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from tvm import ir, tirx

from kiln.compiler.backends.tir import operations
from kiln.compiler.backends.tir.builder import Tir, TirBuilder, vector_type
from kiln.compiler.ir.dims import Dim
from kiln.target.features import AVX512_BF16, AVX512_VNNI, AVX_VNNI, BF16, DOTPROD, I8MM, SSE4, Feature


@dataclass(frozen=True)
class Instruction:
    """Each 32-bit lane of an operand holds a `group` of neighbours along the depth."""

    name: str
    feature: Feature
    left: str
    right: str
    group: int
    intrinsics: Mapping[int, str] = field(compare=False, repr=False)  # LLVM's names, by a vector's lanes
    # From the instruction, the lanes, the accumulator and the operands, to the new accumulator.
    emit: Callable[[Instruction, int, Tir, Tir, Tir], Tir] = field(compare=False, repr=False)
    steps: int = 1  # the groups along the depth that it takes at once; a matrix instruction takes several
    saturates: bool = False  # It adds pairs of products in 16 bits.
    spare_registers: int = 1  # for the broadcast value, and what it needs on the way

    def call(self, lanes: int, result: str, *operands: Tir) -> Tir:
        return tirx.call_llvm_pure_intrin(result, f"llvm.{self.intrinsics[lanes]}", *operands)

    def parts(self, lanes: int, *words: Tir) -> list[Tir]:
        return [tirx.reinterpret(vector_type(self.right, lanes * self.group), each) for each in words]


def _accumulating(instruction: Instruction, lanes: int, accumulator: Tir, left: Tir, right: Tir) -> Tir:
    return instruction.call(lanes, f"int32x{lanes}", accumulator, *instruction.parts(lanes, left, right))


def _right_first(instruction: Instruction, lanes: int, accumulator: Tir, left: Tir, right: Tir) -> Tir:
    """Only the last operand of sdot can be one lane of a register."""
    return _accumulating(instruction, lanes, accumulator, right, left)


def _then_add(instruction: Instruction, lanes: int, accumulator: Tir, left: Tir, right: Tir) -> Tir:
    products = instruction.call(lanes, f"int32x{lanes}", *instruction.parts(lanes, left, right))
    return _fenced(lanes, operations.operate("add", "int32", [accumulator, products], lanes))


def _then_widen(_: Instruction, lanes: int, accumulator: Tir, left: Tir, right: Tir) -> Tir:
    products = widen_shorts(lanes, _short_products(lanes, left, right))
    return _fenced(lanes, operations.operate("add", "int32", [accumulator, products], lanes))


def fence(floats: Tir, lanes: int) -> Tir:
    """The same value, which LLVM cannot see into."""
    return tirx.call_llvm_pure_intrin(vector_type("float32", lanes), "llvm.arithmetic.fence", floats)


def _fenced(lanes: int, total: Tir) -> Tir:
    """Keeps LLVM from regrouping a chain of sums and running out of registers."""
    floats = tirx.reinterpret(vector_type("float32", lanes), total)
    return tirx.reinterpret(f"int32x{lanes}", fence(floats, lanes))


def _by_definition(_: Instruction, lanes: int, accumulator: Tir, left: Tir, right: Tir) -> Tir:
    return tirx.call_pure_extern(vector_type("float32", lanes), "bfloat_dot", accumulator, left, right)


def _vnni(name: str, left: str, right: str, group: int) -> list[Instruction]:
    """LLVM gives AVX-VNNI's instructions the names of AVX-512's."""
    names = {lanes: f"x86.avx512.{name}.{32 * lanes}" for lanes in (8, 16)}
    narrow = Instruction(name, AVX_VNNI, left, right, group, names, _accumulating)
    return [narrow, replace(narrow, feature=AVX512_VNNI)]


_BYTE_PAIRS = {4: "x86.ssse3.pmadd.ub.sw.128", 8: "x86.avx2.pmadd.ub.sw", 16: "x86.avx512.pmaddubs.w.512"}
_WORD_PAIRS = {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}
_PMADDUBSW = Instruction(
    "pmaddubsw", SSE4, "uint8", "int8", 4, _BYTE_PAIRS, _then_widen, saturates=True, spare_registers=3
)
_PMADDWD = Instruction("pmaddwd", SSE4, "int16", "int16", 2, _WORD_PAIRS, _then_add, spare_registers=3)
_BFLOAT_PAIRS = ("bfloat16", "bfloat16", 2)

# Of those for the same operands, the earlier is the better.
INSTRUCTIONS = (
    *_vnni("vpdpbusd", "uint8", "int8", 4),
    *_vnni("vpdpwssd", "int16", "int16", 2),
    _PMADDUBSW,
    _PMADDWD,
    Instruction(
        "vdpbf16ps", AVX512_BF16, *_BFLOAT_PAIRS, {16: "x86.avx512bf16.dpbf16ps.512"}, _by_definition
    ),
    Instruction("smmla", I8MM, "int8", "int8", 4, {4: "aarch64.neon.smmla"}, _accumulating, steps=2),
    Instruction("sdot", DOTPROD, "int8", "int8", 4, {4: "aarch64.neon.sdot"}, _right_first),
    Instruction("bfdot", BF16, *_BFLOAT_PAIRS, {4: "aarch64.neon.bfdot.v4f32.v8bf16"}, _by_definition),
)

# TVM cannot name LLVM's bfloat, so those instructions come in as LLVM's own text.
_BFLOAT_DOT = """
define <{n} x float> @bfloat_dot(<{n} x float> %old, <{n} x i32> %left, <{n} x i32> %right) alwaysinline {{
  %a = bitcast <{n} x i32> %left to <{halves} x bfloat>
  %b = bitcast <{n} x i32> %right to <{halves} x bfloat>
  %new = call <{n} x float> @llvm.{name}(<{n} x float> %old, <{halves} x bfloat> %a, <{halves} x bfloat> %b)
  ret <{n} x float> %new
}}
"""
# Nor can it write assembly. An empty piece with side effects keeps its place among the others.
_IN_ORDER = """
define <{n} x i32> @in_order(<{n} x i32> %value) alwaysinline {{
  %same = call <{n} x i32> asm sideeffect "", "=v,0"(<{n} x i32> %value)
  ret <{n} x i32> %same
}}
"""


def with_definitions(
    body: Tir, bfloat_dot: Instruction | None, byte_dot: Instruction | None, lanes: int
) -> Tir:
    """A kernel's body, with the functions that emitting these instructions calls."""
    text = _IN_ORDER.format(n=lanes) if byte_dot and byte_dot.saturates else ""
    if bfloat_dot:
        text += _BFLOAT_DOT.format(n=lanes, halves=2 * lanes, name=bfloat_dot.intrinsics[lanes])
    return tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(text), body) if text else body


def _short_products(lanes: int, left: Tir, right: Tir) -> Tir:
    return _PMADDUBSW.call(lanes, f"int16x{2 * lanes}", *_PMADDUBSW.parts(lanes, left, right))


def add_short_products(lanes: int, shorts: Tir | None, left: Tir, right: Tir) -> Tir:
    """One step of a run of the saturating instruction. A lane is two 16-bit sums until `widen_shorts`."""
    pairs = _short_products(lanes, left, right)
    if shorts is None:
        return tirx.reinterpret(f"int32x{lanes}", pairs)
    return _fenced(lanes, tirx.Add(*_PMADDWD.parts(lanes, shorts), pairs))


def add_nibble_products(lanes: int, shorts: Tir, codes: Tir, activations: Tir) -> Tir:
    """As `add_short_products`, for codes below 16.

    The steps stay in the order given. LLVM would take a row of the tile at a time, and spill the weights.
    """
    total = tirx.Add(*_PMADDWD.parts(lanes, shorts), _short_products(lanes, codes, activations))
    return tirx.call_extern(f"int32x{lanes}", "in_order", tirx.reinterpret(f"int32x{lanes}", total))


def widen_shorts(lanes: int, shorts: Tir) -> Tir:
    ones = operations.constant(1, "int16", 2 * lanes)
    return _PMADDWD.call(lanes, f"int32x{lanes}", *_PMADDWD.parts(lanes, shorts), ones)


def prefetch(code: TirBuilder, array: Tir, index: Dim) -> None:
    """Into L2. The index may lie past the array's end."""
    address = tirx.address_of(tirx.BufferLoad(array, [code.integer(index)]))
    code.emit(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, 0, 2, 1)))
