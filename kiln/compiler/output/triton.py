"""A configuration for Triton Inference Server that keeps requests within the artifact's ranges.

Given no inputs and outputs, Triton merges up to four requests whenever every leading size is open.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import onnx
from google.protobuf.text_encoding import CEscape

from kiln.artifact import DEFAULT_NAME, LIBRARY_FILE, MODEL_FILE, ShapeRange, named
from kiln.spec.report import Report, Tensor

_TYPES = {
    "bool": "BOOL", "string": "STRING", "bfloat16": "BF16",
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"{sign}int{bits}": f"{sign.upper()}INT{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}  # fmt: skip
# Merging requests along any other dimension, such as time, would mix their results.
_BATCH = re.compile(r".*batch.*|n|b|bs", re.IGNORECASE)
_LARGEST_BATCH = 2**31 - 1


def triton_config(model: Path, report: Report, ranges: Mapping[str, ShapeRange]) -> str | None:
    """None if Triton cannot serve the model: it takes only tensors, of known rank."""
    graph = onnx.load(model, format="protobuf", load_external_data=False).graph
    with_defaults = {tensor.name for tensor in graph.initializer}
    inputs = [tensor for tensor in report.inputs if tensor.name not in with_defaults]
    outputs = list({tensor.name: tensor for tensor in report.outputs}.values())
    if any(tensor.shape is None or tensor.dtype not in _TYPES for tensor in (*inputs, *outputs)):
        return None
    name, batch = report.name or DEFAULT_NAME, _max_batch_size([*inputs, *outputs], ranges)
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


def _max_batch_size(tensors: Collection[Tensor], ranges: Mapping[str, ShapeRange]) -> int:
    """0, for no batching, unless every tensor starts with one batch, which takes all sizes up to a bound."""
    shapes = [tensor.shape or () for tensor in tensors]
    leading = {shape[0] if shape else None for shape in shapes}
    if len(leading) != 1 or not isinstance(name := leading.pop(), str) or not _BATCH.fullmatch(name):
        return 0
    elsewhere = re.compile(rf"(?<!\w){re.escape(name)}(?!\w)")
    if name not in ranges or any(elsewhere.search(str(size)) for shape in shapes for size in shape[1:]):
        return 0
    sizes = ranges[name]
    return min(sizes.max or 0, _LARGEST_BATCH) if sizes.min <= 1 == sizes.multiple else 0


def _port(role: str, tensor: Tensor, *, is_batched: bool) -> str:
    shape: Sequence[int | str] = (tensor.shape or ())[is_batched:]
    sizes = [size if isinstance(size, int) and size > 0 else -1 for size in shape]
    dims = f"dims: {sizes}" if sizes else "dims: [1] reshape { shape: [] }"  # Triton has no scalars.
    return f"{role} {{ name: {_text(tensor.name)} data_type: TYPE_{_TYPES[tensor.dtype]} {dims} }}"


def _text(value: str) -> str:
    return f'"{CEscape(value.encode(), as_utf8=False)}"'
