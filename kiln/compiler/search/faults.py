"""Check a build, and decide what to drop when it fails: the precision, tensor cores, or else the nodes."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from kiln.base.errors import CompileError, VerificationError
from kiln.compiler.check import Checker, Outcome
from kiln.compiler.check.checker import require_usable_gpu
from kiln.compiler.frontend.graph.model import Node
from kiln.compiler.frontend.partition import Partitioning
from kiln.compiler.measure.races import FailedWhileTimedError
from kiln.compiler.search.building import ArtifactBuilder, Built
from kiln.compiler.search.precision import Miss, Selection
from kiln.compiler.search.repair import Fault, FaultFinder, Finding
from kiln.compiler.search.result import Result
from kiln.compiler.support.disposable import Failure

Checked: TypeAlias = tuple[Sequence[Outcome], Outcome | None]  # each partition, and the whole model


def check_build(checker: Checker, plan: Partitioning, built: Built) -> Checked:
    """The outcome for each partition, and for the whole model unless a partition has failed."""
    if plan.groups and not plan.reasons:  # One partition is the whole model, so one check serves for both.
        whole = checker.model(built.directory)
        if not Fault.of(whole):
            return [whole], whole
    return checker.partitions_and_model(built.directory, built.edges)


def has_fault(parts: Sequence[Outcome], whole: Outcome | None) -> bool:
    return any(map(Fault.of, parts)) or bool(whole and whole.fault and whole.comparable)


def after_fault(
    repair: FaultFinder, selection: Selection, plan: Partitioning, result: Checked | Failure
) -> list[Finding]:
    """A fault that goes away in fp32 sends nodes back to fp32. Any other goes to `repair`.

    That also settles a wrong tensor-core kernel, node by node. The plain schedule costs a whole partition its
    speed, so it comes first only where rounding cannot be the cause, or where fp32 is forbidden.
    """

    def trial(narrow: Sequence[Node], checker: Checker | None) -> list[Outcome]:
        return _outcomes(_rebuilt(replace(repair.builder, narrow=selection.dtypes(narrow)), checker, plan))

    if narrow := selection.compiled_in(plan):
        checker = selection.loosened(repair.checker, narrow) if repair.checker else None
        builder, first = replace(repair.builder, narrow=selection.dtypes(narrow)), result
        has_failed = any(each.code in ("build_failed", "run_failed") for each in _outcomes(first))
        if has_failed and (saved := _saved_by_plain_schedule(builder, checker, plan, first)):
            return saved
        miss, result = Miss.among(_outcomes(first)), _rebuilt(repair.builder, repair.checker, plan)
        if miss and not Miss.among(_outcomes(result)):
            try:
                selection.after_miss(miss, narrow, checker, trial)
            except VerificationError:  # The nodes of precision_allow are to blame.
                if saved := _saved_by_plain_schedule(builder, checker, plan, first):
                    return saved
                raise
            return []
    if isinstance(result, Failure):
        return _after_failed_build(repair, plan, result)
    return _after_failed_check(repair, plan, *result)


def after_failed_timing(result: Result, error: FailedWhileTimedError) -> list[Finding]:
    """No check shows this fault, so it cannot be traced to a node, and whole partitions go back."""
    require_usable_gpu(error.failure)
    groups = dict(zip(result.built.edges, result.plan.groups, strict=True))
    suspects = [groups[edges] for edges in error.partitions]
    suspects = (
        suspects or sorted(groups.values(), key=lambda group: -len(group.nodes))[: (len(groups) + 1) // 2]
    )
    nodes = [node for group in suspects for node in group.nodes]
    return Fault("run_failed", f"running it failed: {error}").blame(nodes, nodes, "While it was timed")


def _rebuilt(builder: ArtifactBuilder, checker: Checker | None, plan: Partitioning) -> Checked | Failure:
    if isinstance(built := builder.artifact(plan), Failure):
        return built
    with builder.stopwatch.sharing():
        checked = check_build(checker, plan, built) if checker else ((), None)
    shutil.rmtree(built.directory)
    return checked


def _saved_by_plain_schedule(
    builder: ArtifactBuilder, checker: Checker | None, plan: Partitioning, result: Checked | Failure
) -> list[Finding]:
    """Empty unless the build passes once its failing partitions use no tensor cores."""
    parts = () if isinstance(result, Failure) else result[0]
    groups = [group for group, part in zip(plan.groups, parts, strict=False) if part.fault] or plan.groups
    nodes = [node for group in groups if builder.may_use_tensor_cores(group) for node in group.nodes]
    fault = next(filter(None, map(Fault.of, _outcomes(result))), None)
    if not nodes or fault is None:
        return []
    if Miss.among(_outcomes(_rebuilt(builder.without_tensor_cores(nodes), checker, plan))):
        return []
    return fault.rebuild(nodes, nodes)


def _outcomes(result: Checked | Failure) -> list[Outcome]:
    """Those that prove something."""
    if isinstance(result, Failure):
        return [Outcome(fault=f"building it failed: {result.message}", code="build_failed", excess=math.inf)]
    parts, whole = result
    return [each for each in (*parts, whole) if each and each.comparable]


def _after_failed_build(repair: FaultFinder, plan: Partitioning, failure: Failure) -> list[Finding]:
    if plan.groups:
        return repair.after_failed_build(plan.groups, failure)
    repair.builder.require_toolchain()
    raise CompileError(f"The artifact cannot be written: {failure.message}.")


def _after_failed_check(
    repair: FaultFinder, plan: Partitioning, parts: Sequence[Outcome], whole: Outcome | None
) -> list[Finding]:
    blamed: list[Finding] = []
    for group, part in zip(plan.groups, parts, strict=True):
        if fault := Fault.of(part):
            blamed += repair.after_failed_partition(group, fault)
    if whole is None or (fault := Fault.of(whole)) is None:
        return blamed
    if plan.groups:
        errors = {group: part.max_error or 0.0 for group, part in zip(plan.groups, parts, strict=True)}
        return repair.exclude_half(sorted(errors, key=errors.__getitem__, reverse=True), fault)
    raise VerificationError(f"Even with nothing compiled, {fault.message}.")
