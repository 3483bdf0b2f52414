"""Reads an artifact's PTX for tensor-core instructions, and asks ptxas what it spills."""

import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kiln.compiler.support.nvcc import find_nvcc
from kiln.spec.report import KernelCall

OPERAND_TYPES = {"tf32": {"tf32"}, "fp16": {"f16"}, "bf16": {"bf16"}, "int8": {"s8", "u8"}}
# What is left is for products too thin to fill a tile, such as a classifier's.
LEAST_TENSOR_SHARE = 0.99


@dataclass(frozen=True)
class KernelCode:
    mma_types: frozenset[str]
    registers: int
    spilled_bytes: int


def inspect_ptx(ptx: Path) -> dict[str, KernelCode]:
    text = ptx.read_text()
    (architecture,) = re.findall(r"^\.target (\w+)", text, re.MULTILINE)
    flags = ["--verbose", "--fmad=false", f"--gpu-name={architecture}", "-o", str(ptx.with_suffix(".cubin"))]
    command = [str(find_nvcc().with_name("ptxas")), *flags, str(ptx)]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    logs = _sections(r"Compiling entry function '(\w+)'", log)
    kernels = {}
    for name, body in _sections(r"\.entry (\w+)", text).items():
        suffixes = re.findall(r"\b(?:mma\.sync|wgmma\.mma_async)\S*?\.[fs]32\.(\w+)", body)
        registers = re.findall(r"Used (\d+) registers", logs[name])
        spills = re.findall(r"(\d+) bytes spill stores", logs[name])
        kernels[name] = KernelCode(frozenset(suffixes), int(registers[0]), int(spills[0]))
    return kernels


def _sections(heading: str, text: str) -> dict[str, str]:
    parts = re.split(heading, text)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def judge_kernels(
    calls: Sequence[KernelCall], code: Mapping[str, KernelCode], precision: str, attention_count: int = 0
) -> tuple[dict[str, str], list[str]]:
    """Cells for the table, and what is wrong with the matmul and attention kernels."""
    matmuls, attentions = ([c for c in calls if family in c.family] for family in ("matmul", "attention"))
    heavy = {call.kernel: code[call.kernel] for call in (*matmuls, *attentions)}
    faults = [
        f"{name} spills {each.spilled_bytes} bytes" for name, each in heavy.items() if each.spilled_bytes
    ]
    wanted = OPERAND_TYPES.get(precision)

    def on_tensor_cores(call: KernelCall) -> bool:
        types = code[call.kernel].mma_types
        return bool(types & wanted if wanted else types)

    share = sum(c.flops for c in matmuls if on_tensor_cores(c)) / max(sum(c.flops for c in matmuls), 1)
    if wanted and share < LEAST_TENSOR_SHARE:
        faults.append(f"only {share:.1%} of matmul FLOPs use {precision} tensor cores")
    # Attention multiplies activations, which int8 leaves in floating point.
    if wanted and precision != "int8":
        if len(attentions) < attention_count:
            faults.append(f"only {len(attentions)} of {attention_count} attentions are fused")
        if not all(map(on_tensor_cores, attentions)):
            faults.append(f"attention does not use {precision} tensor cores")
    cells = {
        "launches": str(len(calls)),
        "matmul FLOPs on tensor cores": f"{share:.1%}",
        "attention kernels": str(len(attentions)),
        "most registers": str(max((each.registers for each in heavy.values()), default=0)),
        "bytes spilled": str(sum(each.spilled_bytes for each in heavy.values())),
    }
    return cells, faults
