"""One step of a contraction, in each processor's instructions: sums += left * right."""

from __future__ import annotations

from tvm import ir, tirx

from kiln.compiler.backends.cpu.machine import Machine
from kiln.compiler.backends.cpu.matmul.products import Product
from kiln.compiler.backends.tir import operations
from kiln.compiler.backends.tir.builder import Tir, TirBuilder, vector_type
from kiln.compiler.ir.dims import Dim

# By the lanes of a vector.
_MULTIPLY_BYTES = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
_MULTIPLY_PAIRS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}

# TVM cannot name LLVM's bfloat, so this instruction comes in as LLVM's own text.
_BFLOAT_DOT = """
define <{n} x float> @bfloat_dot(<{n} x float> %sums, <{n} x i32> %left, <{n} x i32> %right) alwaysinline {{
  %a = bitcast <{n} x i32> %left to <{halves} x bfloat>
  %b = bitcast <{n} x i32> %right to <{halves} x bfloat>
  %new = call <{n} x float> @llvm.{name}(<{n} x float> %sums, <{halves} x bfloat> %a, <{halves} x bfloat> %b)
  ret <{n} x float> %new
}}
"""


def with_instructions(body: Tir, machine: Machine) -> Tir:
    """A kernel's body, with the definitions that `multiply_add` may call."""
    if not machine.has_bfloat_dot:
        return body
    name = "x86.avx512bf16.dpbf16ps.512" if machine.is_x86 else "aarch64.neon.bfdot.v4f32.v8bf16"
    text = _BFLOAT_DOT.format(n=machine.lanes, halves=2 * machine.lanes, name=name)
    return tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(text), body)


def multiply_add(product: Product, machine: Machine, left: Tir, right: Tir, sums: Tir) -> Tir:
    """The operands have the type of the sums, or are words where a step takes several."""
    lanes = machine.lanes
    if product.left == "bfloat16":
        return tirx.call_pure_extern(vector_type("float32", lanes), "bfloat_dot", sums, left, right)
    if product.total == "float32":
        return operations.operate("fma", "float32", [left, right, sums], lanes)

    def add(term: Tir) -> Tir:
        return operations.operate("add", "int32", [sums, term], lanes)

    def instruction(name: str, *operands: Tir, result: str = f"int32x{lanes}") -> Tir:
        return tirx.call_llvm_pure_intrin(result, f"llvm.{name}", *operands)

    if product.group == 1:
        return add(tirx.Mul(left, right))
    parts = vector_type(product.right, lanes * product.group)
    left, right = tirx.reinterpret(parts, left), tirx.reinterpret(parts, right)
    if not machine.is_x86:
        return instruction("aarch64.neon.sdot", sums, right, left)
    if machine.has_byte_dot:
        name = "vpdpbusd" if product.group == 4 else "vpdpwssd"  # AVX-VNNI's go by the same names.
        return instruction(f"x86.avx512.{name}.{32 * lanes}", sums, left, right)
    if product.group == 4:
        left = instruction(f"x86.{_MULTIPLY_BYTES[lanes]}", left, right, result=f"int16x{2 * lanes}")
        right = operations.constant(1, "int16", 2 * lanes)
    return add(instruction(f"x86.{_MULTIPLY_PAIRS[lanes]}", left, right))


def add_short_products(machine: Machine, left: Tir, right: Tir, shorts: Tir | None) -> Tir:
    """One step of a run without VNNI. A lane is two 16-bit sums until `byte_products_total`."""
    lanes = machine.lanes
    operands = (tirx.reinterpret(f"int8x{4 * lanes}", each) for each in (left, right))
    pairs = tirx.call_llvm_pure_intrin(f"int16x{2 * lanes}", f"llvm.x86.{_MULTIPLY_BYTES[lanes]}", *operands)
    if shorts is None:
        return tirx.reinterpret(f"int32x{lanes}", pairs)
    total = tirx.Add(tirx.reinterpret(f"int16x{2 * lanes}", shorts), pairs)
    # The fence keeps LLVM from regrouping the chain and running out of registers.
    floats = vector_type("float32", lanes)
    fenced = tirx.call_llvm_pure_intrin(floats, "llvm.arithmetic.fence", tirx.reinterpret(floats, total))
    return tirx.reinterpret(f"int32x{lanes}", fenced)


def multiply_matrices(left: Tir, right: Tir, sums: Tir) -> Tir:
    """Two rows by two columns, each of eight bytes. The sums are row by row."""
    operands = (tirx.reinterpret("int8x16", each) for each in (left, right))
    return tirx.call_llvm_pure_intrin("int32x4", "llvm.aarch64.neon.smmla", sums, *operands)


def add_byte_products(machine: Machine, sums: Tir, codes: Tir, activations: Tir) -> Tir:
    """Four unsigned codes by four signed bytes in each lane. Without VNNI, the codes are below 16, and a lane
    is two 16-bit sums until `byte_products_total`."""
    lanes = machine.lanes
    if machine.has_byte_dot:
        return multiply_add(Product("uint8", "int8", 4), machine, codes, activations, sums)
    halves = f"int16x{2 * lanes}"
    operands = (tirx.reinterpret(f"int8x{4 * lanes}", each) for each in (codes, activations))
    pairs = tirx.call_llvm_pure_intrin(halves, f"llvm.x86.{_MULTIPLY_BYTES[lanes]}", *operands)
    # Saturating, which never happens, keeps LLVM from regrouping the chain and running out of registers.
    total = tirx.call_llvm_pure_intrin(halves, "llvm.sadd.sat", tirx.reinterpret(halves, sums), pairs)
    return tirx.reinterpret(f"int32x{lanes}", total)


def byte_products_total(machine: Machine, sums: Tir) -> Tir:
    lanes = machine.lanes
    if machine.has_byte_dot:
        return sums
    halves, ones = tirx.reinterpret(f"int16x{2 * lanes}", sums), operations.constant(1, "int16", 2 * lanes)
    return tirx.call_llvm_pure_intrin(f"int32x{lanes}", f"llvm.x86.{_MULTIPLY_PAIRS[lanes]}", halves, ones)


def prefetch(code: TirBuilder, array: Tir, index: Dim) -> None:
    """Into L2. The index may lie past the array's end."""
    address = tirx.address_of(tirx.BufferLoad(array, [code.integer(index)]))
    code.emit(tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, 0, 2, 1)))
