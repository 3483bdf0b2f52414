"""Input sizes that suit the graph and each other: those of a profile, and the usual ones."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from kiln.base.errors import InvalidOptionsError, did_you_mean, quote
from kiln.compiler.frontend.analysis.decoders import Decoder, find_decoder
from kiln.compiler.frontend.graph.model import Graph, Sizes
from kiln.compiler.frontend.load.samples import Sample
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import Symbol
from kiln.spec.options import Options
from kiln.spec.report import ReportWarning


def with_usual_sizes(graph: Graph, options: Options, samples: Sequence[Sample]) -> Graph:
    """The usual shape is the first profile's. Without one, samples set the usual sizes that no hint gave."""
    if profiles := [profile_sizes(graph, profile) for profile in options.profiles]:
        sizes, source = profiles[0], "the first profile"
    elif samples:
        typical = usual_sample(graph, samples)
        sample = typical or samples[0]
        sizes, source = _sample_sizes(graph, sample), sample.label
        if typical is None:
            sizes = profile_sizes(replace(graph, usual={**graph.usual, **sizes}), graph.hinted_usual)
    else:
        return graph
    usual = {**graph.usual, **sizes}
    free = {symbol.name: usual[symbol] for symbol in graph.input_symbols if symbol in graph.free}
    return explaining_free_sizes(
        replace(graph, usual=usual),
        f"The usual sizes for checking and timing are those of {source}: {quote(free, 400)}.",
    )


def usual_sample(graph: Graph, samples: Sequence[Sample]) -> Sample | None:
    """The first that has every usual size which was hinted. The median sample comes first."""
    hinted = graph.hinted_usual.items()
    return next(
        (s for s in samples if all(s.dimensions.get(name, size) == size for name, size in hinted)), None
    )


def _sample_sizes(graph: Graph, sample: Sample) -> Sizes:
    """Where the axes of a name differ in it, the first one counts."""
    others = {symbol.name for symbol in graph.namesakes}
    return profile_sizes(
        graph, {name: size for name, size in sample.dimensions.items() if name not in others}
    )


def explaining_free_sizes(graph: Graph, explanation: str) -> Graph:
    """With this in its warning of free dimensions, if it has one."""
    new = ReportWarning(code="free_dimension", message=f"Dimensions without a hint stay free. {explanation}")
    return replace(graph, warnings=tuple(new if each.code == new.code else each for each in graph.warnings))


def profile_sizes(graph: Graph, profile: Mapping[str, int]) -> Sizes:
    symbols = {symbol.name: symbol for symbol in graph.input_symbols}
    # A profile may repeat a size that a hint has fixed, though that is no longer a dimension.
    profile = {name: size for name, size in profile.items() if graph.fixed.get(name) != size}
    for name, size in profile.items():
        if name in graph.fixed:
            raise InvalidOptionsError(
                f"A profile sets {quote(name)} to {size}, but the shape hints fix it at {graph.fixed[name]}. "
                "Change the profile, or hint a range."
            )
        if name not in symbols:
            raise InvalidOptionsError(
                f"A profile names {quote(name)}, which is not a dimension that can vary."
                f"{did_you_mean(name, symbols)} Those are: {quote(list(symbols), 400)}."
            )
        if not (symbol := symbols[name]).allows(size):
            raise InvalidOptionsError(
                f"A profile sets {quote(name)} to {size}, outside {symbol.low}..{symbol.high}"
                f"{symbol.steps_text}. Change the profile, or widen the shape hints."
            )
    sizes = graph.input_sizes(profile)
    pinned, decoder = [symbols[name] for name in profile], find_decoder(graph)
    return related(graph, decoder, sizes, pinned) if decoder else consistent(graph, sizes, pinned)


def related(graph: Graph, decoder: Decoder, sizes: Sizes, pinned: Collection[Symbol] = ()) -> Sizes:
    """As `consistent`. A total that is not pinned is that of the past and the new tokens, and a cache of
    a window is large enough for it."""
    for room, window in decoder.windows.items():
        if isinstance(symbol := dims.as_atom(room), Symbol) and symbol not in pinned:
            sizes = {**sizes, symbol: symbol.nearest(max(sizes[symbol], window))}
    total = None if decoder.total is None else dims.as_atom(decoder.total)
    if isinstance(total, Symbol) and total not in pinned:
        batch, new, past = (
            dims.evaluate(d, sizes) for d in (decoder.batch, decoder.new, decoder.past_length)
        )
        # ONNX Runtime takes several new tokens in several sequences only as a prompt.
        sizes = {**sizes, total: total.nearest(new if min(batch, new) > 1 else past + new)}
    return consistent(replace(graph, equalities=(*graph.equalities, *decoder.equalities)), sizes, pinned)


def consistent(graph: Graph, wished: Sizes, pinned: Collection[Symbol] = ()) -> Sizes:
    """Change the sizes that are not pinned until those that the graph expects to be equal are."""
    sizes = {symbol: symbol.nearest(size) if symbol.step > 1 else size for symbol, size in wished.items()}
    settled = set(pinned)
    equalities = [pair for pair in dict.fromkeys(graph.equalities) if set(dims.symbols(pair)) <= set(sizes)]
    for _ in sizes:
        for left, right in equalities:
            gap = dims.evaluate(left - right, sizes)
            # A lone symbol gives way to a sum, as a mask's length does to past plus present.
            lone = {dims.as_atom(left), dims.as_atom(right)}
            candidates = sorted(dims.symbols((left, right)), key=lone.__contains__, reverse=True)
            for symbol in candidates if gap else ():
                step = dims.stride_of(left - right, symbol)
                if symbol in settled or not isinstance(step, int) or step == 0 or gap % step:
                    continue
                if symbol.allows(sizes[symbol] - gap // step):
                    sizes[symbol] -= gap // step
                    settled.add(symbol)
                    break
    return sizes
