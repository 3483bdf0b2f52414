"""Schedules a program for each kind of call, over one packing of its weights.

A decoder has a phase for a prompt and one for a new token. Where sizes that share a name may differ, there
is one for the calls in which they do. A guard chooses: the other phases' runs have no iterations.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

from kiln.compiler.fusion.fused import Repetition, Schedule
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Symbol
from kiln.compiler.ir.expr import Tensor
from kiln.compiler.ir.program import Program
from kiln.compiler.ir.specialized import Specialized
from kiln.compiler.link.excerpts import Excerpt
from kiln.compiler.link.weights import content_digest

USUAL_PROMPT = 256  # where the usual call is a step
# If the phases pack more than this share of the weights differently, the second is not worth its size.
MOST_GROWTH = 0.05


def schedule_phases(
    program: Program, tuning: Tuning, schedule: Callable[[Program, Tuning], Schedule]
) -> Schedule:
    if isinstance(program, Excerpt):
        return program.schedule
    if isinstance(program, Specialized):
        return _tied_or_general(program, tuning, schedule)
    tokens = program.new_tokens
    if tokens is None or "phases" in tuning.disabled_passes:
        return schedule(program, tuning)
    prompt = _prompt_sizes(tokens, tuning)
    prefill = schedule(program, replace(tuning, usual=prompt))
    step = replace(tuning, usual={**tuning.usual, tokens: 1}, packed_for=prompt, is_decoding=True)
    is_prompt = dims.clamp(tokens.dim - 1, 0, 1)
    both = _either(is_prompt, prefill, schedule(program, step))
    return (
        both if _weights(both) <= (1 + MOST_GROWTH) * _weights(prefill) + 4096 else schedule(program, tuning)
    )


def _prompt_sizes(tokens: Symbol, tuning: Tuning) -> dict[Symbol, int]:
    usual = tuning.expect(tokens.dim)
    return {**tuning.usual, tokens: usual if usual > 1 else min(USUAL_PROMPT, tokens.high)}


def _tied_or_general(
    program: Specialized, tuning: Tuning, schedule: Callable[[Program, Tuning], Schedule]
) -> Schedule:
    tied = schedule_phases(program.tied, tuning, schedule)
    if program.is_tied == 1:
        return tied
    if (tokens := program.tied.new_tokens) and "phases" not in tuning.disabled_passes:
        tuning = replace(tuning, usual=_prompt_sizes(tokens, tuning))  # The weights are packed for those.
    general = _with_weights_of(tied, schedule(program, tuning))
    general = replace(general, runs=tuple(replace(run, is_general=True) for run in general.runs))
    return _either(program.is_tied, _sized_by(program.is_tied, tied), _sized_by(1 - program.is_tied, general))


def _with_weights_of(first: Schedule, second: Schedule) -> Schedule:
    """Constants that lowering derives have a new identity each time, so only their bytes show them equal."""
    common = {*first.identities.values()} & {*second.identities.values()}

    def unmatched(schedule: Schedule) -> dict[Tensor, Hashable]:
        used = {buffer for call in schedule.calls for buffer in call.buffers}
        return {
            buffer: (buffer.dtype, content_digest(schedule.constants[buffer]))
            for buffer, identity in schedule.identities.items()
            if buffer in used and identity not in common
        }

    known = {content: first.identities[buffer] for buffer, content in unmatched(first).items()}
    found = {buffer: known[content] for buffer, content in unmatched(second).items() if content in known}
    return replace(second, identities={**second.identities, **found})


def _sized_by(guard: Dim, schedule: Schedule) -> Schedule:
    """Its buffers in the arena take no memory in the calls in which `guard` is 0."""
    outside = {*schedule.inputs, *schedule.outputs, *schedule.constants}
    inner = {buffer for call in schedule.calls for buffer in call.buffers} - outside
    sized = {buffer: Tensor((buffer.size * guard,), buffer.dtype) for buffer in inner}
    return replace(schedule, runs=tuple(_on_buffers(run, sized) for run in schedule.runs))


def _on_buffers(run: Repetition, new: Mapping[Tensor, Tensor]) -> Repetition:
    calls = (replace(call, buffers=tuple(new.get(b, b) for b in call.buffers)) for call in run.calls)
    copies = run.copies and (new.get(run.copies[0], run.copies[0]), new.get(run.copies[1], run.copies[1]))
    return replace(run, calls=tuple(calls), copies=copies)


def _either(is_first: Dim, first: Schedule, second: Schedule) -> Schedule:
    by_identity = {identity: buffer for buffer, identity in first.identities.items()}
    same = dict(zip((*second.inputs, *second.outputs), (*first.inputs, *first.outputs), strict=True))
    same |= {buffer: by_identity.get(identity, buffer) for buffer, identity in second.identities.items()}

    def guarded(run: Repetition, guard: Dim) -> Repetition:
        return replace(_on_buffers(run, same), iterations=run.iterations * guard)

    runs = [guarded(run, is_first) for run in first.runs] + [
        guarded(run, 1 - is_first) for run in second.runs
    ]
    constants, identities = {**second.constants, **first.constants}, {**second.identities, **first.identities}
    return replace(first, runs=tuple(runs), constants=constants, identities=identities)


def _weights(schedule: Schedule) -> int:
    used: set[Tensor] = {buffer for call in schedule.calls for buffer in call.buffers}
    return sum(dims.evaluate(buffer.size, {}) for buffer in used if buffer in schedule.constants)
