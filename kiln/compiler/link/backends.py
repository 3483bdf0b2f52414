"""What differs between devices: how a program is scheduled, and how its kernels become object code."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from kiln.compiler.backends import cpu, cuda
from kiln.compiler.backends.cpu import codegen as cpu_codegen
from kiln.compiler.backends.cuda import codegen as cuda_codegen
from kiln.compiler.backends.cuda.attention.native import suits_attention
from kiln.compiler.backends.tir.builder import Tir
from kiln.compiler.fusion.fused import Schedule
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir.program import Program
from kiln.compiler.link import toolchain
from kiln.compiler.support import nvcc
from kiln.compiler.support.cache import cached_file, cached_files
from kiln.target import CPU, CUDA, Target


@dataclass(frozen=True)
class Backend:
    schedule: Callable[[Program, Tuning], Schedule]
    prim_func: Callable[[Any, str], Tir]
    # From kernels by name and a target, to the object file of each; "" names one that is always needed.
    objects: Callable[[Mapping[str, Any], Target], dict[str, Path]]
    can_attend: Callable[..., bool] = lambda op, tuning: True  # in one kernel, whether or not that is faster


def _cpu_objects(kernels: Mapping[str, Any], target: Target) -> dict[str, Path]:
    writers = {
        f"{name}-{target.os}.o": partial(cpu_codegen.write_object, each, name, os=target.os)
        for name, each in kernels.items()
    }
    return dict(zip(kernels, cached_files(writers).values(), strict=True))


def _cuda_objects(kernels: Mapping[str, Any], target: Target) -> dict[str, Path]:
    """One object for all kernels, because nvcc takes a second to start."""
    architecture = target.nvcc_architecture

    def write(path: Path) -> None:
        source, fatbin = path.with_name(f"{architecture}.cu"), path.with_name("kernels.fatbin")
        source.write_text(cuda_codegen.cuda_source(kernels, architecture))
        nvcc.build_fatbin(source, architecture, fatbin)
        toolchain.embed_fatbin(fatbin, target, path)

    identity = " ".join([target.name, nvcc.build_identity(), *sorted(kernels)])
    digest = hashlib.sha256(identity.encode()).hexdigest()[:20]
    return dict.fromkeys(("", *kernels), cached_file(f"kernel_{digest}.o", write))


def backend_for(target: Target) -> Backend:
    return {
        CPU: Backend(cpu.schedule_program, cpu_codegen.prim_func, _cpu_objects),
        CUDA: Backend(cuda.schedule_program, cuda_codegen.prim_func, _cuda_objects, suits_attention),
    }[target.device]
