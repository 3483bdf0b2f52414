"""The first stage: from an ONNX file to a flat graph whose shapes are in terms of the input sizes."""

from kiln.compiler.frontend.graph.model import Graph, Node, SymbolSource, UploadedNode, Value
from kiln.compiler.frontend.graph.preparation import PASSES, load_graph

__all__ = ["PASSES", "Graph", "Node", "SymbolSource", "UploadedNode", "Value", "load_graph"]
