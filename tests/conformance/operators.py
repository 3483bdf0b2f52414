"""Writes the table of docs/operators.md from the rules: `python -m tests.conformance.operators`."""

from pathlib import Path

from kiln.compiler.frontend.lower import all_rules
from kiln.compiler.frontend.lower.registry import NEWEST_OPSET, NUMBERS
from kiln.compiler.ir.expr import DTYPES, FLOATS, INTEGERS, SIGNED

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"

_FAMILIES = {"any": DTYPES, "numbers": NUMBERS, "floats": FLOATS, "integers": INTEGERS, "signed": SIGNED}
# What a rule declines in its body, which the registry cannot tell.
_OTHER_LIMITS = {
    "Loop": ["see [Control flow](#control-flow)"],
    "Scan": ["see [Control flow](#control-flow)"],
    "DFT": ["a fixed length with no prime factor above 2,048", "no one-sided inverse"],
    "DeformConv": ["two spatial axes"],
    "Det": ["a fixed size, up to 8 rows"],
    "STFT": ["a real signal", "frames as in DFT"],
    "ai.onnx.ml.LinearClassifier": ["integer labels, with coefficients for each"],
    "com.microsoft.DynamicQuantizeLSTM": ["constant weights"],
}

_HEADING = "## Compiled operators"
_INTRODUCTION = f"""\
{_HEADING}

Types are those of the first input. "any" is bool and all numbers, "floats" are float16, float32 and float64,
and integers have 8 to 64 bits. Opsets after {NEWEST_OPSET} stay on ORT.
"""


def page():
    header = "| Operator | Opsets | Types | Limits |\n| --- | --- | --- | --- |"
    prose = PAGE.read_text(encoding="utf-8").partition(_HEADING)[0]
    return prose + "\n".join([_INTRODUCTION, header, *map(_row, all_rules()), ""])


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
