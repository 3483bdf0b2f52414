"""Writes a model into a bundle, with its own weights or with generated ones that compress well."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.external_data_helper import set_external_data

from benchmarks.gpu.bundle import ORIGINAL_FILE, WEIGHTS_FILE, Original

# A prime, so that no tile, head or row is a whole number of periods and a wrong offset changes the result.
PERIOD = 251
_PATTERN = np.random.default_rng(0).standard_normal(PERIOD)
_PATTERN = (_PATTERN - _PATTERN.mean()) / _PATTERN.std()
_PAGE = 4096


def write_original(
    model: onnx.ModelProto, inputs: Mapping[str, list[int]], folder: Path, *, generated: bool
) -> Original:
    """The weights go in a file of their own, which PyTorch's side reads without the onnx package."""
    folder.mkdir()
    unread = {
        tensor.name: tensor
        for tensor in model.graph.initializer
        if tensor.data_type == onnx.TensorProto.FLOAT and math.prod(tensor.dims) > 1
    }
    places: list[tuple[int, list[int]]] = []
    with (folder / WEIGHTS_FILE).open("wb") as file:
        for node in model.graph.node:
            for slot, name in enumerate(node.input):
                if (tensor := unread.pop(name, None)) is None:
                    continue
                values = onnx.numpy_helper.to_array(tensor)
                if generated:
                    values = _periodic(node, slot, values.shape, phase=37 * len(places))
                file.write(bytes(-file.tell() % _PAGE))
                places.append((file.tell(), list(values.shape)))
                tensor.CopyFrom(onnx.numpy_helper.from_array(values, name))
                set_external_data(tensor, WEIGHTS_FILE, file.tell(), values.nbytes)
                file.write(tensor.raw_data)
                tensor.ClearField("raw_data")
    (folder / ORIGINAL_FILE).write_bytes(model.SerializeToString())
    return Original(folder.name, inputs, places)


def _periodic(node: onnx.NodeProto, slot: int, shape: tuple[int, ...], phase: int) -> NDArray[np.float32]:
    """Scaled for its use, so that activations stay near 1 from the first layer to the last."""
    mean, deviation = 0.0, 0.1
    if node.op_type in ("MatMul", "Gemm", "Conv") and slot == 1:
        transposed = any(each.name == "transB" and each.i for each in node.attribute)
        channels = shape[1] if node.op_type == "Conv" or transposed else shape[0]
        # Activations repeat along their channels too, and equal terms add up faster than random ones.
        deviation = (channels * math.prod(shape[2:]) * max(channels / PERIOD, 1)) ** -0.5
        if node.op_type == "Conv":
            deviation *= 1.2  # makes up for part of what Relu drops; residual sums add the rest
    elif node.op_type == "Mul" or (node.op_type, slot) == ("LayerNormalization", 1):
        mean = 1.0
    elif node.op_type == "Gather":
        deviation = 1.0
    else:
        deviation = 0.02
    return np.resize(np.roll(mean + deviation * _PATTERN, phase).astype(np.float32), shape)
