"""Runs a built case beside ORT, and decides whether a difference is a fault."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from tests.fuzz.cases import Node, Rejected
from tests.fuzz.declared import DECLARED, REFUSALS, anything, differs
from tests.fuzz.overlap import changed_in_place
from tests.fuzz.rounding import is_exact, run_shaken, shaken

# Of each value's own size. A graph of exact ops gets none.
TOLERANCES = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-7}
MARGIN = 4  # times the farthest that ORT's own result moved
TRIALS = 400  # Most differences are spanned by the first few.

EQUAL, REJECTED = "equal", "rejected by ORT"
UNOPTIMISED, ROUNDING = (
    "excused: ORT gives it without its optimiser",
    "excused: ORT's result moves with the last bits",
)


@dataclass(frozen=True)
class Fault:
    message: str
    feed: dict | None = None


@dataclass
class Verdict:
    feeds: Counter = field(default_factory=Counter)
    fault: Fault | None = None  # of the smallest feed that has one


def judge(case, built):
    comparison, verdict = Comparison(case, built), Verdict()
    for feed in sorted(case.feeds, key=lambda feed: sum(array.size for array in feed.values())):
        outcome = comparison.outcome(feed)
        verdict.feeds["wrong" if isinstance(outcome, Fault) else outcome] += 1
        if isinstance(outcome, Fault):
            verdict.fault = verdict.fault or outcome
    return verdict


class Comparison:
    def __init__(self, case, built):
        self.case, self.ours, self.theirs = case, built.session(), case.session()
        self.compiled_outputs = built.compiled_outputs
        self.is_exact = all(map(is_exact, case.nodes))
        # A float64 that was cast from a narrower type has no more bits than that had.
        has_narrow = any(tensor.dtype in ("float16", "float32") for tensor in case.tensors.values())
        self.tolerances = TOLERANCES | ({"float64": TOLERANCES["float32"]} if has_narrow else {})

    @cached_property
    def unoptimised(self):
        return self.case.session(optimize=False)

    def outcome(self, feed, trials=TRIALS):
        """A Fault, or why there is none."""
        given = self.case.given(feed)
        try:
            expected = self.theirs.run(None, given)
        except Exception:  # ORT's errors share no narrower base.
            return REJECTED
        try:
            actual = self.ours.run(None, given)
        except Exception as error:
            if heading := next((h for message, h in REFUSALS.items() if message in str(error)), None):
                return f"excused: {heading}"
            return Fault(f"the call fails: {error}", feed)
        for name, ours, theirs in zip(self.case.outputs, actual, expected, strict=True):
            if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
                return Fault(f"{name} is {ours.dtype}{ours.shape}, not {theirs.dtype}{theirs.shape}", feed)
        if name := changed_in_place(self.case, self.ours, given, actual, self.compiled_outputs):
            return Fault(f"{name} changes when outputs are bound over inputs", feed)
        with np.errstate(all="ignore"):
            return self._compare(feed, actual, expected, trials)

    def _compare(self, feed, actual, expected, trials):
        gaps = list(map(self._gap, actual, expected))
        if not any(gap.any() for gap in gaps):
            return EQUAL
        plain = self.unoptimised.run(None, self.case.given(feed))
        gaps = [
            np.array(np.minimum(gap, self._gap(a, b))) for gap, a, b in zip(gaps, actual, plain, strict=True)
        ]
        if not any(gap.any() for gap in gaps):
            return UNOPTIMISED
        used = set()
        if not self.is_exact and _within_spread(self.case, feed, actual, gaps, min(trials, 8), None):
            return ROUNDING
        if _within_spread(self.case, feed, actual, gaps, trials, used):
            return f"excused: {min(rule.heading for rule in used)}" if used else ROUNDING
        if not self.is_exact and self._within_float16_spread(feed, expected, gaps):
            return ROUNDING
        has_halves = any(tensor.dtype == "float16" for tensor in self.case.tensors.values())
        if has_halves and not self.is_exact and _within_unrounded_spread(self.case, feed, gaps, trials):
            return ROUNDING
        if has_halves and _declared_when_unrounded(self.case, feed, actual, gaps, trials, used):
            return f"excused: {min(rule.heading for rule in used)}" if used else ROUNDING
        name, gap, ours, theirs = next(
            each for each in zip(self.case.outputs, gaps, actual, expected, strict=True) if each[1].any()
        )
        at = tuple(map(int, np.unravel_index(gap.argmax(), gap.shape)))
        count = f"{np.count_nonzero(gap)} of {gap.size} differ"
        return Fault(f"{name}{list(at)} is {ours[at]!s}, and ORT gives {theirs[at]!s} ({count})", feed)

    def _within_float16_spread(self, feed, expected, gaps):
        """Node by node, every float16 is rounded and may overflow.

        So the whole graph gets other last bits too.
        """
        rng, given = np.random.default_rng(self.case.seed), self.case.given(feed)
        for _ in range(16 * any(x.dtype == np.float16 for x in given.values())):
            moved = {name: shaken(x, rng) if x.dtype == np.float16 else x for name, x in given.items()}
            for gap, before, after in zip(gaps, expected, self.theirs.run(None, moved), strict=True):
                spread = _distance(before, after) if before.shape == after.shape else 0
                gap[np.isfinite(spread) & (gap <= spread)] = 0
        return not any(gap.any() for gap in gaps)

    def _gap(self, ours, theirs):
        """How far each value is off, or 0 where that is within the tolerance."""
        gap = _distance(ours, theirs)
        if theirs.dtype.kind == "f" and not self.is_exact:
            allowed = self.tolerances[theirs.dtype.name] * abs(theirs.astype(float)) + _smallest(theirs.dtype)
            gap[np.isfinite(gap) & (gap <= allowed)] = 0
        return gap


def _smallest(dtype):
    """ORT's approximations do not reach the subnormal numbers."""
    return float(np.finfo(dtype).smallest_subnormal if dtype == np.float16 else 4 * np.finfo(dtype).tiny)


def _distance(a, b):
    gap = np.nan_to_num(abs(a.astype(float) - b.astype(float)), nan=np.inf, posinf=np.inf)
    return np.where(differs(a, b), np.maximum(gap, a.dtype.kind != "f"), 0.0)


def _within_spread(case, feed, actual, gaps, trials, used):
    """Clears each gap that ORT's own results span. Given a set, declared differences count, and are noted."""
    rng = np.random.default_rng(case.seed)
    try:
        base = _node_by_node(case, feed, Node.run)
    except Rejected:
        return False

    def step(node, operands, shakes):
        results = run_shaken(node, operands, rng) if shakes else node.run(operands)
        return results if used is None else _scrambled(node, operands, results, rng, used)

    for trial in range(trials):
        shakes = used is None or trial % 4 > 0
        try:
            results = _node_by_node(case, feed, partial(step, shakes=shakes))
        except Rejected:
            continue
        for gap, ours, before, after in zip(gaps, actual, base, results, strict=True):
            if not shakes and all(rule.instead is anything for rule in used):
                gap[differs(before, after)] = 0  # These depend on an element that may be anything.
            # A NaN or an infinity against something else needs a trial that gives Kiln's kind of value.
            is_alike = ~differs(ours, after) | (np.isfinite(ours) & np.isfinite(after))
            gap[np.where(np.isfinite(gap), gap <= MARGIN * _distance(before, after), is_alike)] = 0
        if not any(gap.any() for gap in gaps):
            return True
    return False


def _within_unrounded_spread(case, feed, gaps, trials):
    """ORT runs neighbouring float16 nodes in float32, so what lies between them does not overflow."""
    rng = np.random.default_rng(case.seed)

    def step(node, operands, shakes):
        wide = _widened(operands)
        return run_shaken(node.widened, wide, rng) if shakes else node.widened.run(wide)

    with suppress(Rejected):
        base = _node_by_node(case, feed, partial(step, shakes=False))
        for _ in range(min(trials, 16)):
            results = _node_by_node(case, feed, partial(step, shakes=True))
            for gap, before, after in zip(gaps, base, results, strict=True):
                spread = _distance(before, after)
                gap[np.isfinite(spread) & (gap <= MARGIN * spread)] = 0
    return not any(gap.any() for gap in gaps)


def _declared_when_unrounded(case, feed, actual, gaps, trials, used):
    """A declared difference may give a value that float16 cannot hold, which a wider reader then sees."""
    rng = np.random.default_rng(case.seed)

    def step(node, operands):
        wide = _widened(operands)
        return _scrambled(node.widened, wide, node.widened.run(wide), rng, used)

    with suppress(Rejected):
        for _ in range(min(trials, 16)):
            for gap, ours, after in zip(gaps, actual, _node_by_node(case, feed, step), strict=True):
                gap[~differs(ours, after)] = 0
    return not any(gap.any() for gap in gaps)


def _widened(operands):
    return [x.astype(np.float32) if x is not None and x.dtype == np.float16 else x for x in operands]


def _node_by_node(case, feed, step):
    values = case.constants | case.given(feed)
    for node in case.nodes:
        values.update(zip(filter(None, node.outputs), step(node, node.operands(values)), strict=True))
    return [values[name] for name in case.outputs]


def _scrambled(node, operands, results, rng, used):
    for rule in rng.permutation(DECLARED):
        if node.op not in rule.ops:
            continue
        masks = rule.covers(node, operands, node.run(operands))
        masks = masks if isinstance(masks, list) else [masks] * len(results)
        if any(np.any(mask) for mask in masks):
            used.add(rule)
            results = [
                np.where(mask, rule.instead(y, rng), y) for mask, y in zip(masks, results, strict=True)
            ]
    return results
