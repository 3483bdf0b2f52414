"""A decoder's tokens a second in each phase, from the races of the whole model."""

from collections.abc import Sequence

from kiln.compiler.check.case_sizes import input_symbols
from kiln.compiler.check.decoders import find_decoder
from kiln.compiler.frontend.graph.model import Graph
from kiln.compiler.ir import dims
from kiln.spec.report import Throughput, Timing


def throughput(graph: Graph, timings: Sequence[Timing]) -> tuple[Throughput, ...]:
    """Prefill first. The case that was made for a phase stands for it, or else the first that is in it."""
    decoder = find_decoder(graph)
    if decoder is None or not decoder.caches:
        return ()
    found: dict[str, Throughput] = {}
    for timing in timings:
        sizes = {s: timing.dimensions.get(s.name, graph.usual[s]) for s in input_symbols(graph)}
        new, length = dims.evaluate(decoder.new, sizes), decoder.longest(sizes)
        phase = "prefill" if new == length > 1 else "decode" if new == 1 < length else None
        if phase and (phase not in found or timing.label == phase):
            tokens = new * dims.evaluate(decoder.batch, sizes)
            found[phase] = Throughput(
                phase=phase,
                tokens=tokens,
                length=length,
                original_tokens_per_second=1000 * tokens / timing.original_ms,
                compiled_tokens_per_second=1000 * tokens / timing.compiled_ms,
                speedup=timing.speedup,
            )
    return tuple(found[phase] for phase in ("prefill", "decode") if phase in found)
