"""Reads an artifact's PTX for tensor-core instructions, and asks ptxas what it spills or serialises."""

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
# And here for those of too few rows to fill a warpgroup.
LEAST_WGMMA_SHARE = 0.95


@dataclass(frozen=True)
class KernelCode:
    mma_types: frozenset[str]
    registers: int
    spilled_bytes: int
    level: str  # such as sm_90a
    uses_wgmma: bool
    wgmma_notes: tuple[str, ...]  # ptxas's numbers for having serialised them, or added a wait or a fence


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
        notes = tuple(sorted(set(re.findall(rf"\((C75\d\d)\).*'{name}'", log))))
        kernels[name] = KernelCode(
            frozenset(suffixes), int(registers[0]), int(spills[0]), architecture, "wgmma.mma" in body, notes
        )
    return kernels


def inspect_levels(folder: Path) -> list[dict[str, KernelCode]]:
    """The kernels of all the PTX in the folder, by level. The best is last."""
    levels: dict[str, dict[str, KernelCode]] = {}
    for ptx in folder.rglob("*.ptx"):
        for name, each in inspect_ptx(ptx).items():
            levels.setdefault(each.level, {})[name] = each
    return [levels[level] for level in sorted(levels)]


def slow_code(code: Mapping[str, KernelCode]) -> list[str]:
    """What ptxas did to these kernels that it should not have had to."""
    faults = []
    for name, each in code.items():
        if each.spilled_bytes:
            faults.append(f"{name} spills {each.spilled_bytes} bytes on {each.level}")
        if each.wgmma_notes:
            faults.append(f"ptxas serialised the wgmmas of {name} ({', '.join(each.wgmma_notes)})")
    return faults


def _sections(heading: str, text: str) -> dict[str, str]:
    parts = re.split(heading, text)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def judge_kernels(
    calls: Sequence[KernelCall],
    code: Mapping[str, KernelCode],
    precision: str,
    attention_count: int = 0,
    *,
    has_wgmma: bool = False,
) -> tuple[dict[str, str], list[str]]:
    """Cells for the table, and what is wrong with the matmul and attention kernels."""
    matmuls, attentions = ([c for c in calls if family in c.family] for family in ("matmul", "attention"))
    heavy = {call.kernel: code[call.kernel] for call in (*matmuls, *attentions)}
    faults = slow_code(heavy)
    wanted = OPERAND_TYPES.get(precision)

    def on_tensor_cores(call: KernelCall) -> bool:
        types = code[call.kernel].mma_types
        return bool(types & wanted if wanted else types)

    share = sum(c.flops for c in matmuls if on_tensor_cores(c)) / max(sum(c.flops for c in matmuls), 1)
    if wanted and share < LEAST_TENSOR_SHARE:
        faults.append(f"only {share:.1%} of matmul FLOPs use {precision} tensor cores")
    by_wgmma = sum(c.flops for c in matmuls if code[c.kernel].uses_wgmma) / max(
        sum(c.flops for c in matmuls), 1
    )
    if wanted and has_wgmma and by_wgmma <= LEAST_WGMMA_SHARE:
        faults.append(f"only {by_wgmma:.1%} of matmul FLOPs use wgmma")
    # Attention multiplies activations, which int8 leaves in floating point.
    if wanted and precision != "int8":
        if len(attentions) < attention_count:
            faults.append(f"only {len(attentions)} of {attention_count} attentions are fused")
        if not all(map(on_tensor_cores, attentions)):
            faults.append(f"attention does not use {precision} tensor cores")
    cells = {
        "launches": str(len(calls)),
        "matmul FLOPs on tensor cores": f"{share:.1%}",
        "by wgmma": f"{by_wgmma:.1%}",
        "attention kernels": str(len(attentions)),
        "most registers": str(max((each.registers for each in heavy.values()), default=0)),
        "bytes spilled": str(sum(each.spilled_bytes for each in heavy.values())),
    }
    return cells, faults
