"""Builds and judges cases in disposable processes, so that a crash is a finding like any other."""

from kiln.compiler.support.disposable import Failure, attempt_each
from tests.fuzz.building import Built, build_all
from tests.fuzz.judging import Fault, Verdict, judge

SECONDS = 120


def try_all(cases, scratch, target):
    """A Verdict or a LeftOnOrt for each case. One process, and so one CUDA context, runs them all."""
    results = dict(zip(cases, build_all(cases, scratch, target), strict=True)) if cases else {}
    built = [case for case in cases if isinstance(results[case], Built)]
    results |= zip(built, attempt_each(lambda case: judge(case, results[case]), built, SECONDS), strict=True)
    return [
        Verdict(fault=Fault(f"{each.message}\n{each.trace[-800:]}")) if isinstance(each, Failure) else each
        for each in results.values()
    ]
