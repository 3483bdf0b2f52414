"""The typed plan of one partition: its checks on sizes, its buffers, and its kernel calls."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from kiln.compiler.frontend.partition import Guard
from kiln.compiler.fusion.fused import Repetition, Schedule
from kiln.compiler.fusion.tuning import Tuning
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Dim, Shape, Symbol
from kiln.compiler.ir.expr import Tensor
from kiln.compiler.ir.padding import Padding
from kiln.compiler.ir.program import Program, Requirement
from kiln.compiler.link.faults import may_fault
from kiln.compiler.link.weights import Layout, Weights


class Space(enum.Enum):
    INPUT = enum.auto()
    OUTPUT = enum.auto()
    SLOT = enum.auto()
    WEIGHTS = enum.auto()


@dataclass(frozen=True)
class Address:
    space: Space
    index: int  # of the input, output or arena slot; the byte offset of a weight


@dataclass(frozen=True)
class Port:
    dtype: str
    shape: Shape
    is_read: bool = True  # else only its shape is
    holds_weights: bool = False

    @property
    def stays_on_host(self) -> bool:
        """Under a GPU's provider. The host checks and uploads the weights itself."""
        return self.holds_weights or self.dtype == "string"

    @property
    def nbytes(self) -> Dim:
        return dims.product(self.shape) * np.dtype(self.dtype).itemsize if self.is_read else 0


@dataclass(frozen=True)
class Binding:
    symbol: Symbol
    input: int
    axis: int


@dataclass(frozen=True)
class Plan:
    inputs: tuple[Port, ...]  # the last one is the weights
    outputs: tuple[Port, ...]
    bindings: tuple[Binding, ...]
    weights: Weights
    requirements: tuple[Requirement, ...] = ()
    slots: tuple[Shape, ...] = ()  # for each part of the arena, the byte sizes of the buffers that use it
    runs: tuple[Repetition, ...] = ()
    addresses: Mapping[Tensor, Address] = field(default_factory=dict)  # of the runs' buffers
    awaits_faults: bool = False  # a kernel may report one after its launch has returned
    padding: tuple[int, Padding] | None = None  # with the position of its mask among the inputs


def guard_ports(guard: Guard) -> Plan:
    """What the host checks a call of the guard against. Its weights are only their stamp."""
    inputs, weights = [Port(x.dtype, x.shape, is_read=False) for x in guard.inputs.values()], Weights()
    return Plan((*inputs, _weights_port(weights)), (Port("int64", (1,)),), _bindings(inputs), weights)


def _weights_port(weights: Weights) -> Port:
    return Port("uint8", (weights.nbytes,), holds_weights=True)


def make_plan(program: Program, schedule: Schedule, layout: Layout, tuning: Tuning) -> Plan:
    used = dict.fromkeys(buffer for call in schedule.calls for buffer in call.buffers)
    (weights, offsets), padding = layout, schedule.padding
    addresses = {buffer: Address(Space.WEIGHTS, offset) for buffer, offset in offsets.items()}
    addresses |= {buffer: Address(Space.INPUT, i) for i, buffer in enumerate(schedule.inputs)}
    addresses |= {buffer: Address(Space.OUTPUT, i) for i, buffer in enumerate(schedule.outputs)}
    slots = _share_slots(schedule.runs, addresses, tuning)
    inputs = [
        Port(tensor.dtype, tensor.shape, buffer in used)
        for tensor, buffer in zip(program.inputs.values(), schedule.inputs, strict=True)
    ]
    return Plan(
        inputs=(*inputs, _weights_port(weights)),
        outputs=tuple(Port(tensor.dtype, tensor.shape) for tensor in program.outputs.values()),
        bindings=_bindings(inputs),
        requirements=program.requirements,
        slots=slots,
        runs=schedule.runs,
        addresses=addresses,
        weights=weights,
        padding=(list(program.inputs).index(padding.mask), padding) if padding else None,
        awaits_faults=tuning.target.device.has_own_memory
        and any(may_fault(c.kernel) for c in schedule.calls),
    )


def _bindings(inputs: Sequence[Port]) -> tuple[Binding, ...]:
    found: dict[Symbol, Binding] = {}
    for position, port in enumerate(inputs):
        for axis, size in enumerate(port.shape):
            if isinstance(symbol := dims.as_atom(size), Symbol):
                found.setdefault(symbol, Binding(symbol, position, axis))
    return tuple(found.values())


def _share_slots(
    runs: Sequence[Repetition], addresses: dict[Tensor, Address], tuning: Tuning
) -> tuple[Shape, ...]:
    """Gives the remaining buffers their addresses. Those that are never alive together share a slot.

    Whatever a loop touches is alive for all of it.
    """
    last_use = {buffer: position for position, run in enumerate(runs) for buffer in run.buffers}
    sizes: list[dict[Dim, None]] = []
    usual: list[int] = []
    free: list[int] = []
    for position, run in enumerate(runs):
        for buffer in run.buffers:
            if buffer in addresses:
                continue
            nbytes = buffer.size * np.dtype(buffer.dtype).itemsize
            needed = tuning.expect(nbytes)
            # The tightest fit, else the least growth; among equals the latest freed, which is still in cache.
            slot = min(
                reversed(free), key=lambda s: (usual[s] < needed, abs(usual[s] - needed)), default=len(sizes)
            )
            if slot == len(sizes):
                sizes.append({})
                usual.append(0)
            else:
                free.remove(slot)
            sizes[slot][nbytes] = None
            usual[slot] = max(usual[slot], needed)
            addresses[buffer] = Address(Space.SLOT, slot)
        ended = (addresses[buffer] for buffer in run.buffers if last_use[buffer] == position)
        free += [address.index for address in ended if address.space is Space.SLOT]
    return tuple(tuple(slot) for slot in sizes)
