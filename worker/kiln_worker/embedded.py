"""The worker of `kiln serve`: a process that is restarted if it dies, and that stops when its parent does."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from kiln.base.errors import KilnError
from kiln.base.logs import log_to_stderr
from kiln.spec.settings import Settings
from kiln.store import Store
from kiln.store.sweeper import repeating
from kiln_worker.app import new_worker_name, run_worker

_STOP_SECONDS = 10

logger = logging.getLogger("kiln_worker")


@contextmanager
def embedded_worker(store: Store, settings: Settings) -> Iterator[None]:
    """Keep one worker running for the block, which starts once the worker has announced itself."""
    worker = _WorkerProcess(settings)
    try:
        worker.wait_until_announced(store)
        with repeating("restart of the worker", worker.restart_if_dead, 1):
            yield
    finally:
        worker.stop()


class _WorkerProcess:
    def __init__(self, settings: Settings) -> None:
        self._environment = os.environ | {"KILN_DATA_DIR": str(settings.data_dir)}
        self._start()

    def _start(self) -> None:
        self._name = new_worker_name()
        # In a session of its own, so that Ctrl-C reaches only the parent, which then stops it in order.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "kiln_worker.embedded", self._name],
            stdin=subprocess.PIPE,
            env=self._environment,
            start_new_session=True,
        )

    def wait_until_announced(self, store: Store) -> None:
        while not any(worker.name == self._name for worker in store.workers.live()):
            if self._process.poll() is not None:
                raise KilnError("The worker could not start; its error is above.")
            time.sleep(0.05)

    def restart_if_dead(self) -> None:
        if self._process.poll() is not None:
            logger.warning("The worker ended with status %d. Starting another", self._process.returncode)
            self.stop()
            self._start()

    def stop(self) -> None:
        with self._process:
            with suppress(subprocess.TimeoutExpired):
                self._process.communicate(timeout=_STOP_SECONDS)  # Closes its standard input.
            self._process.kill()


def _stop_when_parent_lets_go() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    log_to_stderr(Settings.load().log_format)
    threading.Thread(target=_stop_when_parent_lets_go, daemon=True).start()
    try:
        run_worker(Settings.load(), name=sys.argv[1])
    except KilnError as error:
        sys.exit(error.message)
