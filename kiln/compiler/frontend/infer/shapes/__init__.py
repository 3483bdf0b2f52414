"""Symbolic shape rules, for the operators whose sizes onnx's own inference cannot express or gets wrong.

A rule returns a shape for each output, or for the first few. It gives what ONNX Runtime produces
whenever the node runs without an error, with None for whatever depends on data.
"""

from kiln.compiler.frontend.infer.shapes import arithmetic, classical, contrib, movement, signals
from kiln.compiler.frontend.infer.shapes.registry import shape_rule

__all__ = ["arithmetic", "classical", "contrib", "movement", "shape_rule", "signals"]
