"""Check a build, and decide what gives way when it fails: the precision, tensor cores, or else the nodes."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from kiln.compiler.building import Built
from kiln.compiler.check import Checker, Outcome
from kiln.compiler.disposable import Failure
from kiln.compiler.graph.model import Node
from kiln.compiler.partition import Plan
from kiln.compiler.precision import Miss, Selection
from kiln.compiler.repair import Fault, Finding, Repair
from kiln.errors import CompileError, VerificationError

Checked: TypeAlias = tuple[Sequence[Outcome], Outcome | None]  # each partition, and the whole model


def check_build(checker: Checker, plan: Plan, built: Built) -> Checked:
    """The outcome for each partition, and for the whole model unless a partition has failed."""
    if plan.groups and not plan.reasons:  # One partition is the whole model, so one check serves for both.
        whole = checker.model(built.directory)
        if not whole.fault:
            return [whole], whole
    parts = checker.partitions(built.directory, built.edges)
    return parts, None if any(part.fault for part in parts) else checker.model(built.directory)


def has_fault(parts: Sequence[Outcome], whole: Outcome | None) -> bool:
    return any(part.fault for part in parts) or bool(whole and whole.fault and whole.comparable)


def after_fault(repair: Repair, selection: Selection, plan: Plan, result: Checked | Failure) -> list[Finding]:
    """A fault that goes away in fp32 sends nodes back to fp32. Any other goes to `repair`."""

    def rebuilt(narrow: Sequence[Node], checker: Checker | None) -> Checked | Failure:
        builder = replace(repair.builder, narrow=selection.dtypes(narrow))
        if isinstance(built := builder.artifact(plan), Failure):
            return built
        with builder.stopwatch.sharing():
            checked = check_build(checker, plan, built) if checker else ((), None)
        shutil.rmtree(built.directory)
        return checked

    if narrow := selection.compiled_in(plan):
        miss, result = Miss.among(_outcomes(result)), rebuilt([], repair.checker)
        if miss and not Miss.among(_outcomes(result)):
            checker = selection.loosened(repair.checker, narrow) if repair.checker else None
            selection.after_miss(miss, narrow, checker, lambda nodes, each: _outcomes(rebuilt(nodes, each)))
            return []
    if isinstance(result, Failure):
        return _after_failed_build(repair, plan, result)
    return _after_failed_check(repair, plan, *result)


def _outcomes(result: Checked | Failure) -> list[Outcome]:
    """Those that prove something."""
    if isinstance(result, Failure):
        return [Outcome(fault=f"building it failed: {result.message}", code="build_failed", excess=math.inf)]
    parts, whole = result
    return [*parts, whole] if whole and whole.comparable else [*parts]


def _after_failed_build(repair: Repair, plan: Plan, failure: Failure) -> list[Finding]:
    if plan.groups:
        return repair.after_failed_build(plan.groups, failure)
    repair.builder.require_toolchain()
    raise CompileError(f"The artifact cannot be written: {failure.message}.")


def _after_failed_check(
    repair: Repair, plan: Plan, parts: Sequence[Outcome], whole: Outcome | None
) -> list[Finding]:
    blamed: list[Finding] = []
    for group, part in zip(plan.groups, parts, strict=True):
        if fault := Fault.of(part):
            blamed += repair.after_failed_partition(group, fault)
    if whole is None or (fault := Fault.of(whole)) is None:
        return blamed
    if plan.groups:
        errors = {group: part.max_error or 0.0 for group, part in zip(plan.groups, parts, strict=True)}
        return repair.give_back_half(sorted(errors, key=errors.__getitem__, reverse=True), fault)
    raise VerificationError(f"Even with nothing compiled, {fault.message}.")
