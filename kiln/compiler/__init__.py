"""The compiler. It knows nothing of HTTP, Celery or the store; `pipeline.compile_model` is its entry."""

import os

from kiln.compiler.support.startup import hide_torch_from_tvm

# Importing ONNX Runtime otherwise starts an uploader thread, in a process that holds models and forks.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# Where a CUDA driver is installed, TVM would otherwise compile kernels with NVRTC instead of printing them.
os.environ["TVM_COMPILE_FORCE_FALLBACK"] = "1"
hide_torch_from_tvm()
