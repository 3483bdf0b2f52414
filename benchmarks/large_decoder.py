"""Write an int4 decoder of any size with random weights, a matrix at a time."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

HIDDEN, INNER, HEADS, KV_HEADS, VOCABULARY = 8192, 22016, 64, 8, 512
WIDTH = HIDDEN // HEADS
_BLOCK, _POSITIONS, _PAGE = 32, 2048, 4096
_DATA_FILE = "model.onnx.data"


def write_decoder(folder: Path, layers: int) -> Path:
    """Each layer has the shape of a 70B Llama's, near enough, and 0.43 GB of weights."""
    with (folder / _DATA_FILE).open("wb") as data:
        writer = _Writer(data)
        x = writer.embedding()
        for layer in range(layers):
            x = writer.layer(layer, x)
        writer.node("Identity", writer.product(writer.norm(x), HIDDEN, VOCABULARY), outputs=["logits"])
    caches = [f"{layer}.{kind}" for layer in range(layers) for kind in ("key", "value")]

    def declared(prefix: str, length: str) -> list[onnx.ValueInfoProto]:
        shape: list[str | int] = ["batch", KV_HEADS, length, WIDTH]
        return [
            helper.make_tensor_value_info(f"{prefix}.{name}", TensorProto.FLOAT, shape) for name in caches
        ]

    inputs = [
        helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "sequence"]),
        helper.make_tensor_value_info("attention_mask", TensorProto.INT64, ["batch", "total"]),
        *declared("past_key_values", "past"),
    ]
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", "sequence", VOCABULARY])
    outputs = [logits, *declared("present", "total")]
    graph = helper.make_graph(writer.nodes, "decoder", inputs, outputs, writer.weights)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), folder / "model.onnx")
    return folder / "model.onnx"


class _Writer:
    def __init__(self, data: BinaryIO) -> None:
        self._data, self._random = data, np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        one = self.constant(np.array([1]))
        sums = self.node("ReduceSum", "attention_mask", one, keepdims=0)
        last = self.node("Cast", self.node("Sub", sums, one), to=TensorProto.INT32)
        total = self.node("Cast", self.node("Shape", "attention_mask", start=1), to=TensorProto.INT32)
        angles = (np.arange(_POSITIONS)[:, None] * 0.87 ** np.arange(WIDTH // 2)).astype(np.float32)
        self._attention_operands = last, total, self.constant(np.cos(angles)), self.constant(np.sin(angles))
        self._gain = self.constant(np.ones(HIDDEN, np.float32))

    def embedding(self) -> str:
        table = self._random.standard_normal((VOCABULARY, HIDDEN), np.float32)
        return self.node("Gather", self.constant(table), "input_ids")

    def layer(self, number: int, x: str) -> str:
        qkv = self.product(self.norm(x), HIDDEN, HIDDEN + 2 * KV_HEADS * WIDTH)
        pasts = (f"past_key_values.{number}.{kind}" for kind in ("key", "value"))
        mixed = self.node(
            "GroupQueryAttention",
            *(qkv, "", "", *pasts, *self._attention_operands),
            outputs=[f"mixed.{number}", f"present.{number}.key", f"present.{number}.value"],
            domain="com.microsoft",
            num_heads=HEADS,
            kv_num_heads=KV_HEADS,
            do_rotary=1,
        )
        x = self.node("Add", x, self.product(mixed, HIDDEN, HIDDEN))
        normal = self.norm(x)
        gate, up = (self.product(normal, HIDDEN, INNER) for _ in range(2))
        inner = self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)
        return self.node("Add", x, self.product(inner, INNER, HIDDEN))

    def norm(self, x: str) -> str:
        return self.node("SimplifiedLayerNormalization", x, self._gain)

    def product(self, x: str, k: int, n: int) -> str:
        words = self._random.bit_generator.random_raw(n * k // 16)
        codes = self.constant(words.view(np.uint8).reshape(n, k // _BLOCK, _BLOCK // 2))
        scales = self.constant((self._random.random((n, k // _BLOCK), np.float32) - 0.5) * (0.7 / k**0.5))
        settings = {"K": k, "N": n, "bits": 4, "block_size": _BLOCK, "accuracy_level": 4}
        return self.node("MatMulNBits", x, codes, scales, domain="com.microsoft", **settings)

    def node(self, op_type: str, *inputs: str, **settings: Any) -> str:
        name = f"{op_type}.{len(self.nodes)}"
        outputs = settings.pop("outputs", [name])
        self.nodes.append(helper.make_node(op_type, inputs, outputs, name, **settings))
        return str(outputs[0])

    def constant(self, array: np.ndarray) -> str:
        name = f"weights.{len(self.weights)}"
        if array.nbytes < _PAGE:
            self.weights.append(numpy_helper.from_array(array, name))
            return name
        self._data.write(bytes(-self._data.tell() % _PAGE))
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(
            name=name, data_type=element, dims=array.shape, data_location=TensorProto.EXTERNAL
        )
        for key, value in {
            "location": _DATA_FILE,
            "offset": self._data.tell(),
            "length": array.nbytes,
        }.items():
            tensor.external_data.add(key=key, value=str(value))
        self._data.write(array.data)
        self.weights.append(tensor)
        return name
