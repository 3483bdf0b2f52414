"""Sessions under ONNX Runtime's CUDA provider, and tensors that stay on its GPU."""

from contextlib import contextmanager

import numpy as np
import onnxruntime

from kiln.artifact import LIBRARY_FILE, MODEL_FILE
from kiln.compiler.frontend.ort.sessions import open_session
from kiln.target import CUDA
from tests.support import assert_equal_values


def cuda_session(built, **settings):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.register_custom_ops_library(str(built.dir / LIBRARY_FILE))
    onnxruntime.preload_dlls()
    providers = [(CUDA.provider, settings)]
    session = onnxruntime.InferenceSession(built.dir / MODEL_FILE, options, providers, enable_fallback=False)
    assert session.get_providers()[0] == CUDA.provider
    return session


def on_gpu(array, device=0):
    return onnxruntime.OrtValue.ortvalue_from_numpy(np.array(array), "cuda", device)


def originals_outputs(built, feeds):
    session = open_session(built.original)
    return {value.name: y for value, y in zip(session.get_outputs(), session.run(None, feeds), strict=True)}


class BoundCall:
    """With new buffers on the GPU. `shared` maps outputs to the inputs whose buffers they take."""

    def __init__(self, built, session, feeds, shared=None, device=0):
        self.session, self.binding = session, session.io_binding()
        self.expected = originals_outputs(built, feeds)
        self.buffers = {name: on_gpu(x, device) for name, x in feeds.items()}
        for name, buffer in self.buffers.items():
            self.binding.bind_ortvalue_input(name, buffer)
        for name, y in self.expected.items():
            is_shared = name in (shared or {})
            self.buffers[name] = self.buffers[shared[name]] if is_shared else on_gpu(np.zeros_like(y), device)
            self.binding.bind_ortvalue_output(name, self.buffers[name])

    def run(self, *, waits=True):
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("disable_synchronize_execution_providers", str(int(not waits)))
        self.session.run_with_iobinding(self.binding, options)

    def assert_right(self):
        for name, y in self.expected.items():
            assert_equal_values(self.buffers[name].numpy(), y)


@contextmanager
def counting(counter, **expected):
    """Asserts by how much the emulator's counters rise. A real GPU has none."""
    before = {name: counter(name) for name in expected} if counter else {}
    yield
    if counter:
        assert {name: counter(name) - count for name, count in before.items()} == expected
