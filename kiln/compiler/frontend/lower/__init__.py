"""From graph nodes to a tensor program, one small rule for each op.

To add an op, write one function in `rules/` under `@rule`, or under `@pointwise` if it is element-wise.
"""

from kiln.compiler.frontend.lower import rules
from kiln.compiler.frontend.lower.lowering import lower_nodes, refusal
from kiln.compiler.frontend.lower.registry import Rule, all_rules, missing_rule
from kiln.compiler.frontend.lower.specializing import lower_partition
from kiln.compiler.ir.program_builder import Unsupported

__all__ = [
    "Rule",
    "Unsupported",
    "all_rules",
    "lower_nodes",
    "lower_partition",
    "missing_rule",
    "refusal",
    "rules",
]
