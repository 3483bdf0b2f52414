"""Find which bodies of If, Loop and Scan a run of the original enters, and with what inputs."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any

import numpy as np

from kiln.compiler.check.inputs import Feeds
from kiln.compiler.check.runner import Runner
from kiln.compiler.frontend.graph.control_flow import BRANCHES, scan_setting, state_count
from kiln.compiler.frontend.graph.model import Body, Value

log = logging.getLogger("kiln")

_CHECKED_ENTRY = 3  # A loop's first iteration is a poor test, as its state often starts as zeros.
_MOST_ITERATIONS = 64  # to wait for a branch inside a loop


class Tracer:
    """Steps through control flow. It runs models, so use it only in a disposable process."""

    def __init__(self, runner_of: Callable[[tuple[str, ...]], Runner]) -> None:
        """`runner_of` computes the named tensors from the inputs of the model and of the loops around
        them."""
        self._runner_of = cache(runner_of)

    def entry(self, body: Body, feeds: Feeds) -> Feeds | None:
        """The inputs of the body and of those around it, in one of its runs; None if it has none."""
        try:
            last = deque(islice(self._entries(body, feeds), _CHECKED_ENTRY), maxlen=1)
        except Exception as error:  # ORT's errors share no narrower base.
            log.debug("Cannot follow the original into %r: %r", body.name, error)
            return None
        return {name: array for name, array in last[0].items() if name not in feeds} if last else None

    def _entries(self, body: Body, feeds: Feeds) -> Iterator[Feeds]:
        owner = body.owner
        for outer in self._entries(owner.scope, feeds) if owner.scope else [feeds]:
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
