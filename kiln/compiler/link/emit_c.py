"""Prints plans as the C tables that the host walks. No text from the model enters them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce
from itertools import starmap

import numpy as np
import onnx

from kiln.compiler.fusion.fused import Repetition
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Atom, Dim
from kiln.compiler.ir.expr import DTYPES
from kiln.compiler.ir.program import ITERATION, THREADS
from kiln.compiler.link.plan import Plan, Port
from kiln.compiler.link.toolchain import image_symbol
from kiln.target import Target

GUARD_OP_TYPE = "Guard"


class _Sizes:
    """Numbers each size, as an instruction over earlier ones. The host runs these when a shape changes."""

    def __init__(self, plan: Plan) -> None:
        self.instructions: list[str] = []
        self._numbers: dict[object, int] = {}
        for binding in plan.bindings:
            self._numbers[binding.symbol] = self._add("READ", binding.input, binding.axis)
        self._numbers[THREADS] = self._add("THREADS", 0, 0)
        if plan.padding:
            _, padding = plan.padding
            anchor = self(-1 if padding.anchor is None else padding.anchor)
            self._numbers[padding.kept] = self._add("COUNT", 0, anchor)
            self._numbers[padding.longest] = self._add("COUNT", 1, anchor)

    def _add(self, op: str, left: int, right: int) -> int:
        instruction = f"{{{op}, {left}, {right}}}"
        if instruction not in self._numbers:
            self._numbers[instruction] = len(self.instructions)
            self.instructions.append(instruction)
        return self._numbers[instruction]

    def __call__(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return self._add("CONSTANT", max(min(dim, 2**63 - 1), 1 - 2**63), 0)
        if dim not in self._numbers:
            self._numbers[dim] = reduce(partial(self._add, "ADD"), starmap(self._product, dim.parts))
        return self._numbers[dim]

    def _product(self, atoms: Sequence[Atom], factor: int) -> int:
        constant = [] if factor == 1 and atoms else [self(factor)]
        return reduce(partial(self._add, "MUL"), [*constant, *map(self._atom, atoms)])

    def _atom(self, atom: Atom) -> int:
        if isinstance(atom, dims.Named):
            return self(atom.value)
        if isinstance(atom, dims.Binary):
            return self._add(atom.op.upper(), self(atom.left), self(atom.right))
        return self._numbers[atom]


def _table(kind: str, rows: Iterable[object]) -> str:
    """A count and an array. C has no empty arrays, so one blank row follows."""
    items = [str(row) for row in rows]
    blank = "0" if kind == "int" else "{0}"
    return f"{len(items)}, (const {kind}[]){{{', '.join([*items, blank])}}}"


def _port(port: Port, size: _Sizes) -> str:
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype)) if port.dtype in DTYPES else 0
    sizes = f"{size(port.nbytes)}, {_table('int', map(size, port.shape))}"
    return f"{{{element}, {int(port.stays_on_host)}, {sizes}}}"


def _padding(plan: Plan) -> str:
    if plan.padding is None:
        return "0"
    mask, padding = plan.padding
    return (
        f"&(const Padding){{{mask}, {int(padding.live is not None)}, {padding.pad!r}, {padding.live or 0!r}}}"
    )


def _run(run: Repetition, plan: Plan, size: _Sizes) -> str:
    source, target = (plan.addresses[buffer].index for buffer in run.copies) if run.copies else (-1, -1)
    return f"{{{len(run.calls)}, {size(run.iterations)}, {source}, {target}}}"


def _plan(plan: Plan, op_type: str, names: Mapping[int, str]) -> str:
    size = _Sizes(plan)
    operands: list[str] = []
    steps = []
    described: dict[str, str] = {}
    for call in (call for run in plan.runs for call in run.calls):
        kernel, addresses = call.kernel, [plan.addresses[buffer] for buffer in call.buffers]
        name = names[id(kernel)]
        if name not in described:
            sizes = map(size, (kernel.tasks, kernel.work, kernel.scratch_bytes))
            described[name] = ", ".join(map(str, (*sizes, kernel.threads)))
        count = len(addresses) + len(kernel.sizes)
        steps.append(f"\n    {{{name}, {len(operands)}, {count}, {described[name]}}}")
        operands += [f"{{{address.space.name}, {address.index}}}" for address in addresses]
        operands += ["{ITERATION, 0}" if s == ITERATION.dim else f"{{SIZE, {size(s)}}}" for s in kernel.sizes]
    fields = [
        f'"{op_type}", {int(plan.awaits_faults)}, {_padding(plan)}',
        _table("Port", (_port(port, size) for port in plan.inputs)),
        _table("Port", (_port(port, size) for port in plan.outputs)),
        _table("Range", (f"{{{b.symbol.low}, {b.symbol.high}, {b.symbol.step}}}" for b in plan.bindings)),
        _table("int", (size(requirement.zero) for requirement in plan.requirements)),
        _table("Slot", (f"{{{_table('int', map(size, slot))}}}" for slot in plan.slots)),
        _table("Operand", operands),
        _table("Step", steps),
        _table("Run", (_run(run, plan, size) for run in plan.runs)),
    ]
    return "\n  {" + ",\n   ".join([*fields, _table("Instruction", size.instructions)]) + "}"


def op_type(position: int) -> str:
    return f"Partition{position}"


def plans_source(plans: Mapping[Target, Sequence[Plan]], guard: Plan | None, names: Mapping[int, str]) -> str:
    """`plans` are by target, the best last. `names` gives each kernel's symbol, by the kernel's id."""
    images = {target: image_symbol(target) for target in plans if target.device.needs_nvcc}
    if images:  # The driver looks kernels up by name.
        declarations = [f"extern const unsigned char {image}[];" for image in images.values()]
        names = {key: f'"{name}"' for key, name in names.items()}
    else:
        declarations = [f"Kernel {name};" for name in sorted(set(names.values()))]

    def target_row(target: Target) -> str:
        features = [feature.name.upper() for feature in target.features]
        tables = (_plan(plan, op_type(position), names) for position, plan in enumerate(plans[target]))
        needs = f'"{", ".join(features)}", {" | ".join(features) or 0}'
        device_code = f"{images.get(target, 0)}, {int(target.overlaps_launches)}"
        return f'{{"{target}", {needs}, {_table("Plan", tables)}, {device_code}}}'

    guard_row = f"(const Plan[]){{{_plan(guard, GUARD_OP_TYPE, {})}}}" if guard else "0"
    targets = _table("Target", map(target_row, plans))
    library = f"const Library kiln_library = {{KILN_DOMAIN, {guard_row}, {targets}}};\n"
    return "\n".join(['#include "core/plan.h"', *declarations, library])
