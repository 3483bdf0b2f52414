"""Writes the lists of docs/operators.md from the source: `python -m tests.conformance.operators`."""

from collections import defaultdict
from pathlib import Path

from kiln.compiler.check.original.differences import KNOWN_DIFFERENCES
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
    "ai.onnx.ml.Imputer": ["a vector or a matrix"],
    "ai.onnx.ml.TreeEnsemble": ["see [Tree ensembles](#tree-ensembles)"],
    "ai.onnx.ml.TreeEnsembleClassifier": ["see [Tree ensembles](#tree-ensembles)"],
    "ai.onnx.ml.TreeEnsembleRegressor": ["see [Tree ensembles](#tree-ensembles)"],
    "com.microsoft.DynamicQuantizeLSTM": ["constant weights"],
    "com.microsoft.MoE": ["constant weights, and none for `fc3`"],
    "com.microsoft.QMoE": [
        "constant weights, and none for `fc3`",
        "prepacked weights, as GenAI's builder writes for CUDA, only in blocks of 4 bits",
    ],
}

_HEADING = "## Where results can differ from ORT's"
_DIFFERENCES = f"""\
{_HEADING}

Exact operators give ORT's very bits, and the others agree to 1e-5 in float32, or to four times ORT's own \
rounding noise.
exp, log, erf, tanh, sigmoid, sin and cos are within 6e-7. These are the exceptions:
"""
_INTRODUCTION = f"""\
## Compiled operators

Operators are grouped by the types of their first input: "any" is bool and all numbers,
"floats" have 16 to 64 bits, and "integers" 8 to 64.
Brackets give the opsets, where those are not 1 to {NEWEST_OPSET}. Later opsets stay on ORT.
"""


def page():
    prose = PAGE.read_text(encoding="utf-8").partition(_HEADING)[0]
    rules = list(all_rules())
    domains = dict.fromkeys(rule.domain for rule in rules)
    sections = [_domain(domain, [rule for rule in rules if rule.domain == domain]) for domain in domains]
    differences = [f"- **{each.heading}.** {each.text}" for each in KNOWN_DIFFERENCES]
    return prose + "\n".join([_DIFFERENCES, *differences, "", _INTRODUCTION, *sections])


def _domain(domain, rules):
    by_types, by_limit = defaultdict(list), defaultdict(list)
    for rule in rules:
        by_types[_types(rule.dtypes)].append(rule.op_type + _opsets(rule))
        siblings = [other for other in rules if other.op_type == rule.op_type]
        for limit in _limits(rule):
            in_every_opset = all(limit in _limits(other) for other in siblings)
            by_limit[limit].append(rule.op_type + ("" if in_every_opset else _opsets(rule)))
    types = [f"- **{types}:** {', '.join(names)}" for types, names in by_types.items()]
    limits = [f"- {', '.join(dict.fromkeys(names))}: {limit}" for limit, names in by_limit.items()]
    return "\n".join(
        [
            f"### {domain or 'ai.onnx'}",
            "",
            *types,
            "",
            "These compile only with the attribute values and limits shown:",
            "",
            *limits,
            "",
        ]
    )


def _opsets(rule):
    first, last = rule.opsets[0], rule.opsets[-1]
    if rule.domain or (first, last) == (1, NEWEST_OPSET):
        return ""
    if last == NEWEST_OPSET:
        return f" ({first}+)"
    return f" ({first})" if first == last else f" ({first}-{last})"


def _limits(rule):
    limits = [
        f"`{attribute}` {', '.join(map(str, choices))}"
        for attribute, choices in sorted(rule.attributes.items())
        if choices is not None
    ]
    return limits + _OTHER_LIMITS.get(".".join(filter(None, (rule.domain, rule.op_type))), [])


def _types(dtypes):
    names = []
    for family, members in _FAMILIES.items():
        if set(members) <= set(dtypes):
            names.append(family)
            dtypes = [dtype for dtype in dtypes if dtype not in members]
    return ", ".join([*names, *dtypes])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
