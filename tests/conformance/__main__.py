"""Compile each of onnx's node cases that ONNX Runtime passes, and compare the artifact with ONNX Runtime."""

import argparse
import re
import sys
from collections import Counter
from functools import partial

from tests.conformance.cases import node_cases
from tests.conformance.judging import COMPILED, FAILED, OUTCOMES, WRONG, judge
from tests.support.devices import add_target_option, device_for
from tests.support.workers import map_on_cores

LEAST_COMPILED = 1050  # of the non-expanded cases


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    parser.add_argument("pattern", nargs="?", help="run only the cases whose names match this expression")
    add_target_option(parser)
    arguments = parser.parse_args()
    with device_for(arguments.target):
        sys.exit(run(arguments.pattern, arguments.target))


def run(pattern, target):
    cases = [case for case in node_cases() if re.search(pattern or "", case.name)]
    plain, expanded = [], []
    cases.sort(key=lambda case: case.expanded)
    verdicts = map_on_cores(partial(_verdict, target=target), cases, target)
    for case, verdict in zip(cases, verdicts, strict=True):
        if verdict is not None:
            (expanded if case.expanded else plain).append(verdict)
            print(f"{verdict.outcome:12}{case.name}  {verdict.reason}".rstrip(), flush=True)
    print(f"\nONNX Runtime passes {len(plain) + len(expanded)} of {len(cases)} cases.")
    summarise("Non-expanded", plain)
    summarise("Expanded", expanded)
    return shortfall(plain, expanded, least_compiled=0 if pattern else LEAST_COMPILED)


def _verdict(case, target):
    """None unless ONNX Runtime passes the case."""
    reference = case.reference()
    return None if reference is None else judge(case, reference, target)


def summarise(title, verdicts):
    print(f"\n{title} cases: {len(verdicts)}")
    for outcome in OUTCOMES:
        reasons = Counter(verdict.reason for verdict in verdicts if verdict.outcome == outcome)
        print(f"{reasons.total():6} {outcome}")
        for reason, count in reasons.most_common():
            if reason:
                print(f"{count:12} {reason}")


def shortfall(plain, expanded, least_compiled):
    """Why the run does not pass, or None."""
    if not plain and not expanded:
        return "No case ran. Check the pattern."
    if bad := sum(verdict.outcome in (WRONG, FAILED) for verdict in plain + expanded):
        return f"{bad} cases are wrong or failed."
    if (compiled := sum(verdict.outcome == COMPILED for verdict in plain)) < least_compiled:
        return f"Only {compiled} non-expanded cases compiled; at least {least_compiled} must."
    return None


if __name__ == "__main__":
    main()
