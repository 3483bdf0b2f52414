"""Check a decoder as it is used: a padded batch of prompts, then steps that feed the cache back.

Each step takes the original's cache. The artifact's was compared with that in the step before.
"""

from copy import copy
from dataclasses import replace
from functools import cached_property

import numpy as np

from kiln.compiler.check.cases.inputs import STYLES, Case, Feeds, InPlace, InputGenerator
from kiln.compiler.check.cases.sizes import affordable_prompt, call_sizes
from kiln.compiler.check.original.reference import Answer, first_accepted
from kiln.compiler.check.original.runner import Runner
from kiln.compiler.frontend.analysis.decoders import Decoder, find_decoder
from kiln.compiler.frontend.graph.model import Graph, by_name
from kiln.compiler.ir import dims
from kiln.compiler.support.disposable import Failure

_BATCH, _PROMPT, _STEPS, _ROOM = 2, 7, 3, 19


class OwnCaches:
    """Fills a case's caches with rows that the original made from a prompt.

    On random rows a trained model is chaotic: a flipped int8 code can move its logits by their whole size.
    """

    def __init__(self, graph: Graph, runner: Runner) -> None:
        self._graph, self._runner, self._decoder = graph, runner, find_decoder(graph)

    def fill(self, case: Case) -> Case:
        """It runs the original, so call it in a disposable process."""
        if case.is_sample or not self._rows:
            return case
        feeds = copy(case.feeds) if isinstance(case.feeds, InPlace) else dict(case.feeds)
        for name, rows in self._rows.items():
            if self._decoder and name in self._decoder.states:
                feeds[name] = np.repeat(rows[None], len(feeds[name]), axis=0)
                continue
            batch, _, room, _ = feeds[name].shape
            # The first token is special to attention, so it stays first. Each sequence has another order.
            places = 1 + (np.arange(room) - 1 + np.arange(batch)[:, None]) % (rows.shape[1] - 1)
            places[:, :1] = 0
            feeds[name] = np.ascontiguousarray(rows[:, places].swapaxes(0, 1))
        return replace(case, feeds=feeds)

    @cached_property
    def _rows(self) -> Feeds:
        """For each past, a state or [heads, length, width]. Empty where rounding takes no steps, or there is
        no prompt."""
        graph, decoder = self._graph, self._decoder
        if decoder is None or not any(node.op_type == "MatMulNBits" for node in graph.nodes):
            return {}
        sizes = call_sizes(graph, decoder, 1, affordable_prompt(graph, decoder, 1), 0)
        if (new := dims.evaluate(decoder.new, sizes)) < _PROMPT:
            return {}
        feeds = InputGenerator(graph).feeds(sizes, seed=_STEPS + 1)
        try:
            outputs = self._runner.run(feeds)
        except Exception:  # ORT's errors share no narrower base. The cases will say what it rejects.
            return {}
        made = {}
        for present, past in decoder.caches.items():
            if past in decoder.states and len(outputs[present]) == 1:
                made[past] = outputs[present][0]
            elif (rows := outputs[present]).ndim == 4 and rows.shape[1::2] == feeds[past].shape[1::2]:
                made |= {past: rows[0, :, :new]} if rows.shape[2] > 1 else {}
        return made


def generation(graph: Graph, decoder: Decoder, runner: Runner) -> dict[str, Answer | Failure]:
    """By label. It runs the original, so call it in a disposable process."""
    generator, results = InputGenerator(graph), dict[str, Answer | Failure]()
    for in_place in (False,) if decoder.layout == "growing" else (False, True):
        room = _ROOM if in_place or decoder.layout == "buffer" else 0
        pasts: dict[str, np.ndarray] = {}
        lengths = np.zeros(1, np.int64)
        for step in range(1 + _STEPS):
            label = (f"step {step}" if step else "padded prompt") + " in place" * in_place
            sizes = call_sizes(graph, decoder, _BATCH, 1 if step else _PROMPT, int(lengths.max()), room)
            new = dims.evaluate(decoder.new, sizes)
            longest = new if room and decoder.total is None else decoder.longest(sizes)
            lengths = lengths + new if step else decoder.padded_lengths(sizes, longest)
            tries = [
                decoder.with_lengths(generator.feeds(sizes, style, step), sizes, lengths) for style in STYLES
            ]
            if any(tries[0][name].shape != past.shape for name, past in pasts.items()):
                break  # The hints do not let the cache grow.
            if in_place and decoder.room(sizes) < lengths.max():
                break
            fed = (InPlace(each | pasts, decoder.caches) if in_place else each | pasts for each in tries)
            answer = first_accepted(
                runner, (Case(label, by_name(sizes), each, is_timed=False) for each in fed)
            )
            results[label] = answer
            if isinstance(answer, Failure):
                break
            pasts = {past: answer.outputs[present] for present, past in decoder.caches.items()}
    return results
