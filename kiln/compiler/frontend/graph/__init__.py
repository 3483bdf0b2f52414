"""The graph as the later stages see it, and walks over ONNX's own messages."""
