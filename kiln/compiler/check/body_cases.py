"""Give each body of an If, Loop or Scan the checks that the model as a whole gets."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from kiln.compiler.check.cases import Case
from kiln.compiler.check.entries import Tracer
from kiln.compiler.check.inputs import Feeds
from kiln.compiler.check.steering import Steering
from kiln.compiler.frontend.graph.model import Body, Graph
from kiln.compiler.support.disposable import Failure, attempt_each

if TYPE_CHECKING:
    from kiln.compiler.check.reference import Answer

_MOST_ADDED = 16  # beyond the first case of each body
_SEARCH_SECONDS = 120.0
_CASE_SECONDS = 60.0


def with_bodies_entered(
    graph: Graph,
    answers: Sequence["Answer"],
    wishes: Sequence[Case],
    tracer: Tracer,
    first_accepted: Callable[[Iterator[Case]], "Answer | Failure"],
) -> list["Answer"]:
    """The answers with their entries, and new ones: a case like each wish for each body that lacks it."""
    steering, deadline = Steering(graph, tracer), time.monotonic() + _SEARCH_SECONDS

    def entries(case: Case) -> dict[str, Feeds]:
        found = {body.name: tracer.entry(body, case.feeds) for body in graph.bodies}
        return {name: entry for name, entry in found.items() if entry is not None}

    traced = attempt_each(entries, [answer.case for answer in answers], _CASE_SECONDS)
    found = [
        answer if isinstance(each, Failure) else replace(answer, entries=each)
        for answer, each in zip(answers, traced, strict=True)
    ]
    for wish in wishes:
        alike = [answer for answer in found if _kind(answer.case) == _kind(wish)]
        is_full = len(found) >= len(answers) + _MOST_ADDED
        covered = {name for answer in (found if is_full else alike) for name in answer.entries}

        def steered(body: Body, wish: Case = wish, covered: set[str] = covered) -> "Answer | None":
            if body.name in covered or time.monotonic() > deadline:
                return None
            if isinstance(answer := first_accepted(steering.cases(body, wish)), Failure):
                return None
            answer = replace(answer, entries=entries(answer.case))
            covered.update(answer.entries)  # One case may open many bodies.
            return answer

        lacking = [body for body in graph.bodies if body.name not in covered]
        for answer in attempt_each(steered, lacking, _CASE_SECONDS):
            if answer and not isinstance(answer, Failure) and not _repeats(answer, found):
                found.append(answer)
    first = next(
        (case.label for case in (*(each.case for each in answers[:1] if each.case.is_sample), *wishes)), ""
    )
    return sorted(found, key=lambda answer: _rank(answer.case, first))


def _rank(case: Case, first: str) -> tuple[bool, ...]:
    """A body is timed on the first case that enters it, so that should be the most like the usual one."""
    return case.is_hard, case.label != first, _kind(case) != "usual", case.label == "empty"


def _kind(case: Case) -> str:
    return "usual" if case.is_sample else case.label


def _repeats(answer: "Answer", others: Sequence["Answer"]) -> bool:
    """A body that takes only some sizes turns many wishes into the same case."""
    return not answer.case.is_hard and any(
        other.case.dimensions == answer.case.dimensions
        and not other.case.is_hard
        and answer.entries.keys() <= other.entries.keys()
        for other in others
    )
