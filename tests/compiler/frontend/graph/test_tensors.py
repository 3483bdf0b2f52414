import tracemalloc

import numpy as np
import onnx_ir as ir
import pytest

from kiln.compiler.frontend.graph.tensors import TensorReader


@pytest.mark.parametrize("dtype", [ir.DataType.INT4, ir.DataType.UINT4])
def test_large_int4_weights_are_unpacked_outside_memory(tmp_path, dtype):
    shape = ir.Shape([4099, 2051])  # an odd count, over one chunk
    size = (4099 * 2051 + 1) // 2
    (tmp_path / "data").write_bytes(np.random.default_rng(0).bytes(size + 3))
    tensor = ir.ExternalTensor("data", 3, size, dtype, shape=shape, name="w", base_dir=tmp_path)
    tracemalloc.start()
    array = TensorReader().array(tensor)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < size / 10
    assert array.dtype == tensor.numpy().dtype
    assert np.array_equal(array.view(np.uint8), tensor.numpy().view(np.uint8))
