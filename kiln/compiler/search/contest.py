"""The precision "auto": bring each candidate within the accuracy budget, and finish the fastest."""

import logging
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean

from kiln.base.errors import NotFullyCompiledError, VerificationError
from kiln.compiler.check import Outcome
from kiln.compiler.measure import races
from kiln.compiler.measure.races import FailedWhileTimedError
from kiln.compiler.search.evaluation import Result
from kiln.compiler.search.rounds import Search
from kiln.compiler.search.state import Level, State
from kiln.spec.report import Candidate, Timing
from kiln.target import CPU

log = logging.getLogger("kiln")


@dataclass(frozen=True)
class _Entrant:
    search: Search
    result: Result
    timings: Sequence[Timing]  # beside the original, at the shapes that decide

    @property
    def precision(self) -> str:
        return self.result.builder.options.precision


class Contest:
    """Candidates enter with the most exact first, and one takes the lead only if it is surely faster."""

    def __init__(self, fp32: Search) -> None:
        self._stage = fp32.stage
        self._records: dict[str, Candidate] = {}
        result = fp32.first_to_pass()
        assert isinstance(result, Result)
        try:
            timings = self._race(result) if fp32.original.runs and result.plan.groups else ()
        except FailedWhileTimedError:  # Its own search finds the cause, should it win.
            timings = ()
        self._leader = self._admit(fp32, result, timings)

    def enter(self, search: Search) -> None:
        precision = search.original.builder.options.precision
        log.info("Trying %s", precision)
        try:
            result = search.first_to_pass()
            if isinstance(result, State) or not result.state.narrow:
                self._lose_unraced(search, result if isinstance(result, State) else result.state)
            else:
                self._challenge(self._admit(search, result, self._race(result)))
        except (VerificationError, NotFullyCompiledError, FailedWhileTimedError) as error:
            self._records[precision] = _record(precision, None)
            self._lose(search, "accuracy" if isinstance(error, VerificationError) else "failed", str(error))

    def finish(self) -> tuple[Search, Result, tuple[Candidate, ...]]:
        """Only the winner is tuned, and timed at every shape."""
        search, result = self._leader.search, self._leader.search.run()
        winner = _record_of(result, result.timings).model_copy(update={"chosen": True})
        return search, result, tuple({**self._records, winner.precision: winner}.values())

    def _admit(self, search: Search, result: Result, timings: Sequence[Timing]) -> _Entrant:
        entrant = _Entrant(search, result, timings)
        self._records[entrant.precision] = _record_of(result, timings)
        return entrant

    def _challenge(self, entrant: _Entrant) -> None:
        leader, own = self._leader, _interval(entrant.timings)
        # Against the original, the intervals may already be apart. If not, the two race each other.
        low, high = _interval(leader.timings)
        low, high = own[0] / high, own[1] / low
        if low <= 1 <= high and leader.timings:
            low, high = _interval(self._race(entrant.result, leader.result))
        if low > 1:
            self._leader = entrant
            self._lose(leader.search, "slower", f"{entrant.precision} is faster.{_held_back(leader)}")
        elif high < 1:
            self._lose(entrant.search, "slower", f"{leader.precision} is faster.{_held_back(entrant)}")
        else:
            reason = f"It is within noise of {leader.precision}, which is more exact.{_held_back(entrant)}"
            self._lose(entrant.search, "within_noise", reason)

    def _race(self, result: Result, rival: Result | None = None) -> Sequence[Timing]:
        """Beside the rival, or else the original."""
        checker, sides = result.checker, (result, rival or result)
        with self._stage("time"):
            return races.time_model(
                replace(checker, reference=races.deciding_cases(checker.reference)),
                result.built.directory,
                result.builder.stopwatch,
                baseline_on=checker.device if result.plan.groups else CPU,
                takes_provider=not any(each.provider_fault for each in sides),
                rival=rival.built.directory if rival else None,
            )

    def _lose_unraced(self, search: Search, state: State) -> None:
        """No node stayed narrow, so it is fp32 again."""
        selection = search.original.selection
        precision, miss = selection.options.precision, next(iter(selection.misses), None)
        self._records[precision] = _record(precision, miss)
        if miss:
            self._lose(search, "accuracy", f"In {precision}, {miss.fault}.")
        else:
            self._lose(search, "failed", next(iter(state.at(Level.FP32).values())).message)

    def _lose(self, search: Search, code: str, reason: str) -> None:
        builder = search.original.builder
        precision = builder.options.precision
        log.info("%s lost. %s", precision, reason)
        self._records[precision] = self._records[precision].model_copy(
            update={"code": code, "reason": reason}
        )
        shutil.rmtree(builder.scratch)


def _interval(timings: Iterable[Timing]) -> tuple[float, float]:
    """Of a decoder, the mean over its phases. What was not timed is the original."""
    ends = [each.speedup_interval or (each.speedup, each.speedup) for each in timings] or [(1.0, 1.0)]
    return geometric_mean(low for low, _ in ends), geometric_mean(high for _, high in ends)


def _held_back(entrant: _Entrant) -> str:
    state = entrant.result.state
    returned = sum(why.code == "tolerance" for why in state.at(Level.FP32).values())
    total = returned + len(state.narrow)
    return f" To hold the accuracy, {returned} of its {total} nodes went back to fp32." if returned else ""


def _record(precision: str, outcome: Outcome | None, **more: object) -> Candidate:
    if outcome:
        more["max_error"] = outcome.max_error
    if outcome and (found := outcome.agreement):
        more |= {
            "cosine": found.cosine,
            "top1_agreement": found.top1,
            "rank_correlation": found.rank_correlation,
        }
    return Candidate.model_validate({"precision": precision, **more})


def _record_of(result: Result, timings: Sequence[Timing]) -> Candidate:
    return _record(
        result.builder.options.precision,
        result.against_fp32 or result.whole,
        timing=next(iter(timings), None),
        size_bytes=result.built.size_bytes,
    )
