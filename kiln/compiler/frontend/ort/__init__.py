"""ONNX Runtime's sessions, as the compiler needs them."""
