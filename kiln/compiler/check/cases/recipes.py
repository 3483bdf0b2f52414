"""The cases to check on: the caller's samples, and generated inputs at profiles or at sizes of our own."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kiln.base.errors import LimitExceededError
from kiln.compiler.check.cases.inputs import (
    HARD_LABELS,
    HARD_STYLES,
    STYLES,
    THRESHOLDS,
    Case,
    InPlace,
    InputGenerator,
    Style,
)
from kiln.compiler.check.cases.namesakes import NAMESAKE_LABELS, namesake_sizes
from kiln.compiler.check.cases.padding import (
    HOLES,
    LEFT_PADDING,
    PADDED,
    PADDING_LABELS,
    live_tokens,
    with_padding,
)
from kiln.compiler.check.cases.sizes import PHASES, decoder_sizes, generated_sizes
from kiln.compiler.check.cases.windows import WINDOW_LABELS, window_sizes
from kiln.compiler.frontend.analysis.decoders import find_decoder
from kiln.compiler.frontend.analysis.sizes import profile_sizes, usual_sample
from kiln.compiler.frontend.graph.model import Graph, Sizes, by_name
from kiln.compiler.frontend.graph.trees import is_ensemble
from kiln.compiler.frontend.load.samples import Sample
from kiln.compiler.frontend.partition.work import shape_at
from kiln.spec.options import Options

MAX_GENERATED_ELEMENTS = 1 << 29


@dataclass(frozen=True)
class Recipe:
    """How to generate a case. Sizes and styles are tried in turn, until the original accepts some."""

    choices: Sequence[Sizes]
    styles: Sequence[Style]
    seed: int


def recipes(graph: Graph, options: Options, samples: Sequence[Sample]) -> dict[str, Recipe]:
    """For each generated check's label, how to make its inputs. The usual shape comes first."""
    if options.profiles:
        plans = {f"profile {n}": [profile_sizes(graph, sizes)] for n, sizes in enumerate(options.profiles, 1)}
    else:
        plans = generated_sizes(graph, [sample.dimensions for sample in samples])
        if decoder := find_decoder(graph):
            plans = decoder_sizes(graph, decoder, plans, has_samples=bool(samples))
        plans |= window_sizes(graph)
    distinct: dict[str, list[Sizes]] = {}
    for label, choices in plans.items():
        if all(choices[0] != earlier[0] for earlier in distinct.values()):
            distinct[label] = choices
    # The awkward shape is the cheapest that has several rows.
    modest = [*distinct.get("awkward", ()), *next(iter(distinct.values()))]
    made = {label: Recipe(distinct[label], STYLES, seed) for seed, label in enumerate(distinct)}
    if graph.padding:
        made[PADDED] = Recipe(next(iter(distinct.values())), STYLES, 0)
        made |= {label: Recipe(modest, STYLES, 1) for label in (LEFT_PADDING, HOLES)}
    if any(map(is_ensemble, graph.nodes)):  # More rows meet more thresholds.
        made[THRESHOLDS] = Recipe([*distinct.get("largest", ()), *modest], [THRESHOLDS], 0)
    return made | {str(style): Recipe(modest, [style], 0) for style in HARD_STYLES}


def candidates(
    graph: Graph, recipes: Mapping[str, Recipe], samples: Sequence[Sample]
) -> dict[str, Iterator[Case]]:
    """For each check's label, the inputs to try in turn. The first check is at the usual shape."""
    generator, decoder = InputGenerator(graph), find_decoder(graph)

    def generated(label: str, recipe: Recipe) -> Iterator[Case]:
        for sizes in recipe.choices:
            _check_size(graph, sizes)
            is_timed = _is_worth_timing(graph, label, sizes, samples)
            if decoder and (label in PHASES or label in ("smallest", "largest")):
                is_timed = label in PHASES or (is_timed and decoder.layout == "growing")
            for style in recipe.styles:
                feeds = generator.feeds(sizes, style, recipe.seed)
                if (mask := graph.padding) and (is_timed or label in PADDING_LABELS):
                    live = live_tokens(feeds[mask.name].shape, label, np.random.default_rng(recipe.seed))
                    feeds = {**feeds, mask.name: with_padding(feeds[mask.name], mask, live)}
                if decoder and decoder.layout != "growing" and label == "decode":
                    fits = decoder.longest(sizes) <= decoder.room(sizes)
                    feeds = InPlace(feeds, decoder.caches) if fits else feeds
                yield Case(label, by_name(sizes), feeds, is_timed=is_timed)

    made = {label: generated(label, recipe) for label, recipe in recipes.items()}
    # These start from sizes that have been made affordable by now.
    if modest := recipes.get("awkward") or next(iter(recipes.values()), None):
        for label, choices in namesake_sizes(graph, modest.choices[0]).items():
            made[label] = generated(label, Recipe(choices, STYLES, modest.seed))
    hard = {label: made.pop(label) for label in HARD_LABELS if label in made}
    given = {
        sample.label: iter([Case(sample.label, sample.dimensions, sample.feeds, is_sample=True)])
        for sample in samples
    }
    if "usual" not in made:
        return made | given | hard
    checks, sample = given | made | hard, usual_sample(graph, samples)
    first = sample.label if sample else "usual"
    return {first: checks[first]} | checks


def _is_worth_timing(graph: Graph, label: str, sizes: Sizes, samples: Sequence[Sample]) -> bool:
    """Not at a batch that nobody asked for, nor at free sizes far from those of the samples."""
    if label in ("awkward", "empty", *WINDOW_LABELS, *NAMESAKE_LABELS, *HARD_LABELS):
        return False
    if label.startswith("profile") or label == PADDED:
        return True
    for symbol in graph.free.intersection(sizes):
        seen = [sample.dimensions.get(symbol.name, graph.usual[symbol]) for sample in samples]
        if sizes[symbol] > 1 == max(seen, default=graph.usual[symbol]):
            return False
        if 2 * sizes[symbol] < min(seen, default=0) and label not in ("prefill", "decode"):
            return False
    return True


def _check_size(graph: Graph, sizes: Sizes) -> None:
    elements = sum(math.prod(shape_at(value, {**graph.usual, **sizes})) for value in graph.required_inputs)
    if elements > MAX_GENERATED_ELEMENTS:
        raise LimitExceededError(f"inputs of {elements:,} elements are too large to generate")
