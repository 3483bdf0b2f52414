"""The first stage: from an ONNX file to a flat graph whose shapes are in terms of the input sizes."""

from kiln.compiler.graph.model import Graph, Node, SymbolSource, UploadedNode, Value
from kiln.compiler.graph.stage import PASSES, load_graph

__all__ = ["PASSES", "Graph", "Node", "SymbolSource", "UploadedNode", "Value", "load_graph"]
