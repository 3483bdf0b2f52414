"""Schedules a program for each kind of call, over one packing of its weights.

A decoder has a phase for a prompt and one for a new token. Where sizes that share a name may differ, there
is one for the calls in which they do. An encoder has one for padded batches.
A guard chooses: the other phases' runs have no iterations.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial

from kiln.compiler.fusion.fused import Repetition, Schedule
from kiln.compiler.fusion.padding import Demand, find_demand, packed
from kiln.compiler.fusion.passes.settled_choices import with_size_between
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Symbol
from kiln.compiler.ir.expr import Tensor
from kiln.compiler.ir.program import Program
from kiln.compiler.ir.specialized import Specialized
from kiln.compiler.link.backends import backend_for
from kiln.compiler.link.excerpts import Excerpt
from kiln.compiler.link.weights import content_digest

USUAL_PROMPT = 256  # where the usual call is a step
# If the phases pack more than this share of the weights differently, the second is not worth its size.
MOST_GROWTH = 0.05
# Packing tokens costs a few percent, so it needs this share of the products, and of a call's tokens, to skip.
LEAST_PACKED_SHARE = 0.5
FEWEST_PADDED = 16  # one in so many
USUAL_KEPT = 3  # likewise
FEWEST_TOKENS_ON_A_GPU = 1024  # Fewer do not fill it anyway.


def schedule_phases(
    program: Program, tuning: Tuning, schedule: Callable[[Program, Tuning], Schedule]
) -> Schedule:
    if isinstance(program, Excerpt):
        return program.schedule
    if isinstance(program, Specialized):
        return _tied_or_general(program, tuning, schedule)
    tokens = program.new_tokens
    if tokens is None:
        return _whole_or_packed(program, tuning, schedule)
    if "phases" in tuning.disabled_passes:
        return schedule(program, tuning)
    prompt = _prompt_sizes(tokens, tuning)
    prefill = schedule(with_size_between(program, tokens, 2, tokens.high), replace(tuning, usual=prompt))
    step = replace(tuning, usual={**tuning.usual, tokens: 1}, packed_for=prompt, is_decoding=True)
    is_prompt = dims.clamp(tokens.dim - 1, 0, 1)
    both = _either(is_prompt, prefill, schedule(with_size_between(program, tokens, 0, 1), step))
    return (
        both if _weights(both) <= (1 + MOST_GROWTH) * _weights(prefill) + 4096 else schedule(program, tuning)
    )


def _padded_demand(program: Program, tuning: Tuning) -> Demand | None:
    """None where padding cannot be skipped, or too little of it."""
    if not tuning.disabled_passes.isdisjoint({"padding", "attention", "fuse"}):
        return None
    accepts = partial(backend_for(tuning.target).can_attend, tuning=tuning)
    demand = find_demand(program, tuning, accepts)
    if demand is None or demand.share < LEAST_PACKED_SHARE:
        return None
    tokens = tuning.expect(demand.padding.kept.most)
    return None if tuning.target.device.has_own_memory and tokens < FEWEST_TOKENS_ON_A_GPU else demand


def _whole_or_packed(
    program: Program, tuning: Tuning, schedule: Callable[[Program, Tuning], Schedule]
) -> Schedule:
    whole = schedule(program, tuning)
    if (demand := _padded_demand(program, tuning)) is None:
        return whole
    kept = demand.padding.kept
    tokens = tuning.expect(kept.most)
    usual = {**tuning.usual, kept: max(tokens // USUAL_KEPT, 1)}
    lean = schedule(packed(demand), replace(tuning, usual=usual, packed_for={kept: tokens}))
    is_padded = dims.clamp(kept.most - kept.most // FEWEST_PADDED - kept.dim, 0, 1)
    lean = _sized_by(is_padded, _unusual(_with_weights_of(whole, lean)))
    return replace(_either(1 - is_padded, _sized_by(1 - is_padded, whole), lean), padding=demand.padding)


def _unusual(schedule: Schedule) -> Schedule:
    return replace(schedule, runs=tuple(replace(run, is_unusual=True) for run in schedule.runs))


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
    general = _unusual(_with_weights_of(tied, schedule(program, tuning)))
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
