"""OpenVINO, set up for its best latency in fp32."""

import importlib.util
from collections.abc import Callable
from pathlib import Path

from benchmarks.zoo import Feeds

# Its threads spin for about a millisecond after a call.
PAUSE_SECONDS = 0.005


def has_openvino() -> bool:
    return importlib.util.find_spec("openvino") is not None


def openvino_runner(model: Path, feeds: Feeds, threads: int) -> Callable[[], object]:
    """Like the artifact, it is compiled for the exact shapes."""
    import openvino

    core = openvino.Core()
    network = core.read_model(model)
    network.reshape({name: list(array.shape) for name, array in feeds.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
    }
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True, share_outputs=True)
