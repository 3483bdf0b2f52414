"""The rules, a module for each family. Importing a module registers its rules.

Rules write plain, small ops and leave fusion and layouts to the backend. Where the standard is silent or
ONNX Runtime departs from it, they follow ONNX Runtime, which is what an artifact is checked against.
"""

from kiln.compiler.lower.rules import (
    activations,
    arithmetic,
    attention,
    contrib,
    convolution,
    einsum,
    gathering,
    generators,
    integer_ops,
    linear,
    logic,
    losses,
    movement,
    normalization,
    padding,
    pooling,
    quantization,
    recurrent,
    reductions,
    resizing,
    sampling,
)

__all__ = [
    "activations",
    "arithmetic",
    "attention",
    "contrib",
    "convolution",
    "einsum",
    "gathering",
    "generators",
    "integer_ops",
    "linear",
    "logic",
    "losses",
    "movement",
    "normalization",
    "padding",
    "pooling",
    "quantization",
    "recurrent",
    "reductions",
    "resizing",
    "sampling",
]
