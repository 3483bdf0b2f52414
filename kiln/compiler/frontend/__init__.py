"""From an ONNX file to a tensor program for each partition."""
