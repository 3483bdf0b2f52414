"""Fuzzes a run of seeds, and keeps count of what became of them."""

import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from kiln.compiler.support.disposable import Failure, attempt_each
from tests.fuzz.building import LeftOnOrt
from tests.fuzz.cases import Rejected
from tests.fuzz.drawing import draw_case
from tests.fuzz.judging import REJECTED
from tests.fuzz.shrinking import describe, shrink
from tests.fuzz.trials import SECONDS, try_all
from tests.support.workers import map_on_cores

BATCH = 100  # graphs in one library


@dataclass
class Tally:
    graphs: Counter = field(default_factory=Counter)
    feeds: Counter = field(default_factory=Counter)
    ops: Counter = field(default_factory=Counter)  # in the graphs that were compared
    refusals: Counter = field(default_factory=Counter)
    findings: list = field(default_factory=list)  # of text

    def add(self, other):
        self.graphs += other.graphs
        self.feeds += other.feeds
        self.ops += other.ops
        self.refusals += other.refusals
        self.findings += other.findings

    def summary(self):
        lines = []
        for title, counts in (("graphs", self.graphs), ("feeds of the compared graphs", self.feeds)):
            lines += [f"{counts.total():,} {title}", *(f"{n:9,} {what}" for what, n in counts.most_common())]
        return "\n".join([*lines, f"{len(self.ops)} ops were compared, in {self.ops.total():,} nodes"])


def fuzz(seeds, report=lambda _: None, shrinks=True, target="cpu"):
    """`report` hears of each batch's findings as it ends, in the order of the seeds."""
    batches = [seeds[start : start + BATCH] for start in range(0, len(seeds), BATCH)]
    total = Tally()
    for tally in map_on_cores(partial(_fuzz_batch, shrinks=shrinks, target=target), batches, target):
        total.add(tally)
        for finding in tally.findings:
            report(finding)
    return total


def _fuzz_batch(seeds, shrinks, target):
    tally = Tally()
    with tempfile.TemporaryDirectory() as scratch:
        cases = _draw_all(seeds, tally)
        for case, verdict in zip(cases, try_all(cases, scratch, target), strict=True):
            if isinstance(verdict, LeftOnOrt):
                tally.graphs["left on ORT"] += 1
                tally.refusals[verdict.reason] += 1
                continue
            is_compared = verdict.feeds.total() > verdict.feeds[REJECTED]
            tally.graphs["wrong" if verdict.fault else "compared" if is_compared else REJECTED] += 1
            tally.feeds += verdict.feeds
            tally.ops.update(node.op for node in case.nodes if is_compared)
            if verdict.fault:
                found = (case, verdict.fault)
                tally.findings.append(describe(*(shrink(*found, scratch, target) if shrinks else found)))
    return tally


def _draw_all(seeds, tally):
    cases = []
    for seed, case in zip(seeds, attempt_each(_draw, seeds, SECONDS), strict=True):
        if isinstance(case, Failure) and case.kind == "error":
            tally.graphs["not drawn"] += 1
            tally.findings.append(f"seed {seed}: a generator is broken: {case.trace[-400:]}")
        elif case is None or isinstance(case, Failure):  # Some graphs crash ORT.
            tally.graphs[REJECTED] += 1
        else:
            cases.append(case)
    return cases


def _draw(seed):
    try:
        case = draw_case(seed)
        session = case.session()
    except Rejected:
        return None
    for feed in case.feeds:
        with suppress(Exception):  # Only a crash matters here, which must not be blamed on Kiln later.
            session.run(None, case.given(feed))
    return case
