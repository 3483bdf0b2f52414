"""Real models, compiled through the service and timed beside ONNX Runtime."""
