"""Give each body of an If, Loop or Scan the checks that the model as a whole gets."""

import logging
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import chain, islice
from typing import Any

import numpy as np

from kiln.compiler.check.cases.inputs import HARD_STYLES, STYLES, Case, Feeds, InputGenerator
from kiln.compiler.check.cases.recipes import Recipe
from kiln.compiler.check.original.reference import Answer, first_accepted
from kiln.compiler.check.original.runner import Runner
from kiln.compiler.check.original.variants import Original
from kiln.compiler.frontend.graph.control_flow import (
    BRANCHES,
    may_be_idle,
    scan_setting,
    state_count,
    trip_count,
)
from kiln.compiler.frontend.graph.model import Body, Graph, Sizes, Value, by_name
from kiln.compiler.frontend.load.usual import fitted_sizes
from kiln.compiler.frontend.partition.dataflow import reads
from kiln.compiler.ir.dims import symbols
from kiln.compiler.support.disposable import Failure, attempt_each

_MOST_ADDED = 16  # beyond the first case of each body
_SEARCH_SECONDS = 120.0
_CASE_SECONDS = 60.0
_MOST_THRESHOLDS = 6
_MOST_VARIATIONS = 48
_LONGEST_GUESS = 520
_FILLED = 16  # For a size that the case left at 0, as it does for inputs that its own branch ignores.
_IDLE = "idle loop"
log = logging.getLogger("kiln")

_CHECKED_ENTRY = 3  # A loop's first iteration is a poor test, as its state often starts as zeros.
_MOST_ITERATIONS = 64  # to wait for a branch inside a loop


def body_templates(generated: Mapping[str, Recipe], answers: Sequence[Answer]) -> list[Case]:
    """What each body should be checked on: the cases so far, and the sizes of those that were rejected."""
    samples = [answer.case for answer in answers if answer.case.is_sample and "usual" in generated]
    cases = {
        label: Case(label, by_name(each.choices[0]), {}, is_timed=False) for label, each in generated.items()
    }
    cases |= {answer.case.label: answer.case for answer in answers if not answer.case.is_sample}
    return [case for case in (*samples[:1], *cases.values()) if case.label != "empty"]


def with_bodies_entered(
    original: Original, runner: Runner, answers: Sequence[Answer], templates: Sequence[Case]
) -> list[Answer]:
    """The answers with their entries, and new ones: a case like each template for each body without, and
    for each loop one in which it runs zero times."""
    graph, tracer = original.graph, Tracer(original)
    steering, deadline = _Steering(graph, tracer), time.monotonic() + _SEARCH_SECONDS

    def entries(case: Case) -> dict[str, Feeds]:
        found = {body.name: tracer.entry(body, case.feeds) for body in graph.bodies}
        return {name: entry for name, entry in found.items() if entry is not None}

    traced = attempt_each(entries, [answer.case for answer in answers], _CASE_SECONDS)
    found = [
        answer if isinstance(each, Failure) else replace(answer, entries=each)
        for answer, each in zip(answers, traced, strict=True)
    ]
    for template in templates:
        alike = [answer for answer in found if _kind(answer.case) == _kind(template)]
        is_full = len(found) >= len(answers) + _MOST_ADDED
        covered = {name for answer in (found if is_full else alike) for name in answer.entries}

        def steered(body: Body, template: Case = template, covered: set[str] = covered) -> Answer | None:
            if body.name in covered or time.monotonic() > deadline:
                return None
            if isinstance(answer := first_accepted(runner, steering.cases(body, template)), Failure):
                return None
            answer = replace(answer, entries=entries(answer.case))
            covered.update(answer.entries)  # One case may open many bodies.
            return answer

        lacking = [body for body in graph.bodies if body.name not in covered]
        for answer in attempt_each(steered, lacking, _CASE_SECONDS):
            if answer and not isinstance(answer, Failure) and not _repeats(answer, found):
                found.append(answer)
    idled: list[Case] = []

    def idle(body: Body) -> Answer | None:
        like = next((answer.case for answer in found if body.name in answer.entries), None)
        cases = (*(answer.case for answer in found), *idled)
        if like is None or time.monotonic() > deadline or any(tracer.is_idle(body, c.feeds) for c in cases):
            return None
        if isinstance(answer := first_accepted(runner, steering.idle_cases(body, like)), Failure):
            return None
        idled.append(answer.case)  # One case may stop many loops.
        return replace(answer, entries=entries(answer.case))

    loops = [body for body in graph.bodies if may_be_idle(body.owner)]
    found += [each for each in attempt_each(idle, loops, _CASE_SECONDS) if isinstance(each, Answer)]
    usual = (each.case for each in answers[:1] if _kind(each.case) == "usual")
    first = next((case.label for case in (*usual, *templates)), "")
    return sorted(found, key=lambda answer: _rank(answer.case, first))


def _rank(case: Case, first: str) -> tuple[bool, ...]:
    """A body is timed on the first case that enters it, so that should be the most like the usual one."""
    return case.is_hard, case.label != first, _kind(case) != "usual", case.label in ("empty", _IDLE)


def _kind(case: Case) -> str:
    return "usual" if case.is_sample else case.label


def _repeats(answer: Answer, others: Sequence[Answer]) -> bool:
    """A body that takes only some sizes turns many templates into the same case."""
    return not answer.case.is_hard and any(
        other.case.dimensions == answer.case.dimensions
        and not other.case.is_hard
        and answer.entries.keys() <= other.entries.keys()
        for other in others
    )


class Tracer:
    """Finds which bodies a run of the original enters, and with what. Use it in a disposable process."""

    def __init__(self, original: Original) -> None:
        slicer = cache(original.slicer)
        self._runner_of = cache(lambda names: original.runner(slicer().cut(names, {})))

    def entry(self, body: Body, feeds: Feeds) -> Feeds | None:
        """The inputs of the body and of those around it, in one of its runs; None if it has none."""
        try:
            last = deque(islice(self._entries(body, feeds), _CHECKED_ENTRY), maxlen=1)
        except Exception as error:  # ORT's errors share no narrower base.
            log.debug("Cannot follow the original into %r: %r", body.name, error)
            return None
        return {name: array for name, array in last[0].items() if name not in feeds} if last else None

    def is_idle(self, body: Body, feeds: Feeds) -> bool:
        """Whether the run reaches this loop, and at some time leaves it without an iteration."""
        try:
            arrivals = islice(self._arrivals(body, feeds), _CHECKED_ENTRY)
            return any(next(self._runs(body, outer), None) is None for outer in arrivals)
        except Exception as error:  # ORT's errors share no narrower base.
            log.debug("Cannot follow the original to %r: %r", body.name, error)
            return False

    def _entries(self, body: Body, feeds: Feeds) -> Iterator[Feeds]:
        for outer in self._arrivals(body, feeds):
            yield from self._runs(body, outer)

    def _arrivals(self, body: Body, feeds: Feeds) -> Iterator[Feeds]:
        """What is known each time that the body's owner runs."""
        return self._entries(body.owner.scope, feeds) if body.owner.scope else iter([feeds])

    def _runs(self, body: Body, outer: Feeds) -> Iterator[Feeds]:
        owner = body.owner
        operands = self._read(owner.inputs, outer)
        if owner.op_type == "Loop":
            yield from self._iterations(body, outer, *operands)
        elif owner.op_type == "Scan":
            yield from self._steps(body, outer, operands)
        elif operands[0].item() == (body.attribute == BRANCHES[0]):
            yield outer

    def _iterations(self, body: Body, outer: Feeds, limit: Any, goes_on: Any, *state: Any) -> Iterator[Feeds]:
        counter, condition = ((1,) * bool(value.shape) for value in body.source.inputs[:2])
        carried = [np.full(condition, goes_on is None or goes_on.item()), *state]
        for number in range(_MOST_ITERATIONS if limit is None else min(limit.item(), _MOST_ITERATIONS)):
            if not carried[0].item():
                return
            yield (inner := _bound(body, outer, [np.full(counter, number, np.int64), *carried]))
            carried = self._read(body.outputs[: len(carried)], inner)

    def _steps(self, body: Body, outer: Feeds, operands: list[Any]) -> Iterator[Feeds]:
        node, states = body.owner, state_count(body.owner)
        carried, sequences = operands[:states], []
        for nth, array in enumerate(operands[states:]):
            steps = np.moveaxis(array, scan_setting(node, "scan_input_axes", nth), 0)
            sequences.append(steps[::-1] if scan_setting(node, "scan_input_directions", nth) else steps)
        for number in range(min(len(sequences[0]), _MOST_ITERATIONS)):
            slices = [steps[number, ...].copy() for steps in sequences]
            yield (inner := _bound(body, outer, [*carried, *slices]))
            carried = self._read(body.outputs[:states], inner)

    def _read(self, values: Sequence[Value | None], feeds: Feeds) -> list[Any]:
        present = list(filter(None, values))
        known = {**{value.name: value.constant for value in present if value.constant is not None}, **feeds}
        if missing := tuple(dict.fromkeys(value.name for value in present if value.name not in known)):
            known |= self._runner_of(missing).run(feeds)
        return [known[value.name] if value else None for value in values]


def _bound(body: Body, outer: Feeds, arrays: Sequence[Any]) -> Feeds:
    return {**outer, **{value.name: array for value, array in zip(body.inputs, arrays, strict=True)}}


class _Steering:
    """Changes a case to enter a body: its sizes to what the body demands, its values to what opens it."""

    def __init__(self, graph: Graph, tracer: Tracer) -> None:
        self._graph, self._tracer = graph, tracer

    def cases(self, body: Body, like: Case) -> Iterator[Case]:
        """Cases to try in turn, each of which enters the body. `like` may have sizes and no feeds."""
        for case in self._resized(body, like):
            if (feeds := self._steered(body.path, case.feeds)) is not None:
                yield replace(case, feeds=feeds)

    def idle_cases(self, body: Body, like: Case) -> Iterator[Case]:
        """Cases in which this loop runs zero times: by its trip count, its condition or the sizes."""
        varied = islice(_variations(body, like.feeds), _MOST_VARIATIONS)
        cases = chain(
            (Case(_IDLE, like.dimensions, feeds, is_timed=False) for feeds in varied),
            islice(self._shortened(body, like), _MOST_VARIATIONS),
        )
        return (case for case in cases if self._tracer.is_idle(body, case.feeds))

    def _shortened(self, body: Body, like: Case) -> Iterator[Case]:
        """With one size at its least, or one more, as for a loop over the gaps between elements."""
        sizes, trips = self._graph.input_sizes(like.dimensions), trip_count(body.owner)
        counted = [] if trips is None else [symbol for symbol in symbols([trips]) if symbol in sizes]
        demands = [pair for pair in self._graph.equalities if set(symbols(pair)) <= set(sizes)]
        for symbol in counted or sizes:
            for size in range(symbol.low, symbol.high + 1, symbol.step)[:2]:
                fitted = fitted_sizes({**sizes, symbol: size}, demands)
                for style in STYLES:
                    feeds = self._steered(body.path[:-1], self._generator.feeds(fitted, style))
                    if feeds is not None:
                        yield Case(_IDLE, by_name(fitted), feeds, is_timed=False)

    @cached_property
    def _generator(self) -> InputGenerator:
        return InputGenerator(self._graph)

    def _resized(self, body: Body, like: Case) -> Iterator[Case]:
        graph = self._graph
        sizes = graph.input_sizes(like.dimensions)
        if like.label != "prefill":
            sizes = {symbol: size or min(_FILLED, symbol.high) for symbol, size in sizes.items()}
        demands = [*graph.equalities, *(pair for each in body.path for pair in each.equalities)]
        demands = [pair for pair in demands if set(symbols(pair)) <= set(sizes)]
        if like.feeds and by_name(fitted_sizes(sizes, demands)) == like.dimensions:
            yield replace(like, label=f"varied {like.label}") if like.is_sample else like
        label = "usual" if like.is_sample else like.label
        for wished in [sizes] if label == "smallest" else _lengthened(sizes):
            fitted = fitted_sizes(wished, demands)
            for style in [style for style in HARD_STYLES if style == label] or STYLES:
                yield Case(
                    label, by_name(fitted), self._generator.feeds(fitted, style), is_timed=like.is_timed
                )

    def _steered(self, path: Sequence[Body], feeds: Feeds) -> Feeds | None:
        for each in path:
            trials = islice(_variations(each, feeds), _MOST_VARIATIONS)
            found = next((trial for trial in trials if self._tracer.entry(each, trial) is not None), None)
            if found is None:
                return None
            feeds = found
        return feeds


def _lengthened(sizes: Sizes) -> Iterator[Sizes]:
    """No equality tells that a body needs a longer input, as its convolutions may."""
    yield sizes
    if longest := max(sizes, key=sizes.__getitem__, default=None):
        longer = (factor * sizes[longest] + 1 for factor in (2, 4))
        yield from ({**sizes, longest: size} for size in longer if size <= min(longest.high, _LONGEST_GUESS))


def _variations(body: Body, feeds: Feeds) -> Iterator[Feeds]:
    """The feeds, and then with the inputs behind the condition at and beside the numbers that it holds."""
    yield feeds
    behind = _behind([] if body.owner.op_type == "Scan" else list(filter(None, body.owner.inputs[:2])))
    given = {value.name: feeds.get(value.name) for value in behind}
    inputs = {name: x for name, x in given.items() if isinstance(x, np.ndarray) and x.dtype.kind in "biuf"}
    constants = (value.constant for value in behind if value.constant is not None)
    numbers = [float(each.item()) for each in constants if each.size == 1 and each.dtype.kind in "iuf"]
    thresholds = [each for each in dict.fromkeys(numbers) if abs(each) < 2**31][:_MOST_THRESHOLDS]
    groups: list[Mapping[str, np.ndarray]] = [{name: array} for name, array in inputs.items()]
    groups += [inputs] if len(inputs) > 1 else []
    for threshold in dict.fromkeys([*thresholds, 1, 0]):
        for side in (0, 1, -1):
            for group in groups:
                yield {**feeds, **{name: _moved(array, threshold, side) for name, array in group.items()}}


def _moved(array: np.ndarray, threshold: float, side: int) -> np.ndarray:
    """Data keeps its variety, or the case would prove little."""
    if array.dtype.kind != "f":
        return np.full(array.shape, int(threshold) + side).astype(array.dtype)
    offsets = side * (abs(array) + 1) if side else array * (array.size > 1)
    return np.asarray(threshold + offsets).astype(array.dtype)


def _behind(starts: list[Value]) -> list[Value]:
    """The values whose data these follow from, the nearest first."""
    found, seen = list(starts), set(starts)
    for value in found:
        if value.producer and not value.is_known:
            earlier = [each for each in dict.fromkeys(reads(value.producer)) if each not in seen]
            found += earlier
            seen.update(earlier)
    return found
