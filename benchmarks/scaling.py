"""Compile the same block repeated to 2,000 and to 20,000 nodes, and compare the times."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.service import compile_over_http, private_service
from kiln import Client

WIDTH = 32
NODES_IN_A_BLOCK = 10
LARGEST_RATIO = 12


def repeated_blocks(nodes: int) -> onnx.ModelProto:
    """Residual MLP blocks with normalisation, each with weights of its own."""
    rng = np.random.default_rng(0)
    body, weights = [], []
    for block in range(nodes // NODES_IN_A_BLOCK):
        x, y, t = f"x{block}", f"x{block + 1}", f"t{block}_"
        for name, shape in (
            ("w1", (WIDTH, WIDTH)),
            ("b1", (WIDTH,)),
            ("w2", (WIDTH, WIDTH)),
            ("b2", (WIDTH,)),
        ):
            weights.append(numpy_helper.from_array(rng.standard_normal(shape, np.float32) / WIDTH, t + name))
        body += [
            helper.make_node("MatMul", [x, t + "w1"], [t + "0"]),
            helper.make_node("Add", [t + "0", t + "b1"], [t + "1"]),
            helper.make_node("Sigmoid", [t + "1"], [t + "2"]),
            helper.make_node("Mul", [t + "1", t + "2"], [t + "3"]),
            helper.make_node("MatMul", [t + "3", t + "w2"], [t + "4"]),
            helper.make_node("Add", [t + "4", t + "b2"], [t + "5"]),
            helper.make_node("Add", [t + "5", x], [t + "6"]),
            helper.make_node("Transpose", [t + "6"], [t + "7"]),
            helper.make_node("Transpose", [t + "7"], [t + "8"]),
            helper.make_node("LayerNormalization", [t + "8", "scale"], [y]),
        ]
    weights.append(numpy_helper.from_array(np.ones(WIDTH, np.float32), "scale"))
    ends = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (8, WIDTH)) for name in ("x0", y)]
    graph = helper.make_graph(body, "blocks", ends[:1], ends[1:], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)


def main() -> int:
    seconds = {}
    with private_service() as url, Client(url) as client, tempfile.TemporaryDirectory() as folder:
        for nodes in (NODES_IN_A_BLOCK * 2, 2_000, 20_000):  # the first warms the caches for both others
            path = Path(folder, f"{nodes}.onnx")
            onnx.save(repeated_blocks(nodes), path)
            compiled = compile_over_http(client, path, {}, {"require_full": True}, Path(folder, str(nodes)))
            seconds[nodes] = compiled.seconds
            stages = ", ".join(f"{stage.name} {stage.seconds:.1f}" for stage in compiled.report.stages)
            print(f"{nodes} nodes: {compiled.seconds:.1f} s ({stages})", flush=True)
    ratio = seconds[20_000] / seconds[2_000]
    print(f"Ten times the nodes take {ratio:.1f} times as long.")
    return 0 if ratio <= LARGEST_RATIO else 1


if __name__ == "__main__":
    raise SystemExit(main())
