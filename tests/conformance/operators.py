"""Writes docs/operators.md from the registry of rules: `python -m tests.conformance.operators`."""

from pathlib import Path

from kiln.compiler.frontend.lower import all_rules
from kiln.compiler.frontend.lower.registry import NEWEST_OPSET, NUMBERS
from kiln.compiler.ir.expr import DTYPES, FLOATS, INTEGERS, SIGNED

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"

_FAMILIES = {"any": DTYPES, "numbers": NUMBERS, "floats": FLOATS, "integers": INTEGERS, "signed": SIGNED}
# What a rule declines in its body, which the registry cannot tell.
_OTHER_LIMITS = {"RoiAlign": ["`sampling_ratio` above 0"]}

_INTRODUCTION = f"""\
# Operators

<!-- Generated. To update it, run: python -m tests.conformance.operators -->

Kiln compiles the operators below. Any other node stays on ONNX Runtime (ORT), as does a node with a type,
attribute or opset that its row does not cover. Operands that set a shape or an axis must be constants or
follow from the input sizes. `kiln explain` gives the reason for each node of your model that stays on ORT.
Nodes that only compute sizes or constants, such as Shape, are worked out at compile time and need no row.

`make conformance` compiles each node case of the onnx package that ORT passes, and compares the results.
With onnx 1.24, 981 of the 1,176 non-expanded cases compile whole, the rest stay on ORT, and none is wrong.

## Where results can differ from ORT's

- **NaN in ReduceMax, ReduceMin and Hardmax.** As in ORT, a NaN counts only when it is the first element.
  Kiln skips a later NaN. ORT's vector loops may also skip some of the numbers that follow it.
- **NaN in GlobalMaxPool, and in MaxPool without indices.** Kiln returns NaN. ORT keeps or drops the NaN
  depending on its position and the size of the window.
- **Softmax that only matmuls read.** A weight below 1.2e-38 of its row's largest counts as 0.
- **Fused attention.** Where the graph zeroes the weights of a query whose keys are all hidden, it gets 0
  even if a value is NaN or infinite. A Cast of the weights to float16 does not round them.
- **QLinearAveragePool and QLinearSoftmax.** A result that lies on a tie may be one step from ORT's.
- **Reshape to a computed size of 0.** A 0 copies the input's size. If the size was computed from the input's
  own sizes, and the copy would not also be 0, the call fails with a message. ORT may return a result.
- **Concat with a part that is empty on another axis.** The call fails with a message. ORT leaves a gap.

## Compiled operators

Types are those of the first input. "any" is bool and all numbers, "floats" are float16, float32 and float64,
and integers have 8 to 64 bits. Opsets after {NEWEST_OPSET} stay on ORT.
"""


def page():
    header = "| Operator | Opsets | Types | Limits |\n| --- | --- | --- | --- |"
    return "\n".join([_INTRODUCTION, header, *map(_row, all_rules()), ""])


def _row(rule):
    name = ".".join(filter(None, (rule.domain, rule.op_type)))
    first, last = rule.opsets[0], rule.opsets[0 if rule.domain else -1]
    limits = [
        f"`{attribute}`: {', '.join(map(str, choices))}"
        for attribute, choices in sorted(rule.attributes.items())
        if choices is not None
    ]
    limits += _OTHER_LIMITS.get(name, [])
    opsets = first if first == last else f"{first} to {last}"
    return f"| {name} | {opsets} | {_types(rule.dtypes)} | {'; '.join(limits)} |"


def _types(dtypes):
    names = []
    for family, members in _FAMILIES.items():
        if set(members) <= set(dtypes):
            names.append(family)
            dtypes = [dtype for dtype in dtypes if dtype not in members]
    return ", ".join([*names, *dtypes])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
