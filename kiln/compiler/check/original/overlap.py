"""A call with its outputs bound over its inputs, as streaming code binds a state and its successor."""

from collections.abc import Sequence

import numpy as np

from kiln.compiler.check.cases.inputs import InPlace
from kiln.compiler.check.judge.compare import Tolerance, compare
from kiln.compiler.check.original.reference import Answer
from kiln.compiler.check.original.runner import Tensors
from kiln.compiler.frontend.analysis.decoders import find_decoder
from kiln.compiler.frontend.graph.model import Graph
from kiln.compiler.ir.expr import DTYPES


def overlapping_call(graph: Graph, answers: Sequence[Answer]) -> tuple[int, InPlace] | None:
    """The number of one cheap case, with each output over an input of its type and shape, if any has one."""
    labels = [answer.case.label for answer in answers]
    if not labels:
        return None
    number = labels.index("awkward") if "awkward" in labels else 0
    feeds, outputs = answers[number].case.feeds, answers[number].outputs
    if isinstance(feeds, InPlace) or not all(map(_can_be_bound, (*feeds.values(), *outputs.values()))):
        return None
    decoder = find_decoder(graph)
    caches = decoder.caches if decoder else {}  # They are bound in place by a decoder's own cases.
    free = [name for name, x in feeds.items() if x.size and name not in caches.values()]
    pairs = {}
    for output, y in outputs.items():
        fitting = [name for name in free if (feeds[name].dtype, feeds[name].shape) == (y.dtype, y.shape)]
        if fitting and output not in caches:
            pairs[output] = fitting[0]
            free.remove(fitting[0])
    return (number, InPlace(feeds, pairs)) if pairs else None


def first_change(overlapping: Tensors, separate: Tensors) -> str | None:
    """The name of an output that differs between the two calls."""
    changed = (name for name, y in separate.items() if not compare(overlapping[name], y, Tolerance()).passes)
    return next(changed, None)


def _can_be_bound(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.name in DTYPES
