"""Zoo models with seeded weights, for the architectures that the hub has no small export of."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

TABLES, TABLE_ROWS, EMBEDDING, BAG, DENSE_FEATURES = 8, 10_000, 32, 20, 13
MLP_WIDTHS = (64, 128, 128, 64, 10)
LSTM_WIDTH = 256


class _Network:
    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op_type, inputs, [f"t{len(self.nodes)}"], **attributes))
        return f"t{len(self.nodes) - 1}"

    def constant(self, array: NDArray[Any]) -> str:
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape: int, scale: float = 0.1) -> str:
        return self.constant(self.rng.standard_normal(shape, np.float32) * np.float32(scale))

    def conv(self, x: str, inputs: int, outputs: int, side: int, stride: int = 1, groups: int = 1) -> str:
        weights = self.weight(outputs, inputs // groups, side, side, scale=(inputs // groups) ** -0.5 / side)
        geometry = {"kernel_shape": [side] * 2, "strides": [stride] * 2, "pads": [side // 2] * 4}
        return self.op("Conv", x, weights, self.weight(outputs), group=groups, **geometry)

    def relu6(self, x: str) -> str:
        return self.op("Clip", x, *(self.constant(np.array(limit, np.float32)) for limit in (0, 6)))

    def dense(self, x: str, widths: Sequence[int]) -> str:
        """Linear layers with a ReLU between each two."""
        for layer, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
            x = self.op("Relu", x) if layer else x
            x = self.op(
                "Gemm", x, self.weight(outputs, inputs, scale=inputs**-0.5), self.weight(outputs), transB=1
            )
        return x

    def model(
        self,
        inputs: Mapping[str, tuple[int, Sequence[int]]],
        output: str,
        width: int,
        leading_axes: Sequence[str] = ("batch_size",),
    ) -> onnx.ModelProto:
        ports = [
            helper.make_tensor_value_info(name, element, [*leading_axes, *shape])
            for name, (element, shape) in {**inputs, output: (TensorProto.FLOAT, [width])}.items()
        ]
        graph = helper.make_graph(self.nodes, "generated", ports[:-1], ports[-1:], self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def mobilenet(seed: int) -> onnx.ModelProto:
    """The layers of MobileNetV2 (Sandler et al., 2018), with batch normalisation folded in."""
    net = _Network(seed)
    x, channels = net.relu6(net.conv("pixel_values", 3, 32, 3, stride=2)), 32
    stages = (
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    )
    for expansion, outputs, repeats, first_stride in stages:
        for repeat in range(repeats):
            wide = channels * expansion
            y = net.relu6(net.conv(x, channels, wide, 1)) if expansion > 1 else x
            y = net.relu6(net.conv(y, wide, wide, 3, 1 if repeat else first_stride, groups=wide))
            y = net.conv(y, wide, outputs, 1)
            x, channels = net.op("Add", x, y) if repeat else y, outputs
    x = net.op("Flatten", net.op("GlobalAveragePool", net.relu6(net.conv(x, channels, 1280, 1))))
    return net.model({"pixel_values": (TensorProto.FLOAT, [3, 224, 224])}, net.dense(x, (1280, 1000)), 1000)


def recommender(seed: int) -> onnx.ModelProto:
    """Summed embedding bags beside an MLP on dense features, and an MLP over both."""
    net = _Network(seed)
    axis = net.constant(np.array([1]))
    names = [f"ids{table}" for table in range(TABLES)]
    rows = (net.op("Gather", net.weight(TABLE_ROWS, EMBEDDING), name) for name in names)
    bags = [net.op("ReduceSum", each, axis, keepdims=0) for each in rows]
    features = net.op(
        "Concat", net.op("Relu", net.dense("dense", (DENSE_FEATURES, 64, EMBEDDING))), *bags, axis=1
    )
    score = net.op("Sigmoid", net.dense(features, ((TABLES + 1) * EMBEDDING, 128, 64, 1)))
    inputs = {"dense": (TensorProto.FLOAT, [DENSE_FEATURES])} | dict.fromkeys(
        names, (TensorProto.INT64, [BAG])
    )
    return net.model(inputs, score, 1)


def mlp(seed: int) -> onnx.ModelProto:
    net = _Network(seed)
    classes = net.op("Softmax", net.dense("dense", MLP_WIDTHS))
    return net.model({"dense": (TensorProto.FLOAT, MLP_WIDTHS[:1])}, classes, MLP_WIDTHS[-1])


def lstm(seed: int) -> onnx.ModelProto:
    """Two layers, spelled as PyTorch exports them: time first, and a Squeeze after each."""
    net, x, width = _Network(seed), "frames", LSTM_WIDTH
    for _ in range(2):
        w, r = (net.weight(1, 4 * width, width, scale=width**-0.5) for _ in range(2))
        y = net.op("LSTM", x, w, r, net.weight(1, 8 * width), hidden_size=width)
        x = net.op("Squeeze", y, net.constant(np.array([1])))
    axes = ("sequence_length", "batch_size")
    return net.model({"frames": (TensorProto.FLOAT, [width])}, x, width, axes)


def save_identity(path: Path) -> None:
    net = _Network(0)
    onnx.save(net.model({"x": (TensorProto.FLOAT, [1])}, net.op("Identity", "x"), 1), path)


def save_retrained(source: Path, path: Path) -> None:
    """The same network, with every weight moved by about a hundredth, as fine-tuning does."""
    model, rng = onnx.load(source), np.random.default_rng(1)
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT and (array := numpy_helper.to_array(tensor)).size > 1:
            moved = array * (1 + rng.standard_normal(array.shape, np.float32) / 100)
            tensor.CopyFrom(numpy_helper.from_array(moved, tensor.name))
    onnx.save(model, path)
