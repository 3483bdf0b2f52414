"""Ops without a rule of ours, lowered through TVM's ONNX converters.

One node is converted to Relax and legalized (`conversion`), and the blocks of its functions become Kiln's own
ops (`blocks`, `scalars`), which fuse like any others. The converters are silently wrong in places, so only
what `table` lists is tried. TVM is imported when the first such node is met.
"""

from functools import partial

import kiln.compiler.frontend.lower.rules  # noqa: F401 (ours register first, and win)
from kiln.compiler.frontend.lower.converted.table import CHECKED, Checked, Request
from kiln.compiler.frontend.lower.operation import Operation
from kiln.compiler.frontend.lower.registry import all_rules, rule
from kiln.compiler.ir.expr import Tensor
from kiln.compiler.ir.program_builder import ProgramBuilder

__all__ = ["CHECKED", "Checked"]


def _lower(checked: Checked, b: ProgramBuilder, op: Operation) -> list[Tensor]:
    operands = {position: op.tensor(position) for position in range(len(op.node.inputs)) if op.has(position)}
    request = Request(checked.op_type, op.node.opset, operands, op.node.attributes)
    request = checked.prepare(b, request)

    from kiln.compiler.frontend.lower.converted.blocks import translate
    from kiln.compiler.frontend.lower.converted.conversion import convert

    return translate(b, convert(request), request.tensors())[: checked.outputs]


def _register() -> None:
    ours = {(each.domain, each.op_type) for each in all_rules()}
    for checked in CHECKED:
        if (checked.domain, checked.op_type) not in ours:
            rule(
                checked.op_type,
                domain=checked.domain,
                since=checked.opsets[0],
                until=checked.opsets[-1],
                dtypes=checked.dtypes,
                attributes=checked.attributes,
            )(partial(_lower, checked))


_register()
