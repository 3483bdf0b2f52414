"""Builds programs into one library of ONNX Runtime custom ops, which needs only the system's C library."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from kiln.base.errors import quote
from kiln.compiler.frontend.graph.model import Value
from kiln.compiler.frontend.partition import CustomNode, Guard
from kiln.compiler.fusion import PASSES as PASSES
from kiln.compiler.fusion.fused import Fused, Schedule
from kiln.compiler.fusion.tuning import Tuning, Variant
from kiln.compiler.ir.dims import Symbol, evaluate
from kiln.compiler.ir.program import Program
from kiln.compiler.link import relax_module, toolchain
from kiln.compiler.link.backends import backend_for
from kiln.compiler.link.emit_c import GUARD_OP_TYPE, op_type, plans_source
from kiln.compiler.link.phases import schedule_phases
from kiln.compiler.link.plan import Plan, guard_ports, make_plan
from kiln.compiler.link.weights import Weights, lay_out_weights
from kiln.compiler.support.cache import compiler_fingerprint
from kiln.target import Target, best_last, levels_here
from kiln.target.record import LINUX


@dataclass(frozen=True)
class BuildSettings:
    target: Target
    threads: int
    usual: Mapping[Symbol, int]
    disabled_passes: frozenset[str] = frozenset()
    debug_dir: Path | None = None
    variants: Mapping[str, Variant] = field(default_factory=dict)  # by `KernelInfo.site`
    also_disabled: Mapping[int, Set[str]] = field(default_factory=dict)  # passes, by a program's position
    other_levels: tuple[Target, ...] = ()  # more targets in the library, which take no variants
    started: float = field(default_factory=time.time)  # kernels that were cached before this count as reused
    os: str = LINUX  # It changes the object code alone, and no schedule or plan.

    @property
    def tuning(self) -> Tuning:
        return Tuning(self.target, self.threads, self.usual, self.disabled_passes, self.variants)


@dataclass(frozen=True)
class KernelInfo:
    name: str
    family: str
    nodes: tuple[str, ...]
    site: str  # the kind and sizes of its matmul or convolution, or empty
    flops: int  # at the usual sizes, over all the iterations of its loop
    traffic: int  # the bytes that it must read and write there
    reused: bool  # it came from the cache of an earlier compile
    tuned: bool  # a measured search chose its schedule
    is_idle: bool = False  # it does not run at the usual sizes
    needs_its_level: bool = False  # as in `Fused`
    multiplies_float32: bool = False  # likewise


@dataclass(frozen=True)
class CustomOp:
    op_type: str
    inputs: tuple[str, ...]  # Its node takes these, and then the weights.
    attributes: Mapping[str, str]
    weights: Weights
    kernels: tuple[KernelInfo, ...] = ()  # without those for unequal sizes under one name


@dataclass(frozen=True)
class Library:
    domain: str
    ops: tuple[CustomOp, ...]
    guard: CustomNode | None = None

    def node(self, op: CustomOp, outputs: tuple[Value, ...]) -> CustomNode:
        return CustomNode(self.domain, op.op_type, op.attributes, op.inputs, outputs, op.weights)


def build_library(
    programs: Sequence[Program], settings: BuildSettings, path: Path, guard: Guard | None = None
) -> Library:
    tuning, backend = settings.tuning, backend_for(settings.target)
    timed = levels_here(settings.target)[-1]

    def scheduled(position: int, target: Target) -> Schedule:
        disabled = tuning.disabled_passes.union(settings.also_disabled.get(position, ()))
        variants = tuning.variants if target == timed else {}
        chosen = replace(tuning, target=target, disabled_passes=disabled, variants=variants)
        return schedule_phases(programs[position], chosen, backend.schedule)

    by_target = {
        target: [scheduled(position, target) for position in range(len(programs))]
        for target in best_last([*settings.target.levels, *settings.other_levels])
    }
    kernels_of = {
        target: [(_name(call.kernel), call.kernel) for schedule in each for call in schedule.calls]
        for target, each in by_target.items()
    }
    for level in settings.target.levels[1:]:
        if not any(kernel.needs_its_level for _, kernel in kernels_of[level]):
            if timed == level:  # Its kernels took the variants, and serve every GPU.
                timed = settings.target
                by_target[timed], kernels_of[timed] = by_target[level], kernels_of[level]
            del by_target[level], kernels_of[level]
    targets = list(by_target)
    schedules = list(zip(*by_target.values(), strict=True))  # by program, and then by target
    layouts = lay_out_weights(schedules)
    plans = {
        target: [
            make_plan(p, s[nth], w[nth], tuning) for p, s, w in zip(programs, schedules, layouts, strict=True)
        ]
        for nth, target in enumerate(targets)
    }
    named = list(chain(*kernels_of.values()))
    names = {id(kernel): name for name, kernel in named}
    built = {
        target: backend.objects(dict(each), target.on(settings.os)) for target, each in kernels_of.items()
    }
    files = dict.fromkeys(path for each in built.values() for path in each.values())
    ports = guard_ports(guard) if guard else None
    source = plans_source(plans, ports, names)
    # A library and a model from different builds then fail to load, instead of running the wrong kernels.
    domain = "ai.kiln." + _digest(compiler_fingerprint(), source)
    toolchain.link(source, domain, list(files), settings.target.on(settings.os), path)
    if settings.debug_dir:
        settings.debug_dir.mkdir(parents=True, exist_ok=True)
        (settings.debug_dir / "plans.c").write_text(source)
        for name, kernel in dict(named).items():
            (settings.debug_dir / f"{name}.tir").write_text(backend.prim_func(kernel, name).script())

    def kernels(schedule: Schedule) -> tuple[KernelInfo, ...]:
        runs = (run for run in schedule.runs if not run.is_unusual)
        calls = ((call, names[id(call.kernel)], run.iterations) for run in runs for call in run.calls)
        return tuple(
            KernelInfo(
                name,
                call.kernel.family,
                call.origins,
                call.site,
                evaluate(call.kernel.flops * iterations, settings.usual),
                call.kernel.traffic(tuning),
                built[timed][name].stat().st_mtime < settings.started,
                tuning.at(call.site).variant != Variant(),
                evaluate(iterations, settings.usual) == 0,
                call.kernel.needs_its_level,
                call.kernel.multiplies_float32,
            )
            for call, name, iterations in calls
        )

    ops = (
        _custom_op(op_type(position), program.inputs, plan, kernels(by_target[timed][position]))
        for position, (program, plan) in enumerate(zip(programs, plans[timed], strict=True))
    )
    library = Library(domain, tuple(ops))
    if not (guard and ports):
        return library
    return replace(
        library, guard=library.node(_custom_op(GUARD_OP_TYPE, guard.inputs, ports), (guard.clock,))
    )


def schedules(programs: Sequence[Program], settings: BuildSettings) -> list[Schedule]:
    """For the target alone, and none of its other levels."""
    backend = backend_for(settings.target)
    return [schedule_phases(program, settings.tuning, backend.schedule) for program in programs]


def build_tvm_module(program: Program, settings: BuildSettings, path: Path) -> None:
    backend = backend_for(settings.target)
    schedule = backend.schedule(program, settings.tuning)
    objects = backend.objects({_name(call.kernel): call.kernel for call in schedule.calls}, settings.target)
    module = relax_module.relax_module(program, schedule, _name, settings.threads)
    relax_module.export(module, list(objects.values()), settings.target, path)


def _digest(*items: object) -> str:
    return hashlib.sha256(repr(items).encode()).hexdigest()[:20]


def _name(kernel: Fused) -> str:
    return f"kernel_{_digest(kernel)}"


def _custom_op(
    name: str, inputs: Iterable[str], plan: Plan, kernels: tuple[KernelInfo, ...] = ()
) -> CustomOp:
    """With all the attributes that the host reads. `with_timeout_and_shape_log` fills in the blank ones."""
    attributes = {
        "labels": _labels(inputs, plan),
        "stamp": plan.weights.stamp,
        "timeout": "",
        "logged_axes": "",
    }
    return CustomOp(name, tuple(inputs), attributes, plan.weights, kernels)


def _labels(inputs: Iterable[str], plan: Plan) -> str:
    """What the host's error messages say, a line for each input, symbol and requirement.

    These hold the model's own names, so they travel in the node's attribute and never in C.
    """
    shapes = (", ".join(map(str, port.shape)) for port in plan.inputs)
    lines = [
        *(f"{quote(name)} [{shape}]" for name, shape in zip([*inputs, "weights"], shapes, strict=True)),
        *(quote(binding.symbol.name) for binding in plan.bindings),
        *(requirement.message for requirement in plan.requirements),
    ]
    return "".join("".join(c if c.isprintable() else "?" for c in line[:400]) + "\n" for line in lines)
