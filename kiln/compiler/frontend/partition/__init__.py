"""Decide what is compiled: a verdict for each node, then groups, then one custom op for each group."""

from kiln.compiler.frontend.partition.guard import Guard, guard_for, with_timeout_and_shape_log
from kiln.compiler.frontend.partition.model_file import write_model
from kiln.compiler.frontend.partition.partitioning import Group, Partitioning, plan_partitions
from kiln.compiler.frontend.partition.replacement import CustomNode, calls_alone, contract, unchanged
from kiln.compiler.frontend.partition.verdicts import Reason, blocklisted, judge
from kiln.compiler.frontend.partition.work import arithmetic

__all__ = [
    "CustomNode",
    "Group",
    "Guard",
    "Partitioning",
    "Reason",
    "arithmetic",
    "blocklisted",
    "calls_alone",
    "contract",
    "guard_for",
    "judge",
    "plan_partitions",
    "unchanged",
    "with_timeout_and_shape_log",
    "write_model",
]
