"""A session for checking. It may start threads or load kernels, so use it only in a disposable process."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnxruntime

from kiln.compiler.check.cases.inputs import Feeds, InPlace
from kiln.compiler.frontend.ort.sessions import Session, call_ort, open_session, provider_loads
from kiln.target import CPU, Device
from kiln.target.gpu import device_number

Tensors: TypeAlias = Mapping[str, Any]

LOAD_SECONDS = 600.0
RUN_SECONDS = 300.0


@dataclass(frozen=True)
class Runner:
    model: Path
    threads: int
    library: Path | None = None
    optimize: bool = True
    reopens: bool = False
    device: Device = CPU  # whose provider comes first
    pinned: Mapping[str, Any] = field(default_factory=dict)  # for the inputs that only the original has
    level: str = ""  # which of an artifact's CPU levels to run; the best by default
    counts_on_threads: bool = False  # kernels are divided for all of `threads`, even with fewer cores
    profile: Path | None = None  # how the name starts of a file with each node's time in the `bound` runs

    @cached_property
    def session(self) -> Session:
        return self._open()

    @cached_property
    def _as_deployed(self) -> Session:
        return self._open(exact=False)

    def under_provider_of(self, device: Device) -> list["Runner"]:
        """The same under a GPU's provider, if this process can load that."""
        return [replace(self, device=device)] if provider_loads(device) else []

    def run(self, feeds: Feeds) -> dict[str, Any]:
        # A seeded op's draws move on with each run, so only a new session repeats them.
        session = self._open() if self.reopens else self.session
        names = [output.name for output in session.get_outputs()]
        taken = _taken_by(session, {**self.pinned, **feeds})
        if isinstance(feeds, InPlace):
            call_ort(
                session.run_with_iobinding, binding := _binding(session, taken, feeds.caches, self.device)
            )
            return dict(zip(names, map(np.array, binding.copy_outputs_to_cpu()), strict=True))
        return dict(zip(names, call_ort(session.run, names, taken), strict=True))

    def bound(self, feeds: Feeds) -> Callable[[], object]:
        """One bare run, to be timed."""
        session = self._as_deployed
        taken = _taken_by(session, {**self.pinned, **feeds})
        if isinstance(feeds, InPlace):
            binding = _binding(session, taken, feeds.caches, self.device)
            return partial(call_ort, session.run_with_iobinding, binding)
        return partial(call_ort, session.run, None, taken)

    def resident(self, feeds: Feeds) -> Callable[[], object]:
        """As `bound`, with every tensor staying on the device, as between two nodes of a model."""
        if self.device == CPU:
            return self.bound(feeds)
        session = self._as_deployed
        binding = _binding(session, _taken_by(session, feeds), {}, self.device, results_on=self.device)
        return partial(call_ort, session.run_with_iobinding, binding)

    def end_profiling(self) -> Path:
        return Path(self._as_deployed.end_profiling())

    def _open(self, *, exact: bool = True) -> Session:
        # The host reads these when a session opens. Checks are no production calls, to be logged or cut
        # short.
        levels = dict.fromkeys(("KILN_CPU_LEVEL", "KILN_CUDA_LEVEL"), self.level)
        team = str(self.threads) if self.counts_on_threads else ""
        with _environment(**levels, KILN_THREADS=team, KILN_SHAPE_LOG="", KILN_RUN_TIMEOUT_MS="0"):
            return call_ort(
                open_session,
                self.model,
                library=self.library,
                threads=self.threads,
                optimize=self.optimize,
                exact=exact,
                device=self.device,
                profile=self.profile,
            )


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ.get(name, "") for name in variables}  # To the host, empty means unset.
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.update(before)


def runs_of_each_case(device: Device) -> int:
    """How often to run a case in order to compare it. Call this before the artifact's session opens.

    A CUDA artifact launches its kernels in the first call at a shape, and replays a graph from the second on.
    It is told to overwrite its memory between them, or else a graph that did nothing would pass.
    """
    if device.replays_graphs:
        os.environ["KILN_CUDA_POISON"] = "1"
    return 2 if device.replays_graphs else 1


def _binding(
    session: Session, feeds: Feeds, caches: Mapping[str, str], device: Device, results_on: Device = CPU
) -> Any:
    """The buffers that an output shares lie on `device`. ORT moves the other inputs as they are bound."""

    def place(where: Device) -> tuple[str, int]:
        return where.name, 0 if where == CPU else device_number()

    def buffer(name: str) -> Any:
        where = device if name in caches.values() else CPU
        return onnxruntime.OrtValue.ortvalue_from_numpy(np.array(feeds[name]), *place(where))

    binding = session.io_binding()
    # Copies, as the call overwrites them. The binding holds no reference to what it points at.
    binding.buffers = {name: buffer(name) for name in feeds}
    for name, each in binding.buffers.items():
        binding.bind_ortvalue_input(name, each)
    for output in session.get_outputs():
        if caches.get(output.name) in feeds:
            binding.bind_ortvalue_output(output.name, binding.buffers[caches[output.name]])
        else:
            binding.bind_output(output.name, *place(results_on))
    binding.synchronize_inputs()
    return binding


def _taken_by(session: Session, feeds: Feeds) -> Feeds:
    inputs = (*session.get_inputs(), *session.get_overridable_initializers())
    return {value.name: _as_type(feeds[value.name], value.type) for value in inputs if value.name in feeds}


def _as_type(feed: Any, declared: str) -> Any:
    """The original of an artifact with low_precision_io takes the same inputs in float32."""
    is_from_report = isinstance(feed, int | float | list)  # as a pinned input is
    if is_from_report and declared.startswith("tensor("):
        element = onnx.TensorProto.DataType.Value(declared.removeprefix("tensor(").removesuffix(")").upper())
        return np.array(feed, onnx.helper.tensor_dtype_to_np_dtype(element))
    is_narrower = isinstance(feed, np.ndarray) and feed.dtype == np.float16 and declared == "tensor(float)"
    return feed.astype(np.float32) if is_narrower else feed
