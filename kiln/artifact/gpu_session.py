"""A session under ONNX Runtime's CUDA provider, in which bound host buffers behave as under the CPU's."""

import io
import logging
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import onnxruntime

from kiln.target import CPU, CUDA
from kiln.target.gpu import device_number

log = logging.getLogger(__name__)


def cuda_providers(*, allows_tf32: bool) -> list[Any]:
    """To open a session with. Its provider needs libraries that pip puts where the loader does not look."""
    with redirect_stdout(io.StringIO()) as complaints:  # They would spoil a command's JSON output.
        if hasattr(onnxruntime, "preload_dlls"):  # From 1.21 on.
            onnxruntime.preload_dlls()
    if text := complaints.getvalue().strip():
        log.warning("ONNX Runtime's CUDA provider lacks libraries: %s", text)
    return [(CUDA.provider, {"device_id": device_number(), "use_tf32": int(allows_tf32)}), CPU.provider]


class _Binding(onnxruntime.IOBinding):  # type: ignore[misc]
    """ORT uploads a host buffer when it is bound, and would miss later writes. So each run binds it."""

    def __init__(self, session: onnxruntime.InferenceSession) -> None:
        super().__init__(session)
        self.uploads: dict[str, Callable[[], None]] = {}

    def _bind(self, name: str, device_type: str, bind: Callable[[], None]) -> None:
        if device_type == "cpu":
            self.uploads[name] = bind
        else:
            bind()
            self.uploads.pop(name, None)

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._bind(name, "cpu", partial(super().bind_cpu_input, name, arr_on_cpu))

    def bind_input(self, name: str, device_type: str, *buffer: Any, **named: Any) -> None:
        self._bind(name, device_type, partial(super().bind_input, name, device_type, *buffer, **named))

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._bind(name, ortvalue.device_name(), partial(super().bind_ortvalue_input, name, ortvalue))

    def clear_binding_inputs(self) -> None:
        super().clear_binding_inputs()
        self.uploads.clear()


class GpuSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    def io_binding(self) -> _Binding:
        return _Binding(self)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        if isinstance(iobinding, _Binding) and iobinding.uploads:
            for upload in iobinding.uploads.values():
                upload()
            iobinding.synchronize_inputs()
        super().run_with_iobinding(iobinding, run_options)
