"""The Celery worker. It runs one job at a time, since timing needs the processor to itself."""

import logging
import os
import socket
import threading
import uuid
from contextlib import closing, suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError
from pathlib import Path
from typing import Any

from celery import signals
from sqlalchemy.exc import DBAPIError

from kiln.base.errors import KilnError
from kiln.base.logs import about_job
from kiln.base.versions import package_version
from kiln.compiler.support import nvcc
from kiln.compiler.support.cache import compiler_fingerprint
from kiln.runner.supervisor import Supervisor
from kiln.spec.settings import Settings
from kiln.store import Store
from kiln.store.doorbell import TASK, queues_of
from kiln.store.permissions import reserve_file
from kiln.store.sweeper import repeating, ring_again, sweeping
from kiln.store.workers import Announcement
from kiln.target import (
    CUDA,
    DEFAULT_TARGET,
    Target,
    can_run,
    core_count,
    outdated_driver,
    processor_name,
    runnable_levels,
)
from kiln.target.gpu import host_gpu
from kiln_worker.attempt import Attempts
from kiln_worker.health import Health
from kiln_worker.scratch import scratch_folder

_FINGERPRINTED_PACKAGES = ("onnx-kiln", "apache-tvm", "onnxruntime")
_EXAMINING_SECONDS = 1.0
_PRELOADED = ("kiln.compiler.link",)  # It imports TVM, which no job should wait for.

# The child opens untrusted models, so it is given only these, and no URL, key or token.
_PASSED_NAMES = {
    "HOME",
    "KILN_CACHE_DIR",
    "KILN_CUDA_DEVICE",
    "KILN_WINDOWS_ONNXRUNTIME",
    "LANG",
    "LD_LIBRARY_PATH",
    "PATH",
    "TZ",
    "XDG_CACHE_HOME",
}
_PASSED_PREFIXES = ("CUDA_", "LC_", "NVCC_", "OMP_", "OPENBLAS_", "PYTHON", "TVM_")
# Importing ORT would start a thread that uploads telemetry, in a process that must fork safely.
_OWN_VARIABLES = {"ORT_DISABLE_TELEMETRY": "1", "PYTHONUTF8": "1"}

logger = logging.getLogger(__name__)


def run_worker(settings: Settings, name: str | None = None) -> None:
    """Take jobs until SIGTERM or SIGINT, which hand a running job back to the queue."""
    announcement = _describe_host(name or new_worker_name())
    # First, so that the compiler's imports start at once.
    with closing(Supervisor(compile_environment(), _PRELOADED)) as supervisor:
        store = Store.open(settings)
        with scratch_folder(settings.data_dir / "scratch") as scratch:
            _Worker(store, settings, announcement, supervisor, scratch).run()


def compile_environment() -> dict[str, str]:
    names = (name for name in os.environ if name in _PASSED_NAMES or name.startswith(_PASSED_PREFIXES))
    return {name: os.environ[name] for name in names} | _OWN_VARIABLES


def new_worker_name() -> str:
    # Containers repeat host names and process ids, and the name is part of a lease's fence.
    return f"{socket.gethostname()}-{uuid.uuid4().hex[:8]}"


def _describe_host(name: str) -> Announcement:
    try:
        versions = {package: package_version(package) for package in _FINGERPRINTED_PACKAGES}
    except PackageNotFoundError as error:
        raise KilnError(f"A worker needs {error.name}. Install Kiln with its dependencies.") from None
    levels, gpu = [level.name for level in runnable_levels()], host_gpu()
    targets = [DEFAULT_TARGET, *levels] if levels else []
    cuda = {"nvcc": version} if (version := nvcc.nvcc_version()) else {}
    if gpu and cuda:
        cuda |= {"gpu": gpu.name, "driver": str(gpu.driver)}
        targets += _gpu_targets(Target.of_gpu(gpu.architecture))
    return Announcement(
        name=name,
        targets=targets,
        fingerprint={
            "processor": processor_name(),
            # A hypervisor can hide instructions without changing the processor's name.
            "targets": " ".join(levels),
            "threads": core_count(),
            "compiler": compiler_fingerprint(),
            **versions,
            **cuda,
        },
    )


def _gpu_targets(own: Target) -> list[str]:
    """Those that nvcc builds and the driver loads."""
    toolkit = nvcc.toolkit()
    if problem := outdated_driver(own, toolkit):
        logger.warning("%s Upgrade the driver to take CUDA jobs.", problem)
    built = (Target.of_gpu(each) for each in sorted(nvcc.architectures(), reverse=True))
    targets = [target.name for target in built if can_run(target, toolkit)]
    return [CUDA.name, *targets] if own.name in targets else targets


class _Worker:
    def __init__(
        self,
        store: Store,
        settings: Settings,
        announcement: Announcement,
        supervisor: Supervisor,
        scratch: Path,
    ) -> None:
        self._store = store
        self._settings = settings
        self._announcement = announcement
        self._supervisor = supervisor
        self._health = Health(scratch, store)
        self._queues = queues_of(announcement)
        self._stopping = threading.Event()
        self._attempts = Attempts(store, settings, supervisor, self._health, scratch, self._stopping)
        self._busy = False

    def run(self) -> None:
        def compile_job(job_id: str) -> None:  # Celery takes only a plain function as a task.
            self._answer(job_id)

        app = self._store.doorbell.app
        app.task(name=TASK, shared=False)(compile_job)
        self._store.doorbell.declare(self._queues)
        signals.worker_shutting_down.connect(self._stop)
        # The solo pool runs the task in this thread. The isolation of prefork comes from the compile child.
        celery_worker = app.Worker(
            hostname=f"kiln@{self._announcement.name}",
            pool_cls="solo",
            concurrency=1,
            queues=self._queues,
            quiet=True,
            loglevel=logging.WARNING,
            redirect_stdouts=False,
            without_gossip=True,
            without_heartbeat=True,
            without_mingle=True,
        )
        interval = min(self._settings.sweep_seconds, self._settings.lease_seconds / 4)
        logger.info(
            "Worker %s (process %d) takes %s",
            self._announcement.name,
            os.getpid(),
            ", ".join(self._announcement.targets),
        )
        try:
            with (
                sweeping(self._store, self._settings),
                repeating("announcement", self._announce, interval),
                repeating("search for lost messages", self._ring_if_idle, self._settings.sweep_seconds),
            ):
                celery_worker.start()
        finally:
            with suppress(DBAPIError):  # The announcement runs out by itself.
                self._store.workers.retire(self._announcement.name)
        if celery_worker.exitcode and not self._stopping.is_set():
            raise KilnError("The worker stopped on the error above.")

    def _answer(self, job_id: str) -> None:
        """Run the named job, after any whose turn comes first.

        So a job whose worker died, or whose message was lost, keeps its place ahead of a backlog.
        """
        leases = self._store.leases
        self._busy = True
        try:
            while not self._stopping.is_set():
                if self._health.examine_before_a_job():
                    self._wait_until_well()
                elif (first := leases.first_in_line(job_id, self._queues)) is None:
                    return
                elif lease := leases.claim(first, self._announcement.name):
                    with about_job(first):
                        self._attempts.run(lease)
        except DBAPIError as error:
            logger.warning("The database is out of reach, so job %s waits: %s", job_id, error.orig)
        finally:
            self._busy = False

    def _wait_until_well(self) -> None:
        """It stays inside the task, and so leaves the messages to the workers that are well."""
        self._announce()
        while not self._stopping.wait(_EXAMINING_SECONDS) and self._health.examine(with_blobs=True):
            pass
        self._supervisor.close()  # Its fork server still has the limits that made this worker unwell.
        self._announce()

    def _announce(self) -> None:
        self._store.workers.announce(replace(self._announcement, problem=self._health.problem))
        with suppress(OSError):  # A container's health check reads its age.
            reserve_file(alive := self._settings.data_dir / "worker-alive")
            alive.touch()

    def _ring_if_idle(self) -> None:
        """If a job waits while a worker that could take it is idle, its message was lost."""
        if not self._busy and not self._stopping.is_set():
            ring_again(self._store, self._settings.sweep_seconds, self._queues)

    def _stop(self, **_: Any) -> None:
        self._stopping.set()
