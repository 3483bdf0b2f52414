"""A configuration for Triton Inference Server that keeps requests within the artifact's ranges.

Given no inputs and outputs, Triton merges up to four requests whenever every leading size is open.
"""

from collections.abc import Sequence

from google.protobuf.text_encoding import CEscape

from kiln.artifact import DEFAULT_NAME, LIBRARY_FILE, MODEL_FILE, named
from kiln.compiler.frontend.graph.model import Graph
from kiln.compiler.frontend.lower import lower_nodes
from kiln.compiler.ir import dims
from kiln.compiler.ir.dims import LARGEST_SIZE, Symbol
from kiln.compiler.ir.independent_rows import has_independent_rows
from kiln.compiler.support.disposable import attempt
from kiln.spec.report import Report, Tensor

_TYPES = {
    "bool": "BOOL", "string": "STRING", "bfloat16": "BF16",
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"{sign}int{bits}": f"{sign.upper()}INT{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}  # fmt: skip
_LARGEST_BATCH = 2**31 - 1
_PROOF_SECONDS = 60


def triton_config(graph: Graph, report: Report) -> str | None:
    """None if Triton cannot serve the model: it takes only tensors, of known rank."""
    inputs = [tensor for tensor in report.inputs if tensor.name not in graph.overridable]
    outputs = list({tensor.name: tensor for tensor in report.outputs}.values())
    if any(tensor.shape is None or tensor.dtype not in _TYPES for tensor in (*inputs, *outputs)):
        return None
    name, batch = report.name or DEFAULT_NAME, _max_batch_size(graph.tied or graph)
    library = f"/models/{name}/1/{named(LIBRARY_FILE, name)}"
    lines = [
        "# Put this file in the model's folder as config.pbtxt, and the artifact in a version's "
        "folder below it.",
        'backend: "onnxruntime"',
        f"default_model_filename: {_text(named(MODEL_FILE, name))}",
        f"max_batch_size: {batch}",
        *(["dynamic_batching {}"] if batch > 1 else []),
        "instance_group [{ kind: KIND_CPU }]",
        "# Triton wants the library's whole path. Change it to where the artifact is.",
        f"model_operations {{ op_library_filename: {_text(library)} }}",
        *(_port("input", tensor, is_batched=batch > 0) for tensor in inputs),
        *(_port("output", tensor, is_batched=batch > 0) for tensor in outputs),
    ]
    return "\n".join(lines) + "\n"


def _max_batch_size(graph: Graph) -> int:
    """0, for no batching, unless every tensor starts with one batch, which takes all sizes up to a bound.

    Triton merges different clients' requests along it, so its rows must be proved not to meet.
    """
    shapes = [value.shape or (0,) for value in (*graph.required_inputs, *graph.outputs)]
    batch = dims.as_atom(shapes[0][0])
    if not isinstance(batch, Symbol) or not batch.low <= 1 == batch.step or batch.high == LARGEST_SIZE:
        return 0
    if any(shape[0] != batch.dim or batch in dims.symbols(shape[1:]) for shape in shapes):
        return 0

    def prove() -> bool:
        return has_independent_rows(lower_nodes(graph, graph.outer_nodes, graph.outputs), batch)

    # An op that cannot be lowered fails the attempt: nothing is known of its rows.
    return min(batch.high, _LARGEST_BATCH) if attempt(prove, _PROOF_SECONDS) is True else 0


def _port(role: str, tensor: Tensor, *, is_batched: bool) -> str:
    shape: Sequence[int | str] = (tensor.shape or ())[is_batched:]
    sizes = [size if isinstance(size, int) and size > 0 else -1 for size in shape]
    # Triton has no scalars. Without a batch it rejects an empty reshape, and takes [1] for one.
    text = f"dims: {sizes or [1]}" + " reshape { shape: [] }" * (is_batched and not sizes)
    return f"{role} {{ name: {_text(tensor.name)} data_type: TYPE_{_TYPES[tensor.dtype]} {text} }}"


def _text(value: str) -> str:
    return f'"{CEscape(value.encode(), as_utf8=False)}"'
