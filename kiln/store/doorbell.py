"""The Celery queue. A message carries only a job's id, so it may be lost or doubled without harm."""

import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from celery import Celery
from filelock import FileLock
from kombu.transport import sqlalchemy as sql_transport
from sqlalchemy import delete, make_url

from kiln.spec.request import CompileRequest
from kiln.store.database import protect_sqlite
from kiln.store.permissions import reserve_file, restrict_file
from kiln.store.workers import Announcement
from kiln.target import CUDA

TASK = "kiln.compile"
UNVERIFIED_QUEUE = "kiln.unverified"
UNVERIFIED_CUDA_QUEUE = "kiln.unverified-cuda"

# Celery lets these win over its configuration, and they are another program's.
_CELERY_VARIABLES = (
    "CELERY_BROKER_URL", "CELERY_BROKER_READ_URL", "CELERY_BROKER_WRITE_URL", "CELERY_RESULT_BACKEND",
    "CELERY_CONFIG_MODULE", "CELERY_LOADER",
)  # fmt: skip
_PUBLISH_TIMEOUT_SECONDS = 2
_SQLITE_OPTIONS = {"connect_args": {"timeout": 30}}
_REDIS_OPTIONS = {
    # Without these, a worker would wait for ever on a Redis that froze or whose host vanished.
    "socket_timeout": 5,
    "socket_connect_timeout": 5,
    "socket_keepalive": True,
    # An acknowledgement that fails to reach Redis keeps the worker's one prefetch slot taken for good.
    # Leases do the redelivering, so Redis need not hear of it.
    "ack_emulation": False,
}

logger = logging.getLogger(__name__)


def queue_for(request: CompileRequest, live: Iterable[Announcement] = ()) -> str:
    """A checked build needs a worker that runs its target. An unchecked one needs only its compiler.

    Of several levels it takes the best that a live worker runs, so that the most are verified.
    """
    if request.options.verify or request.target == CUDA.name:  # Only a GPU can say what `cuda` stands for.
        levels = [target.name for target in request.targets]
        served = {target for worker in live for target in worker.targets}
        return f"kiln.{next((level for level in reversed(levels) if level in served), levels[0])}"
    return UNVERIFIED_CUDA_QUEUE if request.device.needs_nvcc else UNVERIFIED_QUEUE


def queues_of(worker: Announcement) -> list[str]:
    builds_cuda = [UNVERIFIED_CUDA_QUEUE] if "nvcc" in worker.fingerprint else []
    return [*(f"kiln.{target}" for target in worker.targets), UNVERIFIED_QUEUE, *builds_cuda]


def _verifying(url: str) -> str:
    """Left to itself, kombu accepts any certificate."""
    parts = urlsplit(url)
    if parts.scheme != "rediss" or "ssl_cert_reqs" in parse_qs(parts.query):
        return url
    return parts._replace(query="&".join(filter(None, [parts.query, "ssl_cert_reqs=required"]))).geturl()


class SqliteTransport(sql_transport.Transport):  # type: ignore[misc]
    """kombu's SQL transport, quicker to notice a message or a shutdown."""

    # As a transport option, this would also be handed to SQLAlchemy, which rejects it.
    polling_interval = 0.2

    def drain_events(self, connection: Any, timeout: float | None = None) -> Any:
        return super().drain_events(connection, timeout=self.polling_interval)


class Doorbell:
    def __init__(self, url: str) -> None:
        self._sqlite_file = make_url(url).database if url.startswith("sqlite:") else None
        self._lock_file = Path(f"{self._sqlite_file}.lock")
        if self._sqlite_file:
            with suppress(OSError):  # Jobs are accepted without a broker.
                self._lock_file.parent.mkdir(parents=True, exist_ok=True)
                protect_sqlite(url)
                reserve_file(self._lock_file)
                restrict_file(self._lock_file)
        for name in _CELERY_VARIABLES:
            os.environ.pop(name, None)
        self.app = Celery("kiln", set_as_current=False)
        self.app.conf.update(
            broker_url=_verifying(url),
            broker_transport=SqliteTransport if self._sqlite_file else None,
            broker_transport_options=_SQLITE_OPTIONS if self._sqlite_file else _REDIS_OPTIONS,
            broker_connection_max_retries=None,
            broker_connection_retry_on_startup=True,
            task_acks_late=True,
            task_ignore_result=True,
            task_publish_retry=False,
            worker_enable_remote_control=False,
            worker_hijack_root_logger=False,
            worker_prefetch_multiplier=1,
        )

    def declare(self, queues: Iterable[str]) -> None:
        """Create the queues. On SQLite, kombu's own first use of a table or a queue races with others'."""
        if self._sqlite_file:
            with FileLock(self._lock_file), self.app.connection_for_write() as connection:
                for queue in queues:
                    self.app.amqp.queues[queue](connection.default_channel).declare()

    def ring(self, job_id: str, queue: str) -> bool:
        """Publish, and give up quickly: a frozen broker must not hold up the caller."""
        options = {"max_retries": 0}
        if not self._sqlite_file:
            options |= dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _PUBLISH_TIMEOUT_SECONDS)
        try:
            self.declare([queue])
            with self.app.connection_for_write(transport_options=options) as connection:
                self.app.send_task(TASK, args=[job_id], queue=queue, connection=connection)
        except Exception as error:  # Each transport raises its own driver's errors.
            logger.warning("Job %s waits until the broker takes its message: %s", job_id, error)
            return False
        return True

    def drop_delivered(self) -> None:
        """kombu's SQL transport only hides the messages that it has delivered."""
        if self._sqlite_file:
            self.declare([UNVERIFIED_QUEUE])
            with self.app.connection_for_write() as connection:
                channel = connection.default_channel
                channel.session.execute(delete(channel.message_cls).filter_by(visible=False))
                channel.session.commit()
