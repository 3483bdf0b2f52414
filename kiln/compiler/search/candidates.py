"""The precisions that "auto" tries: those that could be the fastest, for this model on this target."""

from collections.abc import Iterator

from kiln.compiler.frontend.analysis.decoders import find_decoder
from kiln.compiler.frontend.graph.model import Graph
from kiln.compiler.frontend.partition.work import arithmetic
from kiln.compiler.search.building import weight_bytes
from kiln.spec.request import CompileRequest
from kiln.target import Target, resolve_target

# With fewer products than this for each byte of weights, a processor waits for memory.
_PRODUCTS_PER_BYTE = 8


def suitable_precisions(graph: Graph, request: CompileRequest) -> Iterator[str]:
    """The most exact first."""
    targets = [resolve_target(target, "bf16") for target in request.targets]
    waits_for_memory = _waits_for_memory(graph)
    yield "fp32"
    if request.device.has_tensor_cores:
        yield from ("tf32", "fp16", "bf16")
    else:
        halves_weights = waits_for_memory and all(target.converts_float16 for target in targets)
        if halves_weights:
            yield "fp16"
        if any(map(_multiplies_bfloat16, targets)) or (waits_for_memory and not halves_weights):
            yield "bf16"
    yield "int8"
    if waits_for_memory:
        yield "int4"


def _multiplies_bfloat16(target: Target) -> bool:
    return any(feature.dot_products == "bf16" for feature in target.features)


def _waits_for_memory(graph: Graph) -> bool:
    """A decoder does for each new token. A table's rows are not all read, so it does not count."""
    nodes = [node for node in graph.nodes if node.op_type != "Gather"]
    products = sum(arithmetic(node, graph.usual) for node in nodes)
    return bool(find_decoder(graph)) or products < _PRODUCTS_PER_BYTE * weight_bytes(nodes)
