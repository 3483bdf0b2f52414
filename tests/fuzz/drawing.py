"""The case of a seed."""

import random
from functools import cache

import numpy as np

from kiln.compiler.frontend.lower import all_rules
from tests.fuzz.cases import Case, Node, Rejected, Tensor, ops
from tests.fuzz.draft import Draft, name_of, schema_of
from tests.fuzz.generators import GENERATORS, MOTIFS

OLDEST_OPSET = 7  # ORT promises no older one.
_TRIES = 40
# Many of the later nodes are of these ops, which fusion moves into their neighbours.
_GLUE = ops("Add Mul Sub Relu Cast Transpose Reshape Slice Concat Where Pad ReduceSum Greater")


def draw_case(seed):
    """Seeds take turns at the rule of their first node, so a run of them covers every rule."""
    rules, chance = all_rules(), random.Random(seed)
    rule = rules[seed % len(rules)]
    opsets = [opset for opset in _opsets() if _exists(rule, opset)]
    for attempt in range(_TRIES):
        g = Draft((seed, attempt), chance.choice(opsets))
        if g.attempt(rule, GENERATORS[name_of(rule)]):
            break
    else:
        raise Rejected(f"ORT took no {name_of(rule)} node")
    later = [each for each in rules if _exists(each, g.opset)]
    glue = [each for each in later if name_of(each) in _GLUE]
    for _ in range(g.pick(0, 1, 1, 2, 2, 3)):
        any(_grow(g, later, glue) for _ in range(_TRIES))
    read = {name for node in g.nodes for name in node.reads}
    made = [name for node in g.nodes for name in node.outputs if name]
    outputs = tuple(name for name in made if name not in read or g.maybe(0.15))
    feeds = tuple(feed for feed in g.feeds if feed.keys() >= g.tensors.keys())
    return Case(seed, tuple(g.nodes), outputs, g.tensors, g.constants, feeds)


def _grow(g, rules, glue):
    if g.maybe(0.02):
        return g.attempt(None, g.pick(*MOTIFS))
    rule = g.pick(*(glue if g.maybe(0.3) else rules))
    return g.attempt(rule, GENERATORS[name_of(rule)])


def _exists(rule, opset):
    # ORT has one op of its own in the standard's domain, which no opset has a schema for.
    is_standard = not rule.domain and schema_of(rule.op_type, rule.opsets[-1])
    return not is_standard or (opset in rule.opsets and schema_of(rule.op_type, opset))


@cache
def _opsets():
    """Those that the installed ORT loads."""

    def loads(opset):
        try:
            return Node("Identity", (Tensor("x", "float32", ()),), ("y",), {}, opset).run([np.float32(0)])
        except Rejected:
            return False

    return list(filter(loads, range(OLDEST_OPSET, max(rule.opsets.stop for rule in all_rules()))))
