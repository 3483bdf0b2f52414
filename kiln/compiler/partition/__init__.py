"""Decide what is compiled: a verdict for each node, then groups, then one custom op for each group."""

from kiln.compiler.partition.arithmetic import arithmetic
from kiln.compiler.partition.contraction import Call, calls_alone, contract, unchanged
from kiln.compiler.partition.grouping import Group, Plan, plan_partitions
from kiln.compiler.partition.guard import guard_program
from kiln.compiler.partition.model_file import write_model
from kiln.compiler.partition.verdicts import Reason, blocklisted, judge

__all__ = [
    "Call",
    "Group",
    "Plan",
    "Reason",
    "arithmetic",
    "blocklisted",
    "calls_alone",
    "contract",
    "guard_program",
    "judge",
    "plan_partitions",
    "unchanged",
    "write_model",
]
