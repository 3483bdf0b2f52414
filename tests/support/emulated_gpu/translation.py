"""Rewrites CUDA source as C++ for device.h. Each inline PTX statement becomes a call of the emulator.

Lines keep their numbers, so a fault names a line of the CUDA source.
"""

import re
from dataclasses import dataclass
from itertools import product

OWN_CODE = "// Kiln's device code"


@dataclass(frozen=True)
class Instruction:
    oldest: int | str  # architecture; one such as "90a" is also the only one
    # A letter for each: h, r and l have 16, 32 and 64 bits, n is a constant, and capitals are written.
    # S is an accumulator that is written later.
    operands: str
    # C++, in which `o` holds the operands.
    code: str

    def exists_on(self, architecture):
        if isinstance(self.oldest, str):
            return str(architecture) == self.oldest
        return int(str(architecture).rstrip("a")) >= self.oldest


def _instructions():
    def mma(oldest, shape, sums, left, right):
        rows, depth = map(int, re.fullmatch(r"m(\d+)n8k(\d+)", shape).groups())
        bits = int(re.search(r"\d+", left)[0])
        a, b, c = rows * depth * bits // 1024, 8 * depth * bits // 1024, rows // 4
        variant = f"MMA_VARIANT({rows}, {depth}, {left.upper()}, {right.upper()})"
        operands = f"{{{'R' * c}}},{{{'r' * a}}},{{{'r' * b}}},{{{'r' * c}}}"
        name = f"mma.sync.aligned.{shape}.row.col.{sums}.{left}.{right}.{sums}"
        return name, Instruction(oldest, operands, f"meet_warp(mma, &o, {variant}, __LINE__)")

    yield mma(75, "m16n8k8", "f32", "f16", "f16")
    yield mma(80, "m16n8k8", "f32", "tf32", "tf32")
    for element in ("f16", "bf16"):
        yield mma(80, "m16n8k16", "f32", element, element)
    for left, right in product(("s8", "u8"), repeat=2):
        yield mma(75, "m8n8k16", "s32", left, right)
        yield mma(80, "m16n8k32", "s32", left, right)
    for count, (suffix, load) in product(
        (1, 2, 4), [("", "load_matrices"), (".trans", "load_matrices_transposed")]
    ):
        yield (
            f"ldmatrix.sync.aligned.m8n8.x{count}{suffix}.shared.b16",
            Instruction(75, f"{{{'R' * count}}},[r]", f"meet_warp({load}, &o, {count}, __LINE__)"),
        )
    for element, oldest in (("f16", 75), ("bf16", 80)):
        first, second = (f"round_to({element.upper()}, o.in[{i}])" for i in range(2))
        yield f"cvt.rn.{element}.f32", Instruction(oldest, "H,r", f"o.out[0] = {first}")
        yield f"cvt.rn.{element}x2.f32", Instruction(80, "R,r,r", f"o.out[0] = {first} << 16 | {second}")


INSTRUCTIONS = dict(_instructions()) | {
    "cvt.rna.tf32.f32": Instruction(80, "R,r", "o.out[0] = round_to(TF32, o.in[0])"),
    "cvt.f32.f16": Instruction(75, "R,h", "o.out[0] = widen_half(o.in[0])"),
    "fma.rn.f16x2": Instruction(75, "R,r,r,r", "o.out[0] = fma_halves(o.in[0], o.in[1], o.in[2])"),
    "ex2.approx.ftz.f32": Instruction(75, "R,r", "o.out[0] = approximate_exp2(o.in[0])"),
    "cp.async.cg.shared.global": Instruction(80, "[r],[l],16,r", "copy_async(&o, __LINE__)"),
    "griddepcontrol.launch_dependents": Instruction(90, "", "let_next_kernel_start()"),
    "griddepcontrol.wait": Instruction(90, "", "await_previous_kernel()"),
    "cp.async.commit_group": Instruction(80, "", "commit_copies()"),
    "cp.async.wait_group": Instruction(80, "n", "wait_for_copies(o.in[0])"),
    "cp.async.wait_all": Instruction(80, "", "commit_copies(), wait_for_copies(0)"),
    "fence.proxy.async.shared::cta": Instruction(90, "", "meet_warp(fence_async_proxy, &o, 0, __LINE__)"),
    "wgmma.fence.sync.aligned": Instruction("90a", "", "meet_warp(open_multiplies, &o, 0, __LINE__)"),
    "wgmma.commit_group.sync.aligned": Instruction(
        "90a", "", "meet_warp(commit_multiplies, &o, 0, __LINE__)"
    ),
    "wgmma.wait_group.sync.aligned": Instruction(
        "90a", "n", "meet_warp(wait_for_multiplies, &o, o.in[0], __LINE__)"
    ),
}
_WGMMA = re.compile(
    r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)"
    r"k(16\.f32\.f16\.f16|16\.f32\.bf16\.bf16|8\.f32\.tf32\.tf32|32\.s32\.[su]8\.[su]8)"
)


def _wgmma(name, in_registers):
    """Only the forms that add to their sums, negate nothing, and do not transpose the left operand."""
    found = _WGMMA.fullmatch(name)
    if not found or int(found[1]) not in range(8, 257, 8):
        return None
    columns, (depth, _, left, right) = int(found[1]), found[2].upper().split(".")
    flags = {"32": "1", "8": "1,1,1", "16": "1,1,1,n" if in_registers else "1,1,1,0,n"}[depth]
    operands = f"{{{'S' * (columns // 2)}}},{'{rrrr}' if in_registers else 'l'},l,{flags}"
    variant = f"MMA_VARIANT({columns // 8}, {depth}, {left}, {right})"
    function = "wgmma_from_registers" if in_registers else "wgmma"
    return Instruction("90a", operands, f"meet_warp({function}, &o, {variant}, __LINE__)")


_STRING = r'"(?:[^"\\]|\\.)*"'
_COMMENT_OR_STRING = re.compile(rf"//[^\n]*|/\*.*?\*/|({_STRING})", re.DOTALL)
_ASM = re.compile(rf"\b(?:asm|__asm__)\b\s*(?:volatile|__volatile__)?\s*\(((?:\s*{_STRING})+)([^;]*)\)\s*;")
_OPERAND = re.compile(r'"([=+]?)&?(\w)"\s*\(')
_DYNAMIC_SHARED = re.compile(r"extern\s+__shared__\s+(?:__align__\(\d+\)\s+)?([\w ]+?)\s+(\w+)\[\];")
_KERNEL = re.compile(r'extern "C" __global__ void\s+(?:__launch_bounds__\((\d+)[^)]*\)\s*)?(\w+)\(')
_WIDTHS = {"h": "h", "r": "r", "f": "r", "l": "l", "n": "n"}


def _bound_operands(text):
    """The (direction, constraint, expression) of %0, %1 and so on."""
    for found in _OPERAND.finditer(text):
        end, depth = found.end(), 1
        while depth:
            depth += {"(": 1, ")": -1}.get(text[end], 0)
            end += 1
        yield found[1], found[2], " ".join(text[found.end() - 1 : end].split())


def _call(statement, architecture):
    text = "".join(literal[1:-1] for literal in re.findall(_STRING, statement[1]))
    text = re.sub(r"\\[nt]", " ", text).strip()
    if not text:  # It only holds back nvcc's optimiser.
        return ";"
    parts = re.fullmatch(r"([\w.:]+)([^;]*);", text)
    instruction = parts and (INSTRUCTIONS.get(parts[1]) or _wgmma(parts[1], text.count("{") == 2))
    if not instruction:
        raise ValueError(f"The emulator does not know the instruction {text!r}")
    written = "".join(parts[2].split())
    if parts[1].startswith("cp.async.cg") and written.endswith("],16"):
        written += ",16"  # It reads as much as it writes.
    kinds = re.findall(r"[a-zA-Z]|\d+", instruction.operands)
    places = re.findall(r"[^][{},]+", written)
    punctuation = re.sub(
        r"\w+", lambda run: "_" if run[0].isdigit() else ",".join("_" * len(run[0])), instruction.operands
    )
    if re.sub(r"[^][{},]+", "_", written) != punctuation:
        raise ValueError(f"{text!r} does not have the operands {instruction.operands}")
    bound = list(_bound_operands(statement[2]))

    def read(term, kind):
        if term.isdigit() and (term == kind or not kind.isdigit()):
            return term
        direction, constraint, value = bound[int(term[1:])] if term[0] == "%" else ("", "", "")
        if constraint == "n":
            return f"emulator::immediate<{value}>"
        if direction == "=" or _WIDTHS.get(constraint) != kind:
            raise ValueError(f"{text!r} cannot read {term}")
        return f"emulator::read_register<'{constraint}'>{value}"

    inputs, outputs, sums = [], [], []
    for place, kind in zip(places, kinds, strict=True):
        if not kind.isupper():
            inputs.append(" + ".join(read(term, kind) for term in place.split("+")))
            continue
        direction, constraint, value = bound[int(place[1:])]
        if kind == "S" and direction == "+":
            sums.append(f"emulator::accumulator<'{constraint}'>{value}")
            continue
        if not direction or _WIDTHS.get(constraint) != kind.lower():
            raise ValueError(f"{text!r} cannot write {place}")
        outputs.append(
            f"emulator::write_register<'{constraint}'>({value}, ptx_operands.out[{len(outputs)}]);"
        )
    if not instruction.exists_on(architecture):
        return "emulator::missing_instruction();"  # fails the build only if a kernel uses it, as nvcc does
    filled = "".join(f"ptx_operands.in[{i}] = {value}; " for i, value in enumerate(inputs))
    if sums:
        filled += f"void *ptx_sums[] = {{{', '.join(sums)}}}; ptx_operands.sums = ptx_sums; "
    # Names are qualified, because the kernel's own would hide the emulator's.
    code = re.sub(r"\b(?!MMA_VARIANT|in\b|out\b|o\b)([a-zA-Z]\w*)", r"emulator::\1", instruction.code)
    code = re.sub(r"\bo\b", "ptx_operands", code)
    return f"do {{ emulator::Operands ptx_operands; {filled}{code}; {' '.join(outputs)} }} while (0);"


def translate(source, architecture):
    """Without TVM's preamble, whose part device.h plays. `architecture` is such as 80 or "90a"."""
    start = len(
        source.partition(OWN_CODE if OWN_CODE in source else 'extern "C"')[0]
    )  # It may have no kernel.
    text = "\n" * source.count("\n", 0, start) + source[start:]
    text = _COMMENT_OR_STRING.sub(lambda found: found[1] or " " + "\n" * found[0].count("\n"), text)
    # Unrolling would only slow the build.
    text = re.sub(r"^[ \t]*#[ \t]*(pragma unroll|include <).*", "", text, flags=re.MULTILINE)
    if "wgmma.mma_async" in text and "__shared__ __align__(1024)" not in text:
        raise ValueError("The slabs of wgmma need shared memory that is aligned to 1,024 bytes")
    text = _DYNAMIC_SHARED.sub(r"static \1 *const &\2 = (\1 *const &)emulator::dynamic_shared;", text)
    text = _ASM.sub(lambda found: _call(found, architecture) + "\n" * found[0].count("\n"), text)
    if left := re.search(r"\b(asm|__asm__)\b.*", text):
        raise ValueError(f"The emulator cannot parse {left[0]!r}")
    bounds = {}
    for bound, name in _KERNEL.findall(text):
        bounds[name] = bound or bounds.get(name, 1024)
    exports = "".join(f"EXPORT({name}, {bound})\n" for name, bound in bounds.items())
    number = str(architecture).rstrip("a")
    return f'#define __CUDA_ARCH__ {number}0\n#include "device.h"\n#line 1\n{text}\n{exports}'
