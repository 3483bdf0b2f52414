"""Schedules a decoder twice, for a prompt and for one new token, over one packing of its weights.

A guard on the count of new tokens chooses between them: the other phase's runs have no iterations.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from kiln.compiler.fusion.fused import Repetition, Schedule
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim
from kiln.compiler.ir.expr import Tensor
from kiln.compiler.ir.program import Program

USUAL_PROMPT = 256  # where the usual call is a step
# If the phases pack more than this share of the weights differently, the second is not worth its size.
MOST_GROWTH = 0.05


def schedule_phases(
    program: Program, tuning: Tuning, schedule: Callable[[Program, Tuning], Schedule]
) -> Schedule:
    tokens = program.new_tokens
    if tokens is None or "phases" in tuning.disabled_passes:
        return schedule(program, tuning)
    usual = tuning.usual[tokens]
    prompt = {**tuning.usual, tokens: usual if usual > 1 else min(USUAL_PROMPT, tokens.high)}
    prefill = schedule(program, replace(tuning, usual=prompt))
    step = replace(tuning, usual={**tuning.usual, tokens: 1}, packed_for=prompt, is_decoding=True)
    is_prompt = dims.clamp(tokens.dim - 1, 0, 1)
    both = _either(is_prompt, prefill, schedule(program, step))
    return (
        both if _weights(both) <= (1 + MOST_GROWTH) * _weights(prefill) + 4096 else schedule(program, tuning)
    )


def _either(is_first: Dim, first: Schedule, second: Schedule) -> Schedule:
    by_identity = {identity: buffer for buffer, identity in first.identities.items()}
    same = dict(zip((*second.inputs, *second.outputs), (*first.inputs, *first.outputs), strict=True))
    same |= {buffer: by_identity.get(identity, buffer) for buffer, identity in second.identities.items()}

    def guarded(run: Repetition, guard: Dim) -> Repetition:
        calls = (replace(call, buffers=tuple(same.get(b, b) for b in call.buffers)) for call in run.calls)
        copies = run.copies and (
            same.get(run.copies[0], run.copies[0]),
            same.get(run.copies[1], run.copies[1]),
        )
        return replace(run, calls=tuple(calls), copies=copies, iterations=run.iterations * guard)

    runs = [guarded(run, is_first) for run in first.runs] + [
        guarded(run, 1 - is_first) for run in second.runs
    ]
    constants, identities = {**second.constants, **first.constants}, {**second.identities, **first.identities}
    return replace(first, runs=tuple(runs), constants=constants, identities=identities)


def _weights(schedule: Schedule) -> int:
    used: set[Tensor] = {buffer for call in schedule.calls for buffer in call.buffers}
    return sum(dims.evaluate(buffer.size, {}) for buffer in used if buffer in schedule.constants)
