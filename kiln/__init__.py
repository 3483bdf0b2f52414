"""Kiln compiles ONNX models into faster, checked artifacts that stock ONNX Runtime loads."""
