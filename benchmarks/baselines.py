"""OpenVINO, set up for its best latency."""

import importlib.util
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from benchmarks.zoo import Feeds

# Its threads spin for about a millisecond after a call.
PAUSE_SECONDS = 0.005


def has_openvino() -> bool:
    return importlib.util.find_spec("openvino") is not None


def openvino_runner(
    model: Path, feeds: Feeds, threads: int, floats: str = "f32"
) -> Callable[[], object] | None:
    """It is compiled for the exact shapes where it takes them. None if it cannot run the model at all."""
    for is_fixed in (True, False):
        with suppress(RuntimeError):
            run = _runner(model, feeds, threads, floats, is_fixed=is_fixed)
            run()
            return run
    return None


def _runner(model: Path, feeds: Feeds, threads: int, floats: str, *, is_fixed: bool) -> Callable[[], object]:
    import openvino

    core = openvino.Core()
    network = core.read_model(model)
    if is_fixed:
        network.reshape({name: list(array.shape) for name, array in feeds.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": floats,
        "INFERENCE_NUM_THREADS": threads,
    }
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True, share_outputs=True)
