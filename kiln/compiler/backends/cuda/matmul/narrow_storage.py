"""Keeps activations in 16 bits between kernels, where tensor cores read them in that type.

The kernel that makes such a buffer rounds it. Its other readers, such as a residual connection, then read the
rounded values too, unless they would otherwise be free of the precision's error. In that case, and for
inputs and outputs, the products read a rounded copy.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from kiln.compiler.backends.cuda.instructions import instruction_for
from kiln.compiler.fusion.buffers import Buffers, fill_stage, flat_buffer
from kiln.compiler.fusion.staging import Staged
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import expr
from kiln.compiler.ir.dims import Dim
from kiln.compiler.ir.expr import HALVES, Expr, Load, Tensor
from kiln.compiler.ir.stages import AttentionCore, Contraction, Stage


def with_narrow_storage(staged: Staged, tuning: Tuning) -> Staged:
    narrow = _narrow_buffers(staged, tuning)
    histories = {history for block in staged.blocks for history in block.windows.values()}
    # A call may skip a loop and what is hoisted out of it, so only stages that run as often share a copy.
    iterations = {id(stage): block.iterations for block in staged.blocks for stage in block.stages}
    copies: dict[tuple[Tensor, str, Dim], Tensor] = {}

    def rewrite(stage: Stage, _: Buffers) -> list[Stage]:
        made, dtype = [], _operand_type(stage, tuning)
        sources = dict(narrow)
        for buffer in _operand_buffers(stage) if dtype in HALVES else ():
            # Of a loop's history an iteration reads one slice, which is copied as any unaligned operand is.
            if buffer in narrow or buffer in histories or buffer.dtype != "float32":
                continue
            if (key := (buffer, dtype, iterations[id(stage)])) not in copies:
                made.append(_rounded_copy(buffer, dtype))
                copies[key] = made[-1].output
            sources[buffer] = copies[key]
        operands = _operands(stage)
        stage = stage.map(
            lambda body: _operand(body, sources) if body in operands else _reading(body, narrow)
        )
        if stored := narrow.get(stage.output):
            stage = replace(stage, output=stored, value=stage.value.astype(stored.dtype))
        return [*made, stage]

    return staged.rewrite(rewrite)


def _narrow_buffers(staged: Staged, tuning: Tuning) -> dict[Tensor, Tensor]:
    """The buffers that are stored narrow, each with the one that replaces it."""
    stages = [stage for block in staged.blocks for stage in block.stages]
    wanted: defaultdict[Tensor, set[str]] = defaultdict(set)
    inexact: set[Tensor] = set()
    read_otherwise: set[Tensor] = set()
    for stage in stages:
        dtype, operands = _operand_type(stage, tuning), _operands(stage)
        for buffer in _operand_buffers(stage):
            wanted[buffer].add(dtype)
        read_otherwise |= {load.tensor for load in expr.loads(*(e for e in stage.exprs if e not in operands))}
        if dtype in HALVES or any(load.tensor in inexact or load.dtype in HALVES for load in stage.loads):
            inexact.add(stage.output)
    fixed = {
        *staged.outputs,
        *(stage.output for stage in stages if any(load.tensor is stage.output for load in stage.loads)),
        *(each for block in staged.blocks for pair in block.windows.items() for each in pair),
    }
    narrow = {}
    for buffer in (stage.output for stage in stages):
        is_free = buffer.dtype == "float32" and buffer not in fixed
        if is_free and (buffer in inexact or buffer not in read_otherwise) and len(wanted[buffer]) == 1:
            (dtype,) = wanted[buffer]
            if dtype in HALVES:
                narrow[buffer] = flat_buffer(buffer.size, dtype)
    return narrow


def _operand_type(stage: Stage, tuning: Tuning) -> str:
    core = stage.core
    if not isinstance(core, Contraction | AttentionCore):
        return ""
    instruction = instruction_for(_operands(stage)[0].dtype, core.precision, tuning)
    return instruction.left if instruction else ""


def _operands(stage: Stage) -> tuple[Expr, ...]:
    """Those that are read where they lie. A right operand is rounded as it is packed."""
    core = stage.core
    if isinstance(core, AttentionCore):
        return core.query, core.key, core.value
    return (core.left,) if isinstance(core, Contraction) else ()


def _operand_buffers(stage: Stage) -> list[Tensor]:
    return list(dict.fromkeys(load.tensor for load in expr.loads(*_operands(stage))))


def _rounded_copy(buffer: Tensor, dtype: str) -> Stage:
    return fill_stage(buffer.shape, lambda index: Load(buffer.dtype, buffer, index).astype(dtype))


def _operand(body: Expr, sources: Mapping[Tensor, Tensor]) -> Expr:
    if isinstance(body, Load) and (source := sources.get(body.tensor)):
        return Load(source.dtype, source, body.index)
    return _reading(body, sources)


def _reading(body: Expr, sources: Mapping[Tensor, Tensor]) -> Expr:
    def widened(load: Load) -> Expr:
        source = sources.get(load.tensor)
        return Load(source.dtype, source, load.index).astype(load.dtype) if source else load

    return expr.rewrite(body, widened)
