"""Check a decoder as it is used: a padded batch of prompts, then steps that feed the cache back.

Each step takes the original's cache. The artifact's was compared with that in the step before.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from kiln.compiler.check.cases import Case, by_name
from kiln.compiler.check.decoder_sizes import call_sizes
from kiln.compiler.check.decoders import Decoder, InPlace
from kiln.compiler.check.inputs import STYLES, InputGenerator
from kiln.compiler.frontend.graph.model import Graph
from kiln.compiler.ir import dims
from kiln.compiler.support.disposable import Failure

if TYPE_CHECKING:
    from kiln.compiler.check.reference import Answer

_BATCH, _PROMPT, _STEPS, _ROOM = 2, 7, 3, 19


def generation(
    graph: Graph, decoder: Decoder, first_accepted: Callable[[Iterator[Case]], "Answer | Failure"]
) -> dict[str, "Answer | Failure"]:
    """By label. It runs the original, so call it in a disposable process."""
    generator, results = InputGenerator(graph), dict[str, "Answer | Failure"]()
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
            if in_place and dims.evaluate(decoder.rooms[0], sizes) < lengths.max():
                break
            fed = (InPlace(each | pasts, decoder.caches) if in_place else each | pasts for each in tries)
            answer = first_accepted(Case(label, by_name(sizes), feeds, is_timed=False) for feeds in fed)
            results[label] = answer
            if isinstance(answer, Failure):
                break
            pasts = {past: answer.outputs[present] for present, past in decoder.caches.items()}
    return results
