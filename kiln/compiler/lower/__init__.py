"""From graph nodes to a tensor program, one small rule for each op.

To add an op, write one function in `rules/` under `@rule`, or under `@pointwise` if it is element-wise.
"""

from kiln.compiler.lower import converted, rules
from kiln.compiler.lower.builder import Unsupported
from kiln.compiler.lower.lowering import lower_nodes, refusal
from kiln.compiler.lower.registry import Rule, all_rules

__all__ = ["Rule", "Unsupported", "all_rules", "converted", "lower_nodes", "refusal", "rules"]
