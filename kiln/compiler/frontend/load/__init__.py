"""The first stage: from an ONNX file to a flat graph whose shapes are in terms of the input sizes."""

from kiln.compiler.frontend.load.preparation import PASSES, load_graph

__all__ = ["PASSES", "load_graph"]
