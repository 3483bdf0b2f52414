"""Cuts a failing case down to the fewest nodes and the plainest values that still fail."""

from dataclasses import replace

import numpy as np

from kiln.compiler.support.disposable import Failure, attempt
from tests.fuzz.building import build_all
from tests.fuzz.cases import Rejected
from tests.fuzz.judging import Comparison, Fault, Verdict
from tests.fuzz.trials import SECONDS, try_all

_MOST_RUNS = 24
_TRIALS = 6  # for each step; the last is then judged in full


def shrink(case, fault, scratch, target):
    """Returns the smaller case and its fault."""
    if fault.feed is not None:
        case = replace(case, feeds=(fault.feed,))
    while smaller := _smaller(case):
        verdicts = zip(smaller, try_all(smaller, scratch, target), strict=True)
        found = next(((each, v.fault) for each, v in verdicts if isinstance(v, Verdict) and v.fault), None)
        if not found:
            break
        case, fault = found
    if fault.feed is not None:
        (built,) = build_all([case], scratch, target)
        plainer = attempt(lambda: _with_plain_values(Comparison(case, built), fault), SECONDS)
        fault = fault if isinstance(plainer, Failure) else plainer
    return case, fault


def _smaller(case):
    """Each node alone, and the graph without its first node, its last node or some outputs."""
    nodes = case.nodes

    def part(run):
        read = {name for node in run for name in node.reads} - set(case.outputs)
        return case.only(run, [name for node in run for name in node.outputs if name and name not in read])

    found = [*(part([node]) for node in nodes), part(nodes[1:]), part(nodes[:-1])] if len(nodes) > 1 else []
    if len(nodes) > 1 and len(case.outputs) > 1:
        found += [case.only(nodes, [name]) for name in case.outputs]
    return sorted(filter(_loads, found), key=lambda each: len(each.nodes))


def _loads(case):
    try:
        return bool(case.session())
    except Rejected:
        return False


def _with_plain_values(comparison, fault):
    """Sets ever smaller runs of each floating-point input to 1, for as long as the fault stays."""
    first = fault
    for name in comparison.case.inputs:
        runs = [(0, fault.feed[name].size)] if fault.feed[name].dtype.kind == "f" else []
        for start, stop in runs:
            array = fault.feed[name].copy()
            array.flat[start:stop] = 1
            if isinstance(outcome := comparison.outcome(fault.feed | {name: array}, _TRIALS), Fault):
                fault = outcome
            elif stop - start > 1 and len(runs) < _MOST_RUNS:
                runs += [(start, (start + stop) // 2), ((start + stop) // 2, stop)]
    return fault if isinstance(comparison.outcome(fault.feed), Fault) else first


def describe(case, fault):
    lines = [f"seed {case.seed}: {fault.message}", case.text()]
    for name, array in case.given(fault.feed).items() if fault.feed else ():
        lines.append(f"{name} {list(array.shape)} = {_values(array)}")
    return "\n".join(lines)


def _values(array):
    if array.size <= 12 or array.dtype.kind != "f":
        return np.array2string(array.ravel(), separator=", ", threshold=40, max_line_width=200)
    others = [f"{list(map(int, at))}: {array[tuple(at)]!s}" for at in np.argwhere(array != 1)]
    return "ones" + " but " * bool(others) + ", ".join(others[:12]) + ", ..." * (len(others) > 12)
