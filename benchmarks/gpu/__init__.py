"""The GPU benchmark. `build` needs no GPU, and `race` needs only ONNX Runtime, numpy and PyTorch."""
