"""ONNX Runtime's own best on a GPU, and calls whose tensors stay on the device."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime
from numpy.typing import NDArray

from benchmarks.gpu.bundle import Arrays
from benchmarks.measure import open_session

CUDA_PROVIDER = "CUDAExecutionProvider"


def has_cuda_provider() -> bool:
    return CUDA_PROVIDER in onnxruntime.get_available_providers()


def cuda_session(model: Path, library: Path | None = None) -> onnxruntime.InferenceSession:
    onnxruntime.preload_dlls()
    session = open_session(model, 1, library, providers=[CUDA_PROVIDER, "CPUExecutionProvider"])
    if session.get_providers()[0] != CUDA_PROVIDER:  # It falls back without an error.
        raise SystemExit("ONNX Runtime's CUDA provider did not load. Install 'onnxruntime-gpu[cuda,cudnn]'.")
    return session


def write_in_float16(original: Path, path: Path, *, use_gpu: bool = True) -> None:
    """As ONNX Runtime's manual says to: its transformer optimiser, and then its converter. Needs onnx."""
    from onnxruntime.transformers.optimizer import optimize_model

    model = optimize_model(str(original), "bert", use_gpu=use_gpu)  # The type "vit" has the same fusions.
    model.convert_float_to_float16(keep_io_types=True)
    model.save_model_to_file(str(path))


class Resident:
    """A call on tensors that stay on the device. It returns when the device has finished."""

    def __init__(
        self,
        session: onnxruntime.InferenceSession,
        feeds: Arrays,
        in_place: Mapping[str, str] | None = None,
        device: str = "cuda",
    ) -> None:
        """`in_place` maps outputs to the inputs whose buffers they share."""
        self.session, self.binding = session, session.io_binding()
        self.inputs = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x, device) for name, x in feeds.items()}
        for name, value in self.inputs.items():
            self.binding.bind_ortvalue_input(name, value)
        for output in session.get_outputs():
            if in_place and output.name in in_place:
                self.binding.bind_ortvalue_output(output.name, self.inputs[in_place[output.name]])
            else:
                self.binding.bind_output(output.name, device)  # The first call allocates it for all.

    def __call__(self) -> None:
        self.session.run_with_iobinding(self.binding)

    def outputs(self) -> list[NDArray[Any]]:
        """Of a new call, on the host."""
        self()
        return list(self.binding.copy_outputs_to_cpu())
